# In the style of Wang et al. (2023): TRADES with SiLU, weight averaging and generated images. It
# needs a GPU, and days of it. Save the authors' million EDM images as data/edm-1m.npz, or name
# another source. docs/training.md lists the differences from the paper.

extends: cifar10-fast
extra: {source: data/edm-1m.npz}
model: {architecture: wide-resnet, options: {depth: 28, width: 10, activation: silu}}
train:
  epochs: 120             # the paper's 400 epochs of 50,000 images, 30% of them real
  batch_size: 512
  extra_fraction: 0.7
  optimizer: sgd
  muon_lr: null
  lr: 0.2
  weight_decay: 5e-4
  schedule: cosine
  augment: crop-flip
  ema_decay: 0.995
defend:
  gce-fgsm: null
  trades: {beta: 5, steps: 10, delta: 0.09, checkpoint: best}   # label smoothing of 0.1
evaluate: {images: null}
run: {experiment: cifar10-synthetic}
