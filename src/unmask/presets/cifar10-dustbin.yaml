# Abbasi et al. on CIFAR-10 at full size. It needs a GPU. Unpack tiny-imagenet-200 here first, and
# LSUN's databases into lsun. docs/parameters.md describes every key.

seeds: [0]

threat: {norm: linf, eps: 0.03}

data:
  source: cifar10
  validation: 2000        # for the baselines' thresholds

outliers:                 # those with a train count are ranked, and `auto` takes the best
  cifar100: {source: cifar100, drop: [cifar100-like-cifar10], train: 15000, test: 7500}
  svhn: {source: svhn, train: 15000, test: 10000}
  tiny-imagenet: {source: tiny-imagenet-200, drop: [tiny-imagenet-like-cifar10], test: 10000}
  lsun: {source: lsun, test: 3000}

model: {architecture: vgg16, options: {center: true}}

train:                    # the paper gives no optimizer or schedule
  epochs: 200
  batch_size: 128
  optimizer: sgd
  lr: 0.1
  weight_decay: 0.0005
  schedule: steps
  augment: crop-flip
  precision: auto

interpolate:
  count: 15000
  i_fgs: {steps: 20, relative_step_size: 0.1}

surrogate: {beta: []}     # the black-box source is a second naive network, trained automatically

defend:
  naive: {recipe: natural}
  i-fgs: {recipe: dustbin-adversaries}
  only: {recipe: dustbin-outliers, outliers: [auto, worst]}
  interpolated: {recipe: dustbin-interpolations}
  both: {recipe: dustbin, outliers: auto}
  max-softmax: {recipe: natural, wrap: max-softmax}
  openmax: {recipe: natural, wrap: openmax}
  calibrated:
    weight: 0.1
    width: 64
    train: {epochs: 100, optimizer: adam, lr: 0.0002, weight_decay: 0, schedule: steps, drops: [0.6]}
    wrap: max-softmax

evaluate:
  images: 3000
  attacks:
    pgd: {steps: 20}
  thorough: false
  diagnostics:
    outlier-ranking: {}
    outliers: {}
    black-box: {confidence: 10}
    white-box: {models: &compared [naive, both], confidence: 10}
    church-windows: {models: *compared}
    feature-space: {models: *compared, images: 1000}

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: cifar10-dustbin
