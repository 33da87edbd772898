# Naseer et al. on ImageNet: published robust ResNet-50s, guided by a natural one. Nothing is
# trained. It needs a GPU, ImageNet's validation images in a directory per class, and RobustBench
# (docs/audit.md says how to install it). The weights are downloaded.

seeds: [0]

threat: {norm: linf, eps: 4/255}   # the training threat model of both

data:
  source: imagenet/val
  test_list: robustbench  # its 5,000 images
  size: 224               # resized to 256, then cropped; library models use their own transform
  crop: 0.875
  channels: 3
  train: 0

outliers: {}
model: {}
train: {}
interpolate: {}

surrogate:
  beta: []
  imported:
    natural: {model: timm/resnet50.a1_in1k}

defend: {}

evaluate:
  images: null
  evidence: 100
  attacks:
    pgd-20: {attack: pgd, steps: 20}
    g-pga-20: {attack: g-pga, steps: 20}
    # The paper's version needs a gradient per class at each step of FAB: 1,000 here.
    autoattack: {version: standard}
  thorough: false
  imported:
    # For the paper's other values of eps, change threat.eps and name such a checkpoint:
    # {model: torchvision/resnet50, weights: FILE}
    salman: {model: robustbench/imagenet/Linf/Salman2020Do_R50}
    engstrom: {model: robustbench/imagenet/Linf/Engstrom2019Robustness}
  diagnostics:
    attention: {images: 500}
    timing: {models: [salman], attacks: [pgd, g-pga, aa-standard, autoattack, audit], images: 100}

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: imagenet
