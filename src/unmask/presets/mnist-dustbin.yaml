# Abbasi et al. on MNIST at the paper's size: the four dustbin sources, three baselines, and every
# table and figure. Unpack notMNIST_small here first. docs/dustbin-reproduction.md has the results,
# and docs/parameters.md describes every key.

seeds: [0]

threat: {norm: linf, eps: 0.2}

data:
  source: mnist
  validation: 10000       # leaves the paper's 50,000 to train on

outliers:
  notmnist: {source: notMNIST_small, train: 10000, test: 8232}
  omniglot: {source: omniglot, invert: true, test: 10000}
  omniglot-original: {source: omniglot, test: 10000}  # black on white, as distributed
  cifar10: {source: cifar10, crop: 0.875, test: 10000}

model: {architecture: lenet}

train:                    # the paper gives no optimizer or schedule
  epochs: 10
  batch_size: 64
  optimizer: adam         # SGD is unstable with digit-like images in the dustbin
  lr: 0.003
  weight_decay: 0.02
  schedule: one-cycle
  augment: crop
  precision: auto

interpolate:
  count: 15000
  i_fgs: {steps: 20, relative_step_size: 0.1}

surrogate: {beta: []}     # the black-box source is a second naive network, trained automatically

defend:
  naive: {recipe: natural}
  i-fgs: {recipe: dustbin-adversaries}
  outliers: {recipe: dustbin-outliers}
  interpolated: {recipe: dustbin-interpolations}
  both: {recipe: dustbin, train: {epochs: 20}}
  max-softmax: {recipe: natural, wrap: max-softmax}
  openmax: {recipe: natural, wrap: openmax}
  calibrated:             # its authors train a GAN of width 64 for 100 epochs
    width: 8
    train: {epochs: 6, lr: 0.0005, weight_decay: 0, schedule: steps, drops: [0.6], augment: none}
    wrap: max-softmax

evaluate:
  images: 2000
  curve: 50
  attacks:
    pgd: {steps: 20}
  thorough: false
  diagnostics:
    outliers: {}
    black-box: {confidence: 20, cw_steps: 1000}
    white-box: {models: &compared [naive, both], confidence: 20, cw_images: 10, cw_steps: 1000}
    church-windows: {models: *compared}
    feature-space: {models: *compared, images: 1000}
    two-moons: {}

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: mnist-dustbin
