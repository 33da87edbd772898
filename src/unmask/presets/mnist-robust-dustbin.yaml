# Madry training with a dustbin and a confidence threshold, and a baseline Madry model that rejects
# as often. Unpack notMNIST_small here first. docs/dustbin-reproduction.md has the results, and
# docs/parameters.md describes every key.

seeds: [0, 1, 2]

threat: {norm: linf, eps: 0.3}

data:
  source: mnist
  validation: 10000       # for the thresholds

outliers:
  notmnist: {source: notMNIST_small, train: 5000, test: 8232}
  strokes: {source: bezier-strokes, train: 10000, test: 2000}
  omniglot: {source: omniglot, invert: true, test: 10000}

model: {architecture: pooled-cnn, options: {width: 16, hidden: 128}}

train:                    # two or three minutes for each model on one core
  epochs: 2
  batch_size: 64
  optimizer: muon
  muon_lr: 0.03
  lr: 0.01
  weight_decay: 0
  schedule: trapezoid
  ema_decay: 0.98
  augment: none
  precision: auto

interpolate: {count: 5000}  # only for a `dustbin` entry

surrogate: {beta: []}

defend:
  robust-dustbin:
    steps: 5
    model: {architecture: dustbin-cnn, options: {width: 16, hidden: 128}}
    train: {batch_size: 83}   # 64 digits on average, so both models take equally many steps
    wrap: {dustbin-threshold: {accept: 0.98}}
  madry:
    steps: 5
    warmup: 0.4
    wrap: max-softmax
    reject_like: robust-dustbin

evaluate:
  images: 1000
  attacks:
    pgd: {steps: 20}
    cw: {steps: 20}
  thorough: false         # true adds over 7,000 passes for each remaining image
  diagnostics:
    outliers: {}

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: mnist-robust-dustbin
