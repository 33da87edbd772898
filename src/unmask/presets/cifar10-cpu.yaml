# Naseer et al. on CIFAR-10, reduced for two cores: a network of 0.3 million parameters, three
# epochs, and three steps where the paper takes ten. docs/reproduction.md has the results, and
# docs/parameters.md describes every key.

seeds: [0]

threat: {norm: linf, eps: 8/255}

data:
  source: cifar10

outliers: {}

model: {architecture: patch-cnn, options: {}}

train:
  epochs: 3
  batch_size: 256
  optimizer: muon
  muon_lr: 0.06
  lr: 0.01
  weight_decay: 0.01
  schedule: trapezoid
  augment: flip
  precision: auto

interpolate: {}

surrogate:
  beta: [1]
  steps: 3
  others:
    natural: {}
    trades: {beta: [6], steps: 3}
    madry: {steps: 3}
    resnet: {recipe: trades, beta: 1, steps: 2, model: {architecture: small-resnet}, train: {epochs: 2}}

defend:
  # Ablations; the longest first, so that both cores finish together.
  ten-step: {recipe: mask-at, eta: 4, delta: [0, 0.75], steps: 10}
  mask-at: {eta: [2, 4, 6], delta: [0, 0.5, 0.75]}
  # The main table.
  madry: {steps: 3, delta: [0, 0.5]}
  trades: {beta: 6, steps: 3, delta: 0.5}
  feature-scattering: {delta: 0.5, train: &small-batches {batch_size: 60, muon_lr: 0.03}}
  avmixup: {scatter: true, delta: 0.5, vertex_delta: 0.7, train: *small-batches}
  # Baselines.
  mart: {steps: 3}
  awp: {steps: 3}
  fgsm-at: {fast: true}
  # Inference-time defenses.
  mixup-inference: {recipe: mixup, wrap: mixup-inference}
  input-noise: {recipe: feature-scattering, train: *small-batches, wrap: input-noise}
  logit-noise: {recipe: feature-scattering, train: *small-batches, wrap: logit-noise}

evaluate:
  images: 1000
  curve: 50
  attacks:
    pgd-20: {attack: pgd, steps: 20}
    cw-20: {attack: cw, steps: 20}
    g-pga-20: {attack: g-pga, steps: 20}
    cr: {}
    apgd-ce: {models: &scattering [feature-scattering]}
    guided-apgd-ce: {models: *scattering}
    apgd-dlr: {models: *scattering}
    guided-apgd-dlr: {models: *scattering}
    fab: {models: *scattering}
    guided-fab: {models: *scattering}
    square: {models: *scattering}
    guided-square: {models: *scattering}
    bare-pgd: {attack: pgd, bare: true, models: [mixup-inference]}
    bare-g-pga: {attack: g-pga, bare: true, models: [mixup-inference]}
  thorough: false
  diagnostics:
    masking-curves: {}
    gradients: {models: &masked [mask-at eta=6 delta=0.75]}
    attention: {models: &main [madry delta=0, feature-scattering, mask-at eta=6 delta=0.75], images: 200}
    loss-ablation: {models: *masked, surrogates: [natural]}
    distance-ablation: {models: *masked, surrogates: [natural, surrogate]}
    surrogate-choice: {models: *masked}
    noise: {models: *scattering, images: 100}
    sanity: {models: [madry delta=0, feature-scattering, avmixup, mask-at eta=6 delta=0.75], images: 200}
    timing:
      models: [madry delta=0]
      attacks: [pgd, g-pga, aa-cheap, aa-standard, autoattack, audit]
      images: 100

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: cifar10-cpu
