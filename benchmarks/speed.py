"""Time every attack, recipe, stage and command, on a small input and on one ten times as large.

    python -m benchmarks.speed [attacks] [recipes] [commands] [--only NAME...]

Each attack and recipe runs in a separate process on one core, and is measured in CPU time. Its
speedup is relative to another library, or else to an eager float32 loop that runs only the same
number of passes. Commands use all cores and are measured in wall time; their memory is the peak
resident set size of their largest process.
"""

import argparse
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import unmask
from benchmarks import closest, components
from benchmarks.commands import create_workspace, start_command
from benchmarks.cost_meter import Cost, measure_cost
from benchmarks.training import measure_cpu_time
from unmask import registry
from unmask.data.splits import load_splits
from unmask.data.tensors import to_tensors
from unmask.defenses.dustbin_data import find_nearest_of_other_class
from unmask.jobs.privacy import disable_telemetry
from unmask.models.architectures.small_cnn import build

EPS = 0.2
BATCH_SIZE = 64
CW_L2_STEPS = 100
TRAINING_COST = Cost()  # updated by the networks of `build_counted_cnn`


class Measurement(NamedTuple):
    seconds: float
    peak_memory_mib: float
    baseline_name: str
    baseline_seconds: float


def estimate_pass_seconds(cost, batch_size):
    """Estimate the CPU time of the passes in `cost` without any other work."""
    model = build((1, 28, 28), 10)
    images = torch.rand(batch_size, 1, 28, 28, requires_grad=True)

    @torch.no_grad()
    def run_forward():
        model(images)

    def run_forward_and_backward():
        torch.autograd.grad(model(images).sum(), images)

    forward_seconds, total_seconds = (
        min(measure_cpu_time(function)[1] for _ in range(30)) / batch_size
        for function in (run_forward, run_forward_and_backward)
    )
    return cost.forward * forward_seconds + cost.backward * (total_seconds - forward_seconds)


def measure_attack(name, image_count, model, surrogate, test_set):
    images, labels = (tensor[:image_count].contiguous() for tensor in test_set)
    arguments = {"images": images, "labels": labels, "eps": EPS}
    options = {}
    if name == "cw-l2":
        options["steps"] = CW_L2_STEPS
    if name in registry.ATTACKS and registry.ATTACKS[name].needs_surrogate:
        options["surrogate"] = surrogate
    run_attack = unmask.audit if name == "audit" else partial(unmask.attack, name)
    unmask.attack("fgs", model, **arguments)  # warmup
    result, cost = measure_cost(model, partial(run_attack, **arguments, **options))
    peak_memory_mib = get_peak_memory_mib()

    if name in closest.ATTACK_NAMES:
        if not name.endswith("fgs"):
            arguments["eps"] = None
        run_baseline = partial(closest.run_foolbox_attack, name, **arguments, cw_steps=CW_L2_STEPS)
        baseline_name = "Foolbox"
        baseline_seconds = measure_cost(model, run_baseline)[1].cpu_seconds
    elif name in components.COMPONENTS:
        run_baseline = partial(components.run_official_attack, name, **arguments, norm="linf")
        baseline_name = "pyautoattack"
        baseline_seconds = measure_cost(model, run_baseline)[1].cpu_seconds
    else:
        cost.forward += result.tally.surrogate_passes // 2
        cost.backward += result.tally.surrogate_passes // 2
        baseline_name = "passes"
        baseline_seconds = estimate_pass_seconds(cost, image_count)
    return Measurement(cost.cpu_seconds, peak_memory_mib, baseline_name, baseline_seconds)


def build_counted_cnn(shape, outputs):
    def count_passes(_module, _inputs, logits):
        TRAINING_COST.forward += len(logits)
        if logits.requires_grad:
            TRAINING_COST.backward += len(logits)

    model = build(shape, outputs)
    model.register_forward_hook(count_passes)
    return model


def measure_recipe(name, image_count, images, labels):
    options = {
        "architecture": f"{__name__}:build_counted_cnn",
        "training": unmask.Training(epochs=1, batch_size=BATCH_SIZE),
        **dict.fromkeys(("outliers", "interpolations", "adversaries"), images[: image_count // 4]),
    }
    if name == "calibrated":
        options["width"] = 8
    if registry.get_default_wrapper(name):
        # After a few steps, a dustbin that is the largest class would reject every image.
        options |= {
            "validation": (images[:BATCH_SIZE], labels[:BATCH_SIZE]),
            "outliers": 1 - images[:2],
        }
    unmask.train(name, images[:BATCH_SIZE], labels[:BATCH_SIZE], EPS, **options)  # warmup
    TRAINING_COST.forward = TRAINING_COST.backward = 0
    _, seconds = measure_cpu_time(
        unmask.train, name, images[:image_count], labels[:image_count], EPS, **options
    )
    return Measurement(
        seconds, get_peak_memory_mib(), "passes", estimate_pass_seconds(TRAINING_COST, BATCH_SIZE)
    )


def measure_neighbor_search(image_count):
    """Find every image's nearest neighbor of another class, with 256 features as in LeNet."""
    features, labels = torch.randn(image_count, 256), torch.arange(image_count) % 10
    _, seconds = measure_cpu_time(
        find_nearest_of_other_class, features, labels, torch.arange(image_count)
    )
    peak_memory_mib = get_peak_memory_mib()
    query_count = 500

    def search_with_cdist():
        distances = torch.cdist(features[:query_count], features)
        return distances.masked_fill(labels[:query_count, None] == labels, torch.inf).argmin(1)

    _, query_seconds = measure_cpu_time(search_with_cdist)
    return Measurement(seconds, peak_memory_mib, "cdist", query_seconds * image_count / query_count)


def get_peak_memory_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure_in_subprocess(measure_fn, image_count):
    """Call `measure_fn` in a forked process, so that the models need not be pickled."""
    context = multiprocessing.get_context("fork")
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=lambda: child_connection.send(measure_fn(image_count)))
    process.start()
    process.join()
    assert process.exitcode == 0
    return parent_connection.recv()


def print_case_row(name, measure_fn, image_counts):
    cells = []
    for image_count in image_counts:
        measurement = measure_in_subprocess(measure_fn, image_count)
        cells += [
            f"{image_count:,}",
            f"{measurement.seconds:.2f}",
            f"{measurement.peak_memory_mib:.0f}",
            f"{measurement.baseline_seconds / measurement.seconds:.1f}×",
        ]
    print(f"| {name} | {measurement.baseline_name} | {' | '.join(cells)} |", flush=True)


def poll_peak_memory_mib(process):
    """Poll the process tree, since `ru_maxrss` inherits this process's and omits Ray's workers."""
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            process_tree = [root, *root.children(recursive=True)]
            peak_bytes = max(peak_bytes, *(member.memory_info().rss for member in process_tree))
        time.sleep(0.05 if peak_bytes < 2**26 else 0.25)
    return peak_bytes / 2**20


def measure_command(workspace, *command):
    """Return the table cells of `command` and of each DVC stage that it runs, by row suffix."""
    start_time = time.perf_counter()
    process = start_command(workspace, *command, PYTHONUNBUFFERED="1")
    stage_names, timestamps = [], []
    with ThreadPoolExecutor() as executor:
        memory_future = executor.submit(poll_peak_memory_mib, process)
        for line in process.stdout:
            if match := re.match(r"Running stage '(.*)'", line):
                stage_names.append(match[1])
                timestamps.append(time.perf_counter())
        end_time = time.perf_counter()
    assert process.returncode == 0, command
    timestamps.append(end_time)
    cells = {"": f"{end_time - start_time:.2f} | {memory_future.result():.0f}"}
    for index, stage_name in enumerate(stage_names):
        cells[f": {stage_name}"] = f"{timestamps[index + 1] - timestamps[index]:.1f} | "
    return cells


def create_command_workspace(scale):
    return create_workspace(
        Path(tempfile.mkdtemp()) / "work",
        threat__eps=EPS,
        data={
            "source": "mnist-5k",
            "train": 380 * scale,
            "validation": 20,
            "test": 100 * scale,
        },
        train__epochs=3,
        surrogate__train={},
        defend={"madry": {"steps": 3}, "dustbin": {}},
        sweep={"defence": "dustbin", "space": {"delta": [0, 0.1]}, "finalists": 1},
    )


def print_command_table():
    audit_command = (
        "unmask audit --model artifacts/defend/madry_seed0 --eps 0.2"
        " --data data/prepared/task/test.npz"
    )
    commands = [
        "unmask --help",
        "unmask plan",
        "dvc repro",
        "unmask run",
        "unmask sweep",
        audit_command,
        f"{audit_command} --report audit.html",
        "unmask store",
        "unmask track",
        "unmask init new",
    ]
    rows = {}
    for scale in (1, 10):
        workspace = create_command_workspace(scale)
        for command in commands:
            label = command.replace(audit_command, "unmask audit")
            for suffix, cells in measure_command(workspace, *command.split()).items():
                rows.setdefault(label + suffix, []).append(cells)
    print("| Command | Small: s | MiB | Ten times: s | MiB |\n" + "|---" * 5 + "|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["attacks", "recipes", "commands"])
    parser.add_argument("--only", nargs="+", metavar="NAME")
    args = parser.parse_args()
    disable_telemetry()
    if "commands" in args.groups:
        print_command_table()
    torch.set_num_threads(1)
    splits = load_splits("mnist-5k")
    train_images, train_labels = to_tensors(splits["train"])
    test_set = to_tensors(splits["test"])
    cases = {}  # name -> (measure_fn, image_counts)
    if "attacks" in args.groups:
        config = unmask.Training(epochs=6, precision="float32")
        model, surrogate = (
            unmask.train(
                "noisy-fgsm",
                train_images,
                train_labels,
                EPS,
                training=config,
                seed=seed,
                warmup=0.5,
            )
            for seed in (0, 1)
        )
        for name in ("audit", *registry.BUILT_IN["attack"]):
            measure_fn = partial(
                measure_attack, name, model=model, surrogate=surrogate, test_set=test_set
            )
            cases[name] = measure_fn, (5, 50)
    if "recipes" in args.groups:
        for name in registry.BUILT_IN["recipe"]:
            measure_fn = partial(measure_recipe, name, images=train_images, labels=train_labels)
            cases[name] = measure_fn, (384, 3840)
        cases["pairing"] = measure_neighbor_search, (5000, 50_000)
    if cases:
        print("\n| | Baseline" + " | Images | s | MiB | Speedup" * 2 + " |\n" + "|---" * 10 + "|")
    for name in args.only or cases:
        if name in cases:
            print_case_row(name, *cases[name])


if __name__ == "__main__":
    main()
