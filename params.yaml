# The experiment. Edit it, then `unmask run` or `dvc repro`: only what changed is recomputed.
# docs/parameters.md describes every key.

seeds: [0]                # several give mean ± standard deviation

threat:
  norm: linf              # l2, l1
  eps: 0.3                # for pixels in [0, 1]; fractions such as 8/255 work. Step sizes scale with it.

data:
  source: mnist-5k        # mnist, cifar10, ..., an .npz file, or a directory
  size: null              # resize to this side, or [height, width]
  crop: 1                 # the fraction of the resized image to keep
  channels: null          # 1 or 3
  keep: []                # classes by name or number; empty keeps all
  drop: []
  train: null             # use at most this many training images
  validation: 300         # held out from training; sweeps are evaluated on these
  test: 1000              # held out, if the source has no test set of its own
  test_list: null         # or a text file that lists the test images in a directory

outliers:                 # out-of-distribution samples, to train and test the dustbin (reject class)
  letters: {source: font-letters, train: 1000, test: 1000}

model:
  architecture: small-cnn # small-resnet, resnet18, timm/NAME, ..., or file.py:name
  options: {}

train:
  epochs: 12
  batch_size: 64
  optimizer: adam         # sgd, muon
  lr: 0.003
  weight_decay: 0
  schedule: one-cycle     # trapezoid, cosine, steps, constant
  drops: [0.5, 0.75]      # fractions of training at which `steps` divides lr by 10
  augment: none           # flip, crop, crop-flip, cutmix
  precision: auto         # bfloat16 where the hardware has it, else float32
  workers: 1              # above 1: data-parallel training on several GPUs

interpolate:
  count: 1200             # interpolations between images of two classes, for the dustbin

surrogate:                # TRADES models that guide transfer, G-PGA and the audit
  beta: [1]
  steps: 5
  model: null             # null: as above
  train: {epochs: 5}      # overrides of `train`
  imported: {}
  others: {}              # written like defenses; only diagnostics use them

defend:                   # a list trains one model per value
  natural: {}
  madry: {steps: 7, warmup: 0.4}    # eps grows over the first 40% of training
  trades: {beta: [1], steps: 7}
  mask-at: {eta: [2, 6], delta: [0.75]}
  dustbin: {}

evaluate:                 # the audit always runs; robust accuracy is the worst case over all attacks
  images: 1000            # null for the whole test set
  shard: 1000             # images per job
  curve: 100              # images for the report's accuracy against eps; null for all
  evidence: 1000          # images whose adversarial examples are kept, for `unmask verify`
  attacks:
    pgd: {steps: 20}
    cw: {steps: 20}
    transfer: {steps: 20}
    g-pga: {steps: 20}
  threats: {}             # further columns, such as l2: {norm: l2, eps: 1.5}
  thorough: false         # also run many restarts, and then AutoAttack
  imported: {}            # models trained elsewhere, as further rows
  diagnostics: {}         # such as sanity: {models: [mask-at], images: 200}

sweep:                    # for `unmask sweep`; docs/sweeps.md
  defence: mask-at
  space:                  # lists, or ranges such as train.lr: {min: 1e-4, max: 1e-2, log: true}
    eta: [1, 2, 6]
    delta: [0, 0.5, 0.75]
  search: null            # grid, random or optuna; null: a grid, or random if there is a range
  trials: 16              # for random and optuna
  at_once: 4              # concurrent trials, for optuna
  objective: robust_accuracy    # or masking_gap: PGD accuracy minus robust accuracy
  images: null            # null: all validation images
  finalists: 2            # the best trials, which get the thorough audit
  early_stopping: false

run:                      # execution settings, which are not part of any cache key
  ray_address: null       # HOST:PORT or auto for a cluster; docs/clusters.md
  store: null             # a shared directory or s3://BUCKET/PATH, besides .unmask/
  cpus_per_job: 1
  gpus_per_job: null      # null: one if Ray sees any, shared by small trainings; or a fixed share
  tracking_uri: null      # null: MLFLOW_TRACKING_URI, or else SQLite in .unmask/
  experiment: unmask
