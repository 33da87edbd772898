# Abbasi et al. on CIFAR-100 at full size. It needs a GPU. Unpack tiny-imagenet-200 here first, and
# LSUN's databases into lsun. docs/parameters.md describes every key.

extends: cifar10-dustbin
data: {source: cifar100}
outliers:
  cifar100: null
  svhn: {train: 0}
  tiny-imagenet: {drop: [tiny-imagenet-like-cifar100], train: 15000}
  lsun: {train: 15000, test: 1000}
model: {architecture: resnet164, options: null}
defend:
  calibrated: {weight: 1}
evaluate:
  diagnostics:
    black-box: {confidence: 20, fgs_size: 0.01, fgs_steps: 6}
    white-box: {confidence: 20, fgs_size: 0.01, fgs_steps: 6}
run: {experiment: cifar100-dustbin}
