# Naseer et al. on CIFAR-100 at full size. It needs GPUs, and days of them; delete the defenses and
# diagnostics that you do not want. docs/parameters.md describes every key.

extends: cifar10
data: {source: cifar100}
run: {experiment: cifar100}
