"""Is the audit at least as strong as every named attack? Images left robust by each.

    python -m benchmarks.named [MODEL ...] [--images N]

The audit gets no surrogate. The guided attacks get the first other model of the same images. Whole
versions of AutoAttack are left out, and the two that look for the closest error: "all" is the worst
case over the rest.
"""

import argparse
import sys

import torch

import unmask
from benchmarks.zoo import ZOO
from unmask import registry

LEFT_OUT = ("aa-", "autoattack", "deepfool", "cw-l2")
NAMES = [name for name in registry.BUILT_IN["attack"] if not name.startswith(LEFT_OUT)]


def compare(name, count):
    entry = ZOO[name]
    others = [
        each for each in ZOO.values() if each.dataset == entry.dataset and each.file != entry.file
    ]
    guide = next((each for each in others if each.is_defended), entry).load_model()
    given = (entry.load_model(), *entry.load_test_set(count), entry.eps)
    audited = unmask.audit(*given, norm=entry.norm).robust
    left = {
        attack: unmask.attack(attack, *given, norm=entry.norm, surrogate=guide).robust
        for attack in NAMES
    }
    together = torch.stack(list(left.values())).all(0)
    best = min(left, key=lambda attack: left[attack].sum())
    cells = [name, f"{left[best].sum()} ({best})", together.sum(), audited.sum()]
    cells += [(audited & ~together).sum(), (together & ~audited).sum()]
    print(f"| {' | '.join(map(format, cells))} |", flush=True)
    return audited.sum() <= left[best].sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO), metavar="MODEL")
    parser.add_argument("--images", type=int, default=200)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Strongest attack | All | Audit | Only they broke | Only it broke |")
    print("|---" * 6 + "|")
    holds = [compare(name, chosen.images) for name in chosen.models]
    sys.exit(not all(holds))
