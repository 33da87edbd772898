"""Count the audit's sequential model calls and host synchronizations under a GPU's schedule.

python -m benchmarks.calls [MODEL ...] [--min-batch-size N]
"""

import argparse

import torch

import unmask
from benchmarks.call_counter import count_calls
from benchmarks.zoo import ZOO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO), metavar="MODEL")
    parser.add_argument("--min-batch-size", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Model | Robust | Calls | Synchronizations | Passes |\n{'|---' * 5}|")
    for name in args.models:
        entry = ZOO[name]
        model, (images, labels) = entry.load_model(), entry.load_test_set()
        options = {"norm": entry.norm, "seed": args.seed, "min_batch_size": args.min_batch_size}
        with count_calls(model) as counts:
            result = unmask.audit(model, images, labels, entry.eps, **options)
        pass_count = result.tally.forward_passes + result.tally.backward_passes
        cells = int(result.robust.sum()), counts["calls"], counts["synchronizations"], pass_count
        print(f"| {name} | {' | '.join(f'{cell:,}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
