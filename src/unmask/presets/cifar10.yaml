# Naseer et al. on CIFAR-10 at full size. It needs GPUs, and days of them; delete the defenses and
# diagnostics that you do not want. docs/parameters.md describes every key.

seeds: [0]

threat: {norm: linf, eps: 8/255}

data:
  source: cifar10

outliers: {}

model: {architecture: wide-resnet, options: {depth: 28, width: 10}}

train:
  epochs: 200
  batch_size: 60
  optimizer: sgd
  lr: 0.1
  weight_decay: 0.0002
  schedule: steps
  drops: [0.3, 0.45]      # epochs 60 and 90
  augment: crop-flip
  precision: auto

interpolate: {}

surrogate:
  beta: [1]
  steps: 10
  model: &resnet18 {architecture: resnet18}
  train: &like-trades {epochs: 76, batch_size: 128, drops: [75/76]}
  others:
    natural: {model: *resnet18, train: *like-trades}
    trades: {beta: [6], model: *resnet18, train: *like-trades}
    madry: {model: *resnet18, train: &like-madry {epochs: 205, batch_size: 128, drops: [0.5, 0.75]}}
    nin: {recipe: trades, beta: 1, model: {architecture: nin}, train: *like-trades}
    wide: {recipe: trades, beta: 1, train: *like-trades}

defend:
  # The main table.
  madry:
    delta: [0, 0.5]
    model: &deeper {architecture: wide-resnet, options: {depth: 34, width: 10}}
    train: *like-madry
  trades: {beta: 6, delta: [0, 0.5], model: *deeper, train: *like-trades}
  feature-scattering: {delta: 0.5}
  avmixup: {scatter: true, delta: 0.5, vertex_delta: 0.7}
  mask-at: {eta: 6, delta: 0.75}
  # Baselines.
  avmixup-pgd: {recipe: avmixup, model: *deeper, train: *like-madry}
  fgsm-at: {fast: [false, true], model: *resnet18}
  mart: {model: *deeper, train: *like-madry}
  awp: {model: *deeper, train: *like-madry}
  # Inference-time defenses.
  mixup-inference: {recipe: mixup, adversarial: true, wrap: mixup-inference}
  input-noise: {recipe: feature-scattering, wrap: input-noise}
  logit-noise: {recipe: feature-scattering, wrap: logit-noise}
  # Ablations.
  hard-labels: {recipe: mask-at, eta: [1, 2], delta: 0, model: *resnet18}
  one-step: {recipe: mask-at, eta: [4, 6], delta: [0, 0.25, 0.5, 0.75], model: *resnet18}
  ten-step: {recipe: mask-at, eta: 4, delta: [0, 0.25, 0.5, 0.75], steps: 10, model: *resnet18}
  small-scattering: {recipe: feature-scattering, model: *resnet18}

evaluate:
  images: null
  attacks:
    pgd-20: {attack: pgd, steps: 20}
    cw-20: {attack: cw, steps: 20}
    g-pga-20: {attack: g-pga, steps: 20}
    pgd-10: {attack: pgd, steps: 10, models: &main [madry, trades, feature-scattering, avmixup, mask-at]}
    pgd-100: {attack: pgd, steps: 100, models: *main}
    cw-10: {attack: cw, steps: 10, models: *main}
    cw-100: {attack: cw, steps: 100, models: *main}
    g-pga-10: {attack: g-pga, steps: 10, models: *main}
    g-pga-50: {attack: g-pga, steps: 50, models: *main}
    apgd-ce: {models: &scattering [feature-scattering]}
    guided-apgd-ce: {models: *scattering}
    apgd-dlr: {models: *scattering}
    guided-apgd-dlr: {models: *scattering}
    fab: {models: *scattering}
    guided-fab: {models: *scattering}
    square: {models: *scattering}
    guided-square: {models: *scattering}
    autoattack: {version: march-2020, models: [madry delta=0, trades delta=0]}
    bare-pgd: {attack: pgd, bare: true, models: [mixup-inference]}
    bare-g-pga: {attack: g-pga, bare: true, models: [mixup-inference]}
    aa-rand: {models: [input-noise, logit-noise]}
  thorough: false
  diagnostics:
    masking-curves: {models: [hard-labels, one-step, ten-step]}
    gradients: {models: [mask-at]}
    attention: {models: *main, images: 1000}
    loss-ablation: {models: [mask-at], surrogates: [natural]}
    distance-ablation: {models: [mask-at], surrogates: [natural, surrogate]}
    surrogate-choice:
      models: [one-step eta=6 delta=0.75, feature-scattering, small-scattering]
      steps: 50
    noise: {models: *scattering, images: 1000}
    sanity: {models: *main, images: 1000}
    timing:
      models: [madry delta=0]
      attacks: [g-pga, aa-cheap, aa-march-2020, autoattack, audit]
      images: 1000

run:
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any
  tracking_uri: null
  experiment: cifar10
