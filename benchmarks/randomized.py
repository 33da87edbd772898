"""Time the audit of a model with input noise and with logit noise, beside the model without noise.

python -m benchmarks.randomized [MODEL ...]
"""

import argparse
from functools import partial

import torch

import unmask
from benchmarks.cost_meter import measure_cost
from benchmarks.zoo import ZOO

DEFAULT_MODELS = ["mnist_mlp_madry", "cifar10_smallcnn_madry", "cifar10_resnet4b_pgd"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=DEFAULT_MODELS, metavar="MODEL")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Model | Without noise | `input_noise` | `logit_noise` |\n{'|---' * 4}|")
    for name in args.models:
        entry = ZOO[name]
        model, (images, labels) = entry.load_model(), entry.load_test_set()
        unmask.audit(model, images[:8], labels[:8], entry.eps)  # warmup
        run_audit = partial(unmask.audit, images=images, labels=labels, eps=entry.eps)
        variants = model, unmask.input_noise(model, entry.eps), unmask.logit_noise(model)
        runs = [measure_cost(variant, run_audit) for variant in variants]
        cells = [
            f"{int(result.robust.sum())}; {cost.cpu_seconds:.1f} s; "
            f"{cost.cpu_seconds / runs[0][1].cpu_seconds:.1f}×"
            for result, cost in runs
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
