"""Compare the audit with adversarial examples that mixed-integer solvers have found.

python -m benchmarks.solver
"""

import torch
from pyautoattack import AutoAttack

import unmask
from benchmarks.cost_meter import measure_cost
from benchmarks.zoo import SOLVED, TINY, TINY_ATTACKABLE_INDICES

SEED_COUNT = 5
THOROUGH_IMAGE_COUNT = 100


def compare_on_tiny_network():
    model = TINY.load_model()
    images, labels = (tensor[TINY_ATTACKABLE_INDICES] for tensor in TINY.load_test_set(10_000))

    def run_autoattack(metered):
        attack = AutoAttack(metered, eps=TINY.eps, norm="Linf", seed=0)
        return attack.run_standard_evaluation(images, labels)[1]

    predictions, cost = measure_cost(model, run_autoattack)
    print(f"AutoAttack: {int((predictions != labels).sum())} of 20, in {cost.passes:,} passes")
    for is_thorough in (False, True):
        for seed in range(SEED_COUNT):
            result = unmask.audit(model, images, labels, TINY.eps, seed=seed, thorough=is_thorough)
            passes = result.tally.forward_passes + result.tally.backward_passes
            success_count = int((~result.robust).sum())
            label = f"audit, thorough={is_thorough}, seed {seed}"
            print(f"{label}: {success_count} of 20, in {passes:,} passes", flush=True)


def count_errors_of_solved_network():
    """The thorough audit runs on the robust images that a slightly larger eps would lose."""
    model, (images, labels) = SOLVED.load_model(), SOLVED.load_test_set(10_000)
    is_robust = unmask.audit(model, images, labels, SOLVED.eps).robust
    print(f"mnist_convex_solved: {int((~is_robust).sum())} errors; the solver proves 438")
    is_close = is_robust & ~unmask.audit(model, images, labels, 1.05 * SOLVED.eps).robust
    indices = is_close.nonzero().flatten()[:THOROUGH_IMAGE_COUNT]
    result = unmask.audit(model, images[indices], labels[indices], SOLVED.eps, thorough=True)
    print(f"thorough, on {len(indices)} close robust images: {int((~result.robust).sum())} more")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare_on_tiny_network()
    count_errors_of_solved_network()
