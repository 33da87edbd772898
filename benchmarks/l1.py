"""Compare the audit with pyautoattack's standard version in ℓ1.

python -m benchmarks.l1 [MODEL ...]
"""

import sys
from dataclasses import replace

import torch

import unmask
from benchmarks.cost_meter import Cost, measure_cost
from benchmarks.reference import load_reference_result
from benchmarks.zoo import ZOO

IMAGE_COUNT = 200
L1_ENTRIES = {
    name: replace(ZOO[name], norm="l1", eps=eps, image_count=IMAGE_COUNT)
    for name, eps in {
        "mnist_fast_fgsm": 4,
        "mnist_smallcnn_maskat": 8,
        "cifar10_resnet4b_pgd": 5,
        "mnist_mlp_madry": 10,
        "mnist_convex_certified": 5,
        "cifar10_smallcnn_madry": 12,
    }.items()
}


def compare_model(name: str) -> str:
    entry = L1_ENTRIES[name]
    reference = load_reference_result(f"{name}_l1", entry)
    images, labels = entry.load_test_set()
    result, cost = measure_cost(
        entry.load_model(), lambda model: unmask.audit(model, images, labels, entry.eps, norm="l1")
    )
    peer_cost = Cost(**reference["cost"])
    pass_ratio, time_ratio = (
        peer_cost.passes / cost.passes,
        peer_cost.cpu_seconds / cost.cpu_seconds,
    )
    return (
        f"| `{name}` | {entry.eps:g} | {reference['robust'].count('1')} | {sum(result.is_robust)} "
        f"| {pass_ratio:.0f}× | {time_ratio:.0f}× |"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | ε | Robust: AutoAttack | Robust: audit | Passes | Time |", flush=True)
    print("|---" * 6 + "|")
    for model_name in sys.argv[1:] or L1_ENTRIES:
        print(compare_model(model_name), flush=True)
