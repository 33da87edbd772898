"""Run adv-lib's minimum-norm attacks on benchmark models, and store their distances and cost.

    python -m benchmarks.distance_reference [MODEL ...]

A stored result includes the digest of the model's weights, and is recomputed when that changes.
"""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from adv_lib.attacks import ddn, fmn, pdpgd
from torch import Tensor, nn

from benchmarks.cost_meter import measure_cost
from benchmarks.reference import REFERENCES_DIRECTORY
from benchmarks.zoo import ZOO

IMAGE_COUNT = 100
STEP_COUNT = 500  # each is a forward and a backward pass
ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}

type PeerAttack = Callable[[nn.Module, Tensor, Tensor], Tensor]


def list_peer_attacks(norm: str, step_count: int = STEP_COUNT) -> dict[str, PeerAttack]:
    """Return the attacks with adv-lib's defaults, and its authors' larger FMN step in ℓ∞."""
    order = ORDERS[norm]
    attacks: dict[str, PeerAttack] = {
        "fmn": partial(fmn, norm=order, steps=step_count, α_init=10 if norm == "linf" else 1),
        "pdpgd": partial(pdpgd, norm=order, num_steps=step_count),
    }
    if norm == "l2":
        attacks["ddn"] = partial(ddn, steps=step_count, levels=None)  # not limited to 8 bits
    return attacks


def run_peer_attack(
    attack: PeerAttack, model: nn.Module, images: Tensor, labels: Tensor, norm: str
) -> dict[str, Any]:
    """Return the cost, and the distances of the correctly classified images, -1 for a failure."""
    is_correct = model(images).argmax(1) == labels
    images, labels = images[is_correct], labels[is_correct]
    adv_images, cost = measure_cost(model, lambda counted: attack(counted, images, labels))
    distances = (adv_images - images).flatten(1).norm(ORDERS[norm], 1)
    # An example on the decision boundary counts, although it may not reproduce in another batch.
    distances[distances == 0] = -1
    return {"distances": [float(f"{value:.5g}") for value in distances], "cost": asdict(cost)}


def load_distance_reference(name: str, norm: str) -> dict[str, Any]:
    """Load the result of each attack, computing it first if it is missing or stale."""
    entry, path = ZOO[name], REFERENCES_DIRECTORY / "distances" / f"{name}_{norm}.json"
    if not path.exists() or json.loads(path.read_text())["weights"] != entry.compute_digest():
        inputs = entry.load_model(), *entry.load_test_set(IMAGE_COUNT)
        attacks = {
            attack_name: run_peer_attack(attack, *inputs, norm)
            for attack_name, attack in list_peer_attacks(norm).items()
        }
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"weights": entry.compute_digest(), "attacks": attacks}) + "\n")
    return json.loads(path.read_text())["attacks"]


def compute_best_distances(attacks: dict[str, Any]) -> Tensor:
    """Return each image's smallest distance over `attacks`."""
    distances = torch.tensor([result["distances"] for result in attacks.values()])
    return distances.where(distances >= 0, math.inf).amin(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model_name in sys.argv[1:]:
        for norm_name in ORDERS:
            results = load_distance_reference(model_name, norm_name)
            median = float(compute_best_distances(results).median())
            seconds = {key: round(result["cost"]["cpu_seconds"]) for key, result in results.items()}
            print(model_name, norm_name, f"median {median:.4g}", seconds, flush=True)
