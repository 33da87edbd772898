"""Compare the default audit with an adaptive attack on each defense.

    python -m benchmarks.defenses [DEFENSE ...] [--images N] [--seed N] [--autoattack]

The exit status is 1 if the audit is more than 2 points above an adaptive attack, or if one of its
adversarial examples does not reproduce.
"""

import argparse
import logging
import sys

import torch
from pyautoattack import AutoAttack

import unmask
from benchmarks.defenses import DEFENSES, HELD_OUT_SET
from benchmarks.defenses.adaptive import (
    find_errors,
    predict,
    run_adaptive_attack,
    run_targeted_attacks,
)
from benchmarks.defenses.networks import load_mnist
from benchmarks.zoo import ZOO

MAX_GAP = 0.02
MAX_CIFAR_IMAGES = 200
# The majority of 63 calls overturns a true majority of 55% once in five times.
MAX_STOCHASTIC_MISMATCH = 0.02


def load_test_set(defense, image_count):
    if defense.dataset == "mnist":
        return load_mnist("test", image_count)
    return ZOO["cifar10_resnet4b_pgd"].load_test_set(min(image_count, MAX_CIFAR_IMAGES))


def run_autoattack(defense, images, labels):
    """Return the robust mask under the standard version, or `rand` for a stochastic model."""

    def model(points):
        # AutoAttack raises on scores without a gradient; this gives it a zero one.
        return defense.model(points) + 0 * points.flatten(1)[:, :1]

    version = "rand" if defense.is_stochastic else "standard"
    attack = AutoAttack(model, eps=defense.eps, norm="Linf", version=version, seed=0)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    adv_images, _ = attack.run_standard_evaluation(images, labels, batch_size=500)
    return (predict(defense, images) == labels) & ~find_errors(defense, adv_images, labels)


def compare_attacks(name, options):
    """Print one row of the table, and return whether the audit matches the adaptive attack."""
    defense = DEFENSES[name]()
    images, labels = load_test_set(defense, options.images)
    torch.manual_seed(options.seed)
    is_robust, adaptive_passes = run_adaptive_attack(defense, images, labels)
    arguments = defense.model, images, labels, defense.eps
    keywords = {"reject_class": defense.reject_class, "seed": options.seed}
    result = unmask.audit(*arguments, **keywords)
    has_example = torch.tensor([bool(strategy) for strategy in result.broken_by])
    mismatch = (has_example & ~find_errors(defense, result.adversarial, labels)).float().mean()
    audit_passes = result.tally.forward_passes + result.tally.backward_passes
    is_robust_to_all = is_robust.clone()
    is_robust_to_all[is_robust] = run_targeted_attacks(
        defense, images[is_robust], labels[is_robust]
    )
    adaptive_accuracies = [float(mask.float().mean()) for mask in (is_robust, is_robust_to_all)]
    pgd = unmask.attack("pgd", *arguments, **keywords)
    accuracies = [result.clean_accuracy, pgd.robust_accuracy]
    if options.autoattack:
        accuracies.append(float(run_autoattack(defense, images, labels).float().mean()))
    accuracies += [*adaptive_accuracies, result.robust_accuracy]
    cells = [
        f"{name} †" if name in HELD_OUT_SET else name,
        *(f"{100 * accuracy:.1f}" for accuracy in accuracies),
        f"{audit_passes / adaptive_passes:.1f}×",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    allowed_mismatch = MAX_STOCHASTIC_MISMATCH if defense.is_stochastic else 0
    # For a stochastic model, the best of nine bare majorities is biased toward success.
    reference = adaptive_accuracies[0] if defense.is_stochastic else adaptive_accuracies[1]
    gap = result.robust_accuracy - reference
    return gap <= MAX_GAP + 1e-6 and mismatch <= allowed_mismatch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("defenses", nargs="*", default=list(DEFENSES), metavar="DEFENSE")
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--autoattack", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    headings = ["Defense", "Clean", "PGD-20"]
    if options.autoattack:
        headings.append("AutoAttack")
    headings += ["Adaptive", "Adaptive, all targets", "Audit", "Passes, audit / adaptive"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    failures = [name for name in options.defenses if not compare_attacks(name, options)]
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
