"""Run the binarization test on benchmark models and defenses.

python -m benchmarks.binarization
"""

import logging

import torch

import unmask
from benchmarks.defenses import DEFENSES
from benchmarks.defenses.networks import get_network, load_mnist
from benchmarks.zoo import ZOO

IMAGE_COUNT = 50
# Each model of the zoo, and its surrogate.
SURROGATES = {
    "mnist_convex_certified": "mnist_mlp_madry",
    "mnist_fast_fgsm": "mnist_mlp_madry",
    "mnist_smallcnn_maskat": "mnist_mlp_madry",
    "cifar10_resnet4b_pgd": "cifar10_smallcnn_madry",
}
DEFENSE_NAMES = ("mixture", "vote-hard", "k-winners", "purify-subspace")


def print_row(name, model, surrogate, images, labels, eps):
    findings = unmask.diagnose(
        "binarization", model, images, labels, eps, surrogates={"surrogate": surrogate}
    )
    rates = [f"{100 * row['success_rate']:.0f}" for row in findings.rows]
    print(f"| {name} | {findings.rows[0]['images']} | {' | '.join(rates)} |", flush=True)


def main():
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # AutoAttack reports every zero gradient
    print(f"| Model | Images | Random | PGD-20 | G-PGA | AutoAttack | Audit |\n{'|---' * 7}|")
    for name, surrogate in SURROGATES.items():
        entry = ZOO[name]
        test_set = entry.load_test_set(IMAGE_COUNT)
        print_row(name, entry.load_model(), ZOO[surrogate].load_model(), *test_set, entry.eps)
    for name in DEFENSE_NAMES:
        defense, test_set = DEFENSES[name](), load_mnist("test", IMAGE_COUNT)
        print_row(name, defense.model, get_network(eps=0.07), *test_set, defense.eps)


if __name__ == "__main__":
    main()
