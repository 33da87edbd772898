"""Compare adversarial training on CIFAR-10 with a baseline PGD training loop, on one core.

    python -m benchmarks.training steps              # throughput on the same recipe
    python -m benchmarks.training plain RATE...      # baseline: PGD-10, 10 epochs, each peak rate
    python -m benchmarks.training ours EPOCHS RATE...
    python -m benchmarks.training fast EPOCHS...     # the preset cifar10-fast, with three seeds

Times are CPU time. Learning rates are selected on 2,000 held-out training images.
"""

import math
import sys
import time

import torch
from ruamel.yaml import YAML
from torch.nn import functional as F

import unmask
from benchmarks.zoo import DATA_DIRECTORY
from unmask.attacks.threat_model import ThreatModel
from unmask.data.splits import load_splits
from unmask.data.tensors import to_tensors
from unmask.defenses.recipes.madry import madry
from unmask.defenses.recipes.noisy_fgsm import noisy_fgsm
from unmask.models.checkpoint import ModelConfig
from unmask.presets import PRESETS_DIRECTORY
from unmask.training.api import create_recipe
from unmask.training.trainer import Training, train_classifier

EPS = 8 / 255
BATCH_SIZE = 128
NOISY_FGSM_NOISE = 0.5


def train_baseline(
    model_config,
    dataset,
    epochs,
    learning_rate,
    device="cpu",
    batch_size=BATCH_SIZE,
    on_epoch=lambda: None,
):
    """Run PGD-10 training in eager float32 PyTorch, as in tutorials, on images in memory."""
    torch.manual_seed(0)
    model = model_config.build_network().to(device)
    images, labels = to_tensors(dataset, device)
    images = images.clone(memory_format=torch.contiguous_format)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0)
    step_count = epochs * math.ceil(len(labels) / batch_size)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, step_count + 1, anneal_strategy="linear"
    )
    for _ in range(epochs):
        for indices in torch.randperm(len(labels), device=device).split(batch_size):
            batch_images, batch_labels = images[indices], labels[indices]
            noise = torch.empty_like(batch_images).uniform_(-EPS, EPS)
            adv_images = (batch_images + noise).clamp(0, 1)
            model.eval()
            for _ in range(10):
                adv_images.requires_grad_()
                loss = F.cross_entropy(model(adv_images), batch_labels)
                (gradient,) = torch.autograd.grad(loss, adv_images)
                adv_images = adv_images.detach() + EPS / 4 * gradient.sign()
                perturbations = (adv_images - batch_images).clamp(-EPS, EPS)
                adv_images = (batch_images + perturbations).clamp(0, 1)
            model.train()
            optimizer.zero_grad()
            F.cross_entropy(model(adv_images), batch_labels).backward()
            optimizer.step()
            scheduler.step()
        on_epoch()
    return model.eval()


def measure_cpu_time(function, *args, **kwargs):
    """Return the result of the call and its CPU time in seconds."""
    start_time = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - start_time


def measure_min_cpu_time(repeat_count, function, *args):
    return min(measure_cpu_time(function, *args)[1] for _ in range(repeat_count))


def compare_throughput(dataset):
    recipe = madry(ThreatModel(EPS))
    cases = (("small-cnn", 2560, 3), ("small-resnet", 1280, 3), ("resnet18", 128, 1))
    for architecture, image_count, repeat_count in cases:
        model_config = ModelConfig.from_dataset(dataset, architecture, {})
        subset = dataset[:image_count]
        baseline_seconds = measure_min_cpu_time(
            repeat_count, train_baseline, model_config, subset, 1, 0.003
        )
        for precision in ("float32", "auto"):
            config = Training(epochs=1, batch_size=BATCH_SIZE, precision=precision)
            seconds = measure_min_cpu_time(
                repeat_count, train_classifier, model_config, recipe, subset, config
            )
            speedup = baseline_seconds / seconds
            print(f"{architecture}, {precision}: {speedup:.2f}× as fast", flush=True)


def print_accuracies(name, model, seconds, splits):
    cells = []
    for split in sorted(splits.keys() - {"train"}, reverse=True):
        result = unmask.audit(model, *to_tensors(splits[split]), EPS)
        cells.append(f"{split} {result.clean_accuracy:.2%} / {result.robust_accuracy:.2%}")
    print(f"{name}: {seconds:.0f} s; clean / robust accuracy: {', '.join(cells)}", flush=True)


def measure_fast_preset(splits, epochs):
    """Train and audit `cifar10-fast`. The time includes the checks for catastrophic overfitting."""
    params = YAML(typ="safe").load(PRESETS_DIRECTORY / "cifar10-fast.yaml")
    ((recipe_name, options),) = params["defend"].items()
    recipe = create_recipe(recipe_name, lambda _: ThreatModel(EPS), options)
    dataset, network = splits["train"], params["model"]
    model_config = ModelConfig.from_dataset(dataset, network["architecture"], network["options"])
    config = Training(**params["train"] | {"epochs": epochs})
    for seed in range(3):
        (model, _), seconds = measure_cpu_time(
            train_classifier, model_config, recipe, dataset, config, seed=seed
        )
        name = f"cifar10-fast, {epochs} epochs, seed {seed}"
        print_accuracies(name, model, seconds, {"test": splits["test"]})


def main():
    torch.set_num_threads(1)
    command, *arguments = sys.argv[1:]
    splits = load_splits(str(DATA_DIRECTORY / "cifar10"), validation=2000)
    dataset = splits["train"]
    model_config = ModelConfig.from_dataset(dataset, "small-cnn", {})
    train_baseline(model_config, dataset[:256], 2, 0.003)  # warm-up
    if command == "steps":
        compare_throughput(dataset)
    elif command == "plain":
        for learning_rate in map(float, arguments):
            model, seconds = measure_cpu_time(
                train_baseline, model_config, dataset, 10, learning_rate
            )
            print_accuracies(f"plain, rate {learning_rate}", model, seconds, splits)
    elif command == "fast":
        for epochs in map(int, arguments):
            measure_fast_preset(splits, epochs)
    elif command == "ours":
        recipe = noisy_fgsm(ThreatModel(EPS), noise=NOISY_FGSM_NOISE)
        for learning_rate in map(float, arguments[1:]):
            config = Training(epochs=int(arguments[0]), batch_size=BATCH_SIZE, lr=learning_rate)
            (model, _), seconds = measure_cpu_time(
                train_classifier, model_config, recipe, dataset, config
            )
            name = f"noisy-fgsm, {config.epochs} epochs, rate {learning_rate}"
            print_accuracies(name, model, seconds, splits)


if __name__ == "__main__":
    main()
