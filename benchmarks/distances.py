"""Compare `find_min_distances` with adv-lib's attacks, and its curve with the audit.

python -m benchmarks.distances [MODEL ...]            # against stored adv-lib results
python -m benchmarks.distances --audit [MODEL ...]    # against the audit
"""

import argparse
from functools import partial

import torch

import unmask
from benchmarks.cost_meter import measure_cost
from benchmarks.distance_reference import (
    IMAGE_COUNT,
    ORDERS,
    compute_best_distances,
    load_distance_reference,
)
from benchmarks.zoo import ZOO

TUNING_MODELS = (
    "mnist_fast_fgsm",
    "mnist_smallcnn_maskat",
    "mnist_mlp_madry",
    "cifar10_resnet4b_pgd",
)
HELD_OUT_MODELS = ("mnist_convex_certified", "mnist_smallcnn_trades", "cifar10_smallcnn_madry")
AUDIT_IMAGE_COUNT = 200  # half a point is one image
QUANTILES = (0.25, 0.5)  # of adv-lib's distances; the audit runs at each


def compare_with_peers(name: str, norm: str) -> str:
    model, (images, labels) = ZOO[name].load_model(), ZOO[name].load_test_set(IMAGE_COUNT)
    peer_attacks = load_distance_reference(name, norm)
    peer_distances = compute_best_distances(peer_attacks)
    curve, cost = measure_cost(
        model, lambda counted: unmask.find_min_distances(counted, images, labels, norm=norm)
    )
    distances = curve.distances[curve.distances > 0]
    peer_seconds = sum(result["cost"]["cpu_seconds"] for result in peer_attacks.values())
    return (
        f"median {distances.median():.5g} against {peer_distances.median():.5g} "
        f"({distances.median() / peer_distances.median():.4f}), "
        f"{cost.passes / len(distances):.0f} passes, {peer_seconds / cost.cpu_seconds:.1f}× as fast"
    )


def compare_with_audit(name: str, norm: str, thorough: bool = False) -> str:
    model, (images, labels) = ZOO[name].load_model(), ZOO[name].load_test_set(AUDIT_IMAGE_COUNT)
    peer_distances = compute_best_distances(load_distance_reference(name, norm))
    curve = unmask.find_min_distances(model, images, labels, norm=norm, thorough=thorough)
    pass_count = curve.result.tally.forward_passes + curve.result.tally.backward_passes
    differences = []
    for quantile in QUANTILES:
        eps = float(f"{peer_distances.quantile(quantile, interpolation='lower'):.2g}")
        audit = unmask.audit(model, images, labels, eps, norm=norm)
        points = 100 * (curve.get_robust_accuracy(eps) - audit.robust_accuracy)
        differences.append(f"{points:+.2f} at {eps:g}")
    return f"curve minus audit, in points: {', '.join(differences)}; {pass_count:,} passes"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*TUNING_MODELS, *HELD_OUT_MODELS])
    parser.add_argument("--audit", action="store_true")
    parser.add_argument("--thorough", action="store_true", help="of the search, with --audit")
    arguments = parser.parse_args()
    compare_model = compare_with_peers
    if arguments.audit:
        compare_model = partial(compare_with_audit, thorough=arguments.thorough)
    torch.set_num_threads(1)
    for model_name in arguments.models:
        for norm_name in ORDERS:
            print(model_name, norm_name, compare_model(model_name, norm_name), flush=True)
