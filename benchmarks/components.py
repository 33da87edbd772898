"""Set our APGD, FAB, Square and AutoAttack versions beside pyautoattack's, and say where time goes.

    python -m benchmarks.components MODEL... [--attacks NAME...] [--images N]

"In the model" is the share of our time that its own forward and backward passes take.
"""

import argparse
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from pyautoattack import AutoAttack

import unmask
from benchmarks.cost_meter import measure_cost
from benchmarks.zoo import ZOO
from unmask.attacks.autoattack import create_official_autoattack
from unmask.attacks.threat_model import ThreatModel

COMPONENTS = ("apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t", "square")


def official(name, model, images, labels, eps, norm):
    if name in COMPONENTS:
        attack = AutoAttack(model, eps=eps, norm=norm.capitalize(), seed=0)
        attack.attacks_to_run = [name]
    else:
        attack = create_official_autoattack(model, ThreatModel(eps, norm), name.removeprefix("aa-"))
    return attack.run_standard_evaluation(images, labels)[1] == labels


@contextmanager
def time_in_passes(network):
    """Gives a list of the processor time of each forward and backward pass."""
    seconds = []

    def timed(function):
        def call(*given, **named):
            started = time.process_time()
            outcome = function(*given, **named)
            seconds.append(time.process_time() - started)
            return outcome

        return call

    with (
        mock.patch.object(network, "forward", timed(network.forward)),
        mock.patch.object(torch.autograd, "grad", timed(torch.autograd.grad)),
    ):
        yield seconds


def compare(model, name, count):
    entry = ZOO[model]
    images, labels = entry.load_test_set(count)
    given = {"images": images, "labels": labels, "eps": entry.eps, "norm": entry.norm}
    network = entry.load_model()
    with time_in_passes(network) as seconds:
        ours, our_cost = measure_cost(network, partial(unmask.attack, name, **given))
    theirs, their_cost = measure_cost(network, partial(official, name, **given))
    return [
        model,
        name,
        f"{ours.robust.sum()} / {theirs.sum()}",
        f"{their_cost.passes / our_cost.passes:.1f}×",
        f"{their_cost.cpu_seconds / our_cost.cpu_seconds:.1f}×",
        f"{sum(seconds) / our_cost.cpu_seconds:.0%}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=ZOO, metavar="MODEL")
    parser.add_argument("--attacks", nargs="+", default=COMPONENTS, metavar="NAME")
    parser.add_argument("--images", type=int, default=100)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Attack | Left: ours / theirs | Fewer passes | Less time | In the model |")
    print("|---" * 6 + "|")
    for model in chosen.models:
        unmask.attack(
            "fgs", ZOO[model].load_model(), *ZOO[model].load_test_set(8), 0.01
        )  # warms up
        for name in chosen.attacks:
            print(f"| {' | '.join(compare(model, name, chosen.images))} |", flush=True)
