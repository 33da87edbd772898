# Abbasi et al. on CIFAR-10, reduced for two cores: a network of 0.3 million parameters, eight
# epochs, and outliers that are downloaded. docs/dustbin-reproduction.md has the results.

extends: cifar10-dustbin
outliers:
  svhn: null
  tiny-imagenet: null
  lsun: null
  mnist: {source: mnist, train: 15000, test: 2000}
  omniglot: {source: omniglot, invert: true, train: 10000, test: 2000}
model: {architecture: patch-cnn, options: {center: null, blocks: 1}}
train: {epochs: 8, batch_size: 256, optimizer: muon, lr: 0.01, weight_decay: 0.01, schedule: trapezoid, augment: flip}
defend:
  calibrated: {width: 8, train: {epochs: 4, lr: 0.001}}
evaluate:
  images: 1000
  curve: 50
  diagnostics:
    black-box: {cw_steps: 1000}
    white-box: {cw_images: 20, cw_steps: 1000}
run: {experiment: cifar10-dustbin-cpu}
