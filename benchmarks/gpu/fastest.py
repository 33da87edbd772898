"""The training time that single-step recipes need for 50% audited accuracy on CIFAR-10."""

from functools import partial

import unmask
from benchmarks.gpu.resumable_run import ResumableRun
from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipes.gce_fgsm import gce_fgsm
from unmask.defenses.recipes.nuat import nuat
from unmask.models.checkpoint import ModelConfig
from unmask.training.config import Training

EPS = 8 / 255
TARGET_ACCURACY = 0.5
EPOCH_DIVISORS = (4, 2, 1)  # of --epochs
MUON_SETTINGS = {
    "batch_size": 512,
    "optimizer": "muon",
    "muon_lr": 0.04,
    "lr": 0.005,
    "weight_decay": 0.05,
    "schedule": "trapezoid",
    "ema_decay": 0.995,
}
NUAT_SETTINGS = {  # the authors', with a shorter average for the shorter schedule
    "batch_size": 64,
    "optimizer": "sgd",
    "lr": 0.1,
    "weight_decay": 5e-4,
    "ema_decay": 0.999,
}
CANDIDATES = {
    "gce-fgsm, Muon": (partial(gce_fgsm, noise=1.0), MUON_SETTINGS),
    "nuat, Muon": (nuat, MUON_SETTINGS),
    "nuat, SGD": (nuat, NUAT_SETTINGS),
}


def measure_candidate(run, name, recipe, dataset, config):
    model_config = ModelConfig.from_dataset(dataset, run.options.architecture, {})
    model = run.load_or_train(name, model_config, recipe, dataset, config)
    result = unmask.audit(model, *run.load_test_set(), EPS)
    return run.read_training_seconds(name), result.clean_accuracy, result.robust_accuracy


def main():
    run = ResumableRun(__doc__, default_epochs=60)
    dataset = run.load_dataset("cifar10", "train")
    seconds_by_name = {}
    for divisor in EPOCH_DIVISORS:
        epochs = max(1, run.options.epochs // divisor)
        for candidate, (create_recipe, settings) in CANDIDATES.items():
            name = f"{candidate}, {epochs} epochs"
            config = Training(epochs, augment="crop-flip", **settings)
            recipe = create_recipe(ThreatModel(EPS))
            seconds, clean_accuracy, robust_accuracy = run.load_or_measure(
                name, partial(measure_candidate, run, name, recipe, dataset, config)
            )
            print(
                f"{name}: {seconds:.0f} s, clean {clean_accuracy:.1%}, audit {robust_accuracy:.1%}"
            )
            if robust_accuracy >= TARGET_ACCURACY:
                seconds_by_name[name] = seconds
        if seconds_by_name:
            break
    fastest_name = min(seconds_by_name, key=seconds_by_name.get, default="none")
    print(f"Fastest to {TARGET_ACCURACY:.0%}: {fastest_name}")


if __name__ == "__main__":
    main()
