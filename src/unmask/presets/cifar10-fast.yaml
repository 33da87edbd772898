# The speed record on CIFAR-10: about 80 s of training on one core. docs/training.md has the
# results, and docs/parameters.md describes every key.

seeds: [0]

threat: {norm: linf, eps: 8/255}

data:
  source: cifar10
  validation: 2000

outliers: {}

model: {architecture: patch-cnn, options: {}}

train:
  epochs: 6
  batch_size: 256
  optimizer: muon
  muon_lr: 0.08
  lr: 0.01
  weight_decay: 0.01
  schedule: trapezoid
  augment: flip
  ema_decay: 0.95
  precision: auto

interpolate: {}

surrogate:
  beta: []

defend:
  gce-fgsm: {q: 0.7}

evaluate:
  images: 1000
  attacks:
    pgd-20: {attack: pgd, steps: 20}
  thorough: false

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: cifar10-fast
