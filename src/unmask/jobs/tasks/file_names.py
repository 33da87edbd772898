"""The names of the evaluation jobs' output files. Needs no PyTorch."""

EXAMPLES_FILE = "adversarial.npz"  # one job's verified examples, as an input of later jobs
EVIDENCE_FILE = "evidence.npz"  # the worst case over all attacks, for `unmask verify`
DISTANCES_FILE = "distances.npz"  # the closest examples, for `unmask verify`
