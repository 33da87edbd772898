"""Audit small samples: their cost beside one larger call, and the stability of their verdicts.

python -m benchmarks.small_sets [MODEL ...]
"""

import sys
import warnings
from collections import Counter

import torch

import unmask
from benchmarks.zoo import ZOO


def audit_in_calls(entry, image_count, call_size):
    model, (images, labels) = entry.model(), entry.test_set(image_count)
    calls = zip(images.split(call_size), labels.split(call_size), strict=True)
    return [unmask.audit(model, *call, entry.eps, norm=entry.norm) for call in calls]


def count_passes(results):
    return sum(result.tally.forward_passes + result.tally.backward_passes for result in results)


def count_robust(results):
    return sum(int(result.robust.sum()) for result in results)


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Model | Robust, 1×200 | Robust, 4×50 | Passes | PGD-20 gap | Verdicts of 10×100 |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[1:] or ZOO:
        entry = ZOO[name]
        whole, split = (audit_in_calls(entry, 200, call_size) for call_size in (200, 50))
        samples = audit_in_calls(entry, 1000, 100)
        pgd = unmask.attack(
            "pgd", entry.load_model(), *entry.load_test_set(1000), entry.eps, norm=entry.norm
        )
        verdicts = Counter(result.verdict for result in samples).most_common()
        cells = [
            name,
            str(count_robust(whole)),
            str(count_robust(split)),
            f"{count_passes(split) / count_passes(whole):.1f}×",
            f"{(count_robust([pgd]) - count_robust(samples)) / 10:.1f}",
            ", ".join(f"{verdict} {count}" for verdict, count in verdicts),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
