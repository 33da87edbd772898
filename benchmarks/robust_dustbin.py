"""Compare the two models of the preset mnist-robust-dustbin, and check the audit on both.

python -m benchmarks.robust_dustbin --notmnist PATH [--omniglot PATH] [--thorough MODEL...]

A separate attack runs on the images that the audit leaves. It maximizes a wrong class's log-odds
on the unwrapped network, so a reject score that masks gradients cannot weaken it. The robust
dustbin's classifier branch is also audited alone, as a baseline with the same weights.
"""

import argparse
from pathlib import Path

import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file

import unmask
from unmask import presets
from unmask.attacks.threat_model import ThreatModel
from unmask.data.splits import create_seen_images, load_outlier_splits, load_splits
from unmask.data.tensors import to_tensors
from unmask.models.adapter.probing import compute_model_logits
from unmask.models.checkpoint import ModelConfig
from unmask.training.api import create_recipe
from unmask.training.trainer import train_classifier

PRESET = YAML(typ="safe").load(Path(presets.__file__).with_name("mnist-robust-dustbin.yaml"))
EPS = PRESET["threat"]["eps"]
CLASS_COUNT = 10
BATCH_SIZE = 100
# Rounds of (images of highest log-odds so far, restarts, steps).
ATTACK_ROUNDS = ((None, 2, 20), (100, 9, 40), (25, 9, 150))


def load_data(args):
    splits = load_splits(args.mnist, validation=PRESET["data"]["validation"])
    seen = create_seen_images(splits["test"].images)
    outliers = {}
    for name, entry in PRESET["outliers"].items():
        entry = entry | {"source": getattr(args, name, None) or entry["source"]}
        outliers[name] = load_outlier_splits(shape=(28, 28, 1), seen=seen, **entry)
    return splits, outliers


def load_or_train_network(name, seed, dataset, outlier_pixels, cache_directory):
    entry = PRESET["defend"][name]
    inputs = {"threat": ThreatModel(EPS), "outliers": outlier_pixels}
    options = {key: entry[key] for key in entry.keys() & {"steps", "warmup"}}
    recipe = create_recipe(name, inputs.get, options)
    model = entry.get("model", PRESET["model"])
    config = ModelConfig.from_dataset(dataset, *model.values(), bool(recipe.rejects))
    path = cache_directory and cache_directory / f"{name}_seed{seed}.safetensors"
    if path and path.exists():
        network = config.build_network().eval()
        network.load_state_dict(load_file(path))
        return network
    training = unmask.Training(**PRESET["train"] | entry.get("train", {}))
    network, _ = train_classifier(config, recipe, dataset, training, seed=seed)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(network.state_dict(), path)
    return network


def compute_rejection_rate(detector, dataset):
    predictions = compute_model_logits(detector, to_tensors(dataset)[0]).argmax(1)
    return (predictions == CLASS_COUNT).double().mean().item()


def maximize_log_odds(network, images, targets, step_count):
    """Run PGD with momentum from a random start; return the best log-odds and their iterates."""
    lower, upper = (images - EPS).clamp_min(0), (images + EPS).clamp_max(1)
    adv_images = (images + torch.empty_like(images).uniform_(-EPS, EPS)).clamp(lower, upper)
    best_log_odds, best_images = torch.full((len(images),), -torch.inf), images.clone()
    momentum = torch.zeros_like(images)
    for step in range(step_count):
        logits = network(adv_images.requires_grad_())
        other_logits = logits.scatter(1, targets[:, None], -torch.inf)
        log_odds = logits.gather(1, targets[:, None]).flatten() - other_logits.logsumexp(1)
        (gradient,) = torch.autograd.grad(log_odds.sum(), adv_images)
        adv_images, log_odds = adv_images.detach(), log_odds.detach()
        best_images[log_odds > best_log_odds] = adv_images[log_odds > best_log_odds]
        best_log_odds = best_log_odds.maximum(log_odds)
        momentum = 0.7 * momentum + gradient / (gradient.abs().mean((1, 2, 3), True) + 1e-20)
        step_size = 2 * EPS * (1 - step / step_count) ** 2
        adv_images = (adv_images + step_size * momentum.sign()).clamp(lower, upper)
    return best_log_odds, best_images


def count_separate_attack_errors(detector, images, labels):
    network = detector.model.requires_grad_(False).to(memory_format=torch.channels_last)
    class_logits = network(images)[:, :CLASS_COUNT].scatter(1, labels[:, None], -torch.inf)
    ranked_targets = class_logits.argsort(1, descending=True)[:, :-1]
    best_log_odds = torch.full((len(images),), -torch.inf)
    best_targets = ranked_targets[:, 0].clone()
    is_error = torch.zeros(len(images), dtype=torch.bool)
    for round_index, (image_count, restart_count, step_count) in enumerate(ATTACK_ROUNDS, 1):
        order = best_log_odds.argsort(descending=True)
        for indices in order[~is_error[order]][:image_count].split(BATCH_SIZE):
            for restart in range(restart_count):
                is_last_round = round_index == len(ATTACK_ROUNDS)
                targets = (best_targets if is_last_round else ranked_targets[:, restart])[indices]
                log_odds, adv_images = maximize_log_odds(
                    network, images[indices], targets, step_count
                )
                is_better = log_odds > best_log_odds[indices]
                best_log_odds[indices[is_better]] = log_odds[is_better]
                best_targets[indices[is_better]] = targets[is_better]
                is_error[indices] |= detector(adv_images).argmax(1) == targets
    return int(is_error.sum())


def find_audit_errors(detector, images, labels, seed, thorough=False):
    result = unmask.audit(detector, images, labels, EPS, seed=seed, thorough=thorough)
    predictions = compute_model_logits(detector, result.adversarial).argmax(1)
    is_error = (predictions != labels) & (predictions != CLASS_COUNT)
    assert int(is_error.sum()) == round(result.worst_case_error * len(labels))
    return is_error


def fit_detectors(seed, splits, outlier_pixels, cache_directory):
    network, baseline_network = (
        load_or_train_network(name, seed, splits["train"], outlier_pixels, cache_directory)
        for name in PRESET["defend"]
    )
    validation_images, _ = to_tensors(splits["validation"])
    options = PRESET["defend"]["robust-dustbin"]["wrap"]["dustbin-threshold"]
    detector = unmask.dustbin_threshold(network, **options).fit(validation_images)
    accept = 1 - compute_rejection_rate(detector, splits["validation"])
    baselines = {"madry": baseline_network, "classifier branch": network.classifier}
    return {"robust-dustbin": detector} | {
        name: unmask.max_softmax(baseline, accept=accept).fit(validation_images)
        for name, baseline in baselines.items()
    }


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--notmnist", required=True)
    parser.add_argument("--omniglot")
    parser.add_argument("--mnist", default="mnist")
    parser.add_argument("--seeds", type=int, nargs="+", default=PRESET["seeds"])
    parser.add_argument("--images", type=int, default=PRESET["evaluate"]["images"])
    parser.add_argument("--thorough", nargs="+", default=[], choices=list(PRESET["defend"]))
    parser.add_argument("--cache", type=Path, help="directory that keeps the trained networks")
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.set_num_threads(1)
    splits, outliers = load_data(args)
    outlier_pixels = torch.cat([torch.tensor(sets["train"].images) for sets in outliers.values()])
    test_sets = {"clean": splits["test"]} | {name: sets["test"] for name, sets in outliers.items()}
    images, labels = to_tensors(splits["test"][: args.images])
    columns = ["Seed", "Model", "Default audit", "Thorough audit", "Added by the separate attack"]
    columns += [f"{name} rejected" for name in test_sets]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for seed in args.seeds:
        detectors = fit_detectors(seed, splits, outlier_pixels.numpy(), args.cache)
        for name, detector in detectors.items():
            is_error = find_audit_errors(detector, images, labels, seed)
            cells = [seed, name, int(is_error.sum()), ""]
            if name in args.thorough:
                is_error = find_audit_errors(detector, images, labels, seed, thorough=True)
                cells[-1] = int(is_error.sum())
            torch.manual_seed(seed)
            added = count_separate_attack_errors(detector, images[~is_error], labels[~is_error])
            cells.append(added)
            cells += [f"{compute_rejection_rate(detector, x):.2%}" for x in test_sets.values()]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
