"""Set the dustbin paper's five attacks beside Foolbox's, for strength and time.

    python -m benchmarks.closest MODEL... [--attacks NAME...] [--images N] [--cw-steps N]

Each gives the images that it left right. DeepFool and C&W-L2 run unbounded, and also give the mean
l2 distance over the images that both fooled. The others are quick, and timed as the best of five.
"""

import argparse
import math
from functools import partial

import foolbox
import torch
from foolbox import attacks

import unmask
from benchmarks.cost_meter import measure_cost
from benchmarks.zoo import ZOO

NAMES = ("fgs", "t-fgs", "i-fgs", "deepfool", "cw-l2")


def foolbox_points(name, model, images, labels, eps, cw_steps):
    wrapped, criterion = foolbox.PyTorchModel(model.eval(), (0, 1), device="cpu"), labels
    if name == "t-fgs":
        criterion = foolbox.TargetedMisclassification(model(images).argmin(1))
    attack = {
        "fgs": attacks.FGSM(),
        "t-fgs": attacks.LinfBasicIterativeAttack(rel_stepsize=1, steps=1),
        "i-fgs": attacks.LinfBasicIterativeAttack(rel_stepsize=0.25, steps=20),
        "deepfool": attacks.L2DeepFoolAttack(),
        "cw-l2": attacks.L2CarliniWagnerAttack(steps=cw_steps),
    }[name]
    return attack(wrapped, images, criterion, epsilons=eps)[1]


def compare(model, name, count, cw_steps):
    entry, is_bounded = ZOO[model], name.endswith("fgs")
    network, (images, labels) = entry.load_model(), entry.load_test_set(count)
    given = {"images": images, "labels": labels}
    ball = {"eps": entry.eps} if is_bounded else {"eps": math.sqrt(images[0].numel()), "norm": "l2"}
    options = {"steps": cw_steps} if name == "cw-l2" else {}
    radius, repeats = (entry.eps, 5) if is_bounded else (None, 1)
    works = (
        partial(unmask.attack, name, **given, **ball, **options),
        partial(foolbox_points, name, **given, eps=radius, cw_steps=cw_steps),
    )
    (ours, our_cost), (theirs, their_cost) = (
        min(
            (measure_cost(network, work) for _ in range(repeats)),
            key=lambda run: run[1].cpu_seconds,
        )
        for work in works
    )
    is_right, points = torch.tensor(ours.clean_right), (ours.adversarial, theirs)
    fooled = [is_right & (network(each).argmax(1) != labels) for each in points]
    strength = " / ".join(f"{(is_right & ~each).sum()}" for each in fooled) + " left"
    if not is_bounded:
        both = fooled[0] & fooled[1]
        means = [(each - images)[both].flatten(1).norm(dim=1).mean() for each in points]
        strength += ", distance {:.3f} / {:.3f}".format(*means)
    ratios = their_cost.passes / our_cost.passes, their_cost.cpu_seconds / our_cost.cpu_seconds
    return [model, name, str(len(images)), strength, *(f"{each:.1f}×" for each in ratios)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=ZOO, metavar="MODEL")
    parser.add_argument("--attacks", nargs="+", default=NAMES, metavar="NAME")
    parser.add_argument("--images", type=int, help="by default 2,000; DeepFool 200, C&W-L2 50")
    parser.add_argument("--cw-steps", type=int, default=300)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Attack | Images | Ours / Foolbox | Fewer passes | Less time |")
    print("|---" * 6 + "|")
    for model in chosen.models:
        compare(model, "fgs", 8, 0)  # warms up
        for name in chosen.attacks:
            count = chosen.images or {"deepfool": 200, "cw-l2": 50}.get(name, 2000)
            print(f"| {' | '.join(compare(model, name, count, chosen.cw_steps))} |", flush=True)
