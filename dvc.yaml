# Outputs persist, so that DVC deletes nothing: each stage removes only the files that it wrote.
stages:
  # DVC cannot see the installed package or users' own files. This quick step always runs, and
  # writes to .unmask/fingerprints a digest of the keys of each stage's jobs.
  fingerprint:
    cmd: python pipeline/fingerprint.py
    always_changed: true
    outs:
      - .unmask/fingerprints/checked: {cache: false}
  prepare:
    cmd: python pipeline/prepare.py
    deps: [pipeline/prepare.py, .unmask/fingerprints/checked, .unmask/fingerprints/prepare]
    params: [data, outliers]
    outs:
      - data/prepared: {persist: true}
  interpolate:
    cmd: python pipeline/interpolate.py
    deps: [pipeline/interpolate.py, .unmask/fingerprints/interpolate, data/prepared]
    params: [seeds, model, train, interpolate]
    outs:
      - artifacts/interpolate: {persist: true}
  surrogate:
    cmd: python pipeline/surrogate.py
    deps: [pipeline/surrogate.py, .unmask/fingerprints/surrogate, data/prepared]
    params: [seeds, threat, model, train, surrogate]
    outs:
      - artifacts/surrogate: {persist: true}
  defend:
    cmd: python pipeline/defend.py
    deps: [pipeline/defend.py, .unmask/fingerprints/defend, data/prepared, artifacts/interpolate]
    params: [seeds, threat, model, train, defend]
    outs:
      - artifacts/defend: {persist: true}
  evaluate:
    cmd: python pipeline/evaluate.py
    deps:
      - pipeline/evaluate.py
      - .unmask/fingerprints/evaluate
      - data/prepared
      - artifacts/surrogate
      - artifacts/defend
    params: [seeds, threat, evaluate]
    outs:
      - artifacts/evaluate: {persist: true}
      - results/.manifest.json: {cache: false, persist: true}
      - results/summary.json: {cache: false, persist: true}
      - results/table.csv: {cache: false, persist: true}
      - results/table.tex: {cache: false, persist: true}
      - results/report.html: {cache: false, persist: true}
      - results/robustness.png: {cache: false, persist: true}
      - results/diagnostics: {cache: false, persist: true}
      - results/paper: {cache: false, persist: true}
    metrics:
      - results/metrics.json: {cache: false, persist: true}

plots:
  - results/robustness.png
  - results/table.csv:
      template: bar_horizontal
      title: Robust accuracy
      x: robust_accuracy
      y: defence
