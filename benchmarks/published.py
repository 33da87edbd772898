"""Check the audit against two published figures, on all 10,000 MNIST test images.

python -m benchmarks.published
"""

import sys

import unmask
from benchmarks.zoo import ZOO

BOUNDS = {
    "mnist_fast_fgsm": (0.0, 0.8293),  # AutoAttack's figure: we must not be above it
    "mnist_convex_certified": (0.942, 1.0),  # certified: below it would be a bug
}

if __name__ == "__main__":
    missed = False
    for name, (lowest, highest) in BOUNDS.items():
        entry = ZOO[name]
        result = unmask.audit(entry.load_model(), *entry.load_test_set(10_000), entry.eps)
        print(f"{name}: {result.robust_accuracy:.2%}, must lie in [{lowest:.2%}, {highest:.2%}]")
        print(result, end="\n\n")
        missed |= not lowest <= result.robust_accuracy <= highest
    sys.exit(missed)
