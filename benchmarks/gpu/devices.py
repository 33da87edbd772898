"""Run every recipe, wrapper, attack and diagnostic on the device, and compare with the CPU.

The two draw different random numbers, so a few images may differ. The exit status is 1 if more do,
or if a resumed training ends with other weights than an unbroken one.
"""

import copy
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import unmask
from benchmarks.gpu.resumable_run import ResumableRun
from unmask import registry
from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipes.trades import trades
from unmask.models.checkpoint import ModelConfig
from unmask.options import get_parameters
from unmask.training.api import create_recipe
from unmask.training.trainer import Training, train_classifier

EPS, IMAGES, MOST_DIFFERENT = 2 / 255, 100, 4
SHORT = {"steps": 10, "queries": 100, "attacks": ["pgd"], "version": "rand", "cw_steps": 10}
SMALLER = {
    "wide-resnet": {"depth": 10, "width": 1},
    "resnet164": {"depth": 11},
    "timm": {"name": "test_resnet"},
    "torchvision": {"name": "squeezenet1_1"},
}
COVERED = {"aa-plus", "aa-march-2020", "aa-standard"}  # by their components and by aa-cheap


class BrightestPixel(torch.nn.Module):
    def forward(self, images):
        return 10 * images.flatten(1)[:, :10]


def shortened(kind, name):
    known = {each.name for each in get_parameters(registry.load_component(kind, name))}
    return {option: value for option, value in SHORT.items() if option in known}


def is_repeated(sitting, blueprint, recipe, data):
    how = Training(3, 16, augment="crop-flip")
    run = partial(train_classifier, dataset=data[:32], config=how, device=sitting.device)
    expected = run(blueprint, recipe)[0].state_dict()
    with tempfile.TemporaryDirectory() as folder:
        run(blueprint, recipe, resume=Path(folder, "state"), until=2)
        found = run(blueprint, recipe, resume=Path(folder, "state"))[0].state_dict()
    return all(map(torch.equal, found.values(), expected.values()))


def trained_by_every_recipe(sitting, failed):
    data, models = sitting.images("cifar10", "train")[:2000], {}
    inputs = dict.fromkeys(("outliers", "interpolations", "adversaries"), data.images[:9])
    inputs["threat"] = ThreatModel(EPS)
    for name in registry.BUILT_IN["recipe"]:
        recipe = create_recipe(name, inputs.get, {"width": 2} if name == "calibrated" else {})
        blueprint = ModelConfig(
            sitting.options.architecture, (3, 32, 32), data.classes, bool(recipe.rejects)
        )
        settings = Training(sitting.options.epochs, augment="crop-flip")
        models[name], _ = train_classifier(blueprint, recipe, data, settings, device=sitting.device)
        if not is_repeated(sitting, blueprint, recipe, data):
            failed.append(f"training by {name}")
    for name in registry.BUILT_IN["architecture"]:
        blueprint = ModelConfig.from_dataset(data, name, SMALLER.get(name, {}))
        if not is_repeated(sitting, blueprint, trades(ThreatModel(EPS), steps=1), data):
            failed.append(f"training of {name}")
    return models


def main():
    sitting = ResumableRun(__doc__, "small-cnn", 2)
    models = trained_by_every_recipe(sitting, failed := [])
    model, guide = models["madry"], models["trades"]
    images, labels = (each[:IMAGES] for each in sitting.test_set())
    calls = {
        "audit": (unmask.audit, model, {"surrogate": guide}),
        "audit in l2": (unmask.audit, model, {"norm": "l2", "eps": 0.25}),
        "audit of a dustbin": (unmask.audit, models["dustbin"], {"reject_class": -1}),
        "audit under input noise": (unmask.audit, unmask.input_noise(model, EPS), {}),
        "audit under logit noise": (unmask.audit, unmask.logit_noise(model, std=0.01), {}),
    }
    for name in sorted(registry.BUILT_IN["attack"].keys() - COVERED):
        options = {"name": name, "surrogate": guide, **shortened("attack", name)}
        calls[name] = (unmask.attack, model, options)
    pool = images[:1].expand(10, 1, -1, -1, -1).clone()
    mixed = unmask.mixup_inference(model, pool, mode="pl")
    # OpenMax needs every class to be predicted, which short training does not ensure.
    noise, brightest = torch.rand(200, 3, 32, 32, device=sitting.device), BrightestPixel()
    for detector in (unmask.max_softmax, unmask.openmax):
        guarded = detector(brightest).fit(noise, noise, brightest(noise).argmax(1))
        calls[detector.__name__] = (unmask.attack, guarded, {"name": "cw", "reject_class": -1})
    calls["mixup inference"] = (unmask.attack, mixed, {"name": "fgs", "eot": 1})

    for title, (function, target, options) in calls.items():
        given = {"images": images, "labels": labels, "eps": EPS} | options
        here = function(model=target, **given)
        there = function(model=copy.deepcopy(target).cpu(), **given)
        different = int((here.robust != there.robust).sum())
        if different > MOST_DIFFERENT or here.adversarial.device != images.device:
            failed.append(title)
        print(f"{title}: {int(here.robust.sum())} robust, {different} differ", flush=True)
    for name in registry.BUILT_IN["diagnostic"]:
        options = {"surrogates": {"trades": guide}, **shortened("diagnostic", name)}
        options["outliers"] = {"inverted": 1 - images}
        found = unmask.diagnose(
            name, model, images[:8], guide(images[:8]).argmax(1), EPS, **options
        )
        print(f"{name}: {len(found.rows)} rows", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
