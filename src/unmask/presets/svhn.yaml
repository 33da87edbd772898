# Naseer et al. on SVHN at full size. It needs GPUs, and days of them; delete the defenses and
# diagnostics that you do not want. docs/parameters.md describes every key.

extends: cifar10
data: {source: svhn}
train: {augment: none}
surrogate:
  others:
    madry: {train: {epochs: 140}}   # 80,000 steps, as on CIFAR
run: {experiment: svhn}
