"""Compare the throughput of PGD-10 training with that of a plain eager float32 loop.

It measures one model at batch size 128, and one and four processes at batch size 60, as in a
sweep. Speedups are relative to one plain loop at the same batch size. The first epoch, in which
steps are compiled and captured, is timed separately.
"""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks.gpu.resumable_run import ResumableRun
from benchmarks.training import BATCH_SIZE, EPS, train_baseline
from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipes.madry import madry
from unmask.models.checkpoint import ModelConfig
from unmask.training.config import Training
from unmask.training.trainer import Trainer

MAX_BATCH_COUNT = 32
TIMED_EPOCH_COUNT = 2
SWEEP_BATCH_SIZE, SWEEP_PROCESS_COUNT = 60, 4
LEARNING_RATE = 0.003
# The settings of `Training` for each variant; None is the plain loop.
VARIANTS = {
    "plain": None,
    "float32": {"precision": "float32"},
    "the default": {},
    "compiled": {"compile": True},
}


def time_training(settings, architecture, dataset, batch_size, device, barrier):
    """Train, and time the epochs after the first. All processes start those together."""
    model_config = ModelConfig.from_dataset(dataset, architecture, {})
    timestamps = [time.monotonic()]

    def record_epoch():
        if device.type == "cuda":
            torch.cuda.synchronize()
        if len(timestamps) == 1:
            barrier.wait()
        timestamps.append(time.monotonic())

    epoch_count, eager_reason = 1 + TIMED_EPOCH_COUNT, None
    try:
        if settings is None:
            train_baseline(
                model_config, dataset, epoch_count, LEARNING_RATE, device, batch_size, record_epoch
            )
        else:
            # The schedule is longer, because its last step is eager.
            config = Training(epoch_count + 1, batch_size, lr=LEARNING_RATE, **settings)
            trainer = Trainer(model_config, madry(ThreatModel(EPS)), dataset, config, device=device)
            for _ in range(epoch_count):
                trainer.train_epoch()
                record_epoch()
            eager_reason = trainer.eager_reason
    except BaseException:
        barrier.abort()
        raise
    return timestamps, eager_reason


def measure_throughput(settings, architecture, dataset, batch_size, device, process_count):
    """Return the aggregate images per second of `process_count` simultaneous training runs."""
    batch_count = min(MAX_BATCH_COUNT, len(dataset) // batch_size)
    dataset = dataset[: batch_count * batch_size]
    train = partial(time_training, settings, architecture, dataset, batch_size, device)
    if process_count == 1:
        results = [train(threading.Barrier(1))]
    else:
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(process_count, context) as executor:
            results = list(executor.map(train, [manager.Barrier(process_count)] * process_count))
    timestamps, eager_reasons = zip(*results, strict=True)
    seconds = max(times[-1] for times in timestamps) - min(times[1] for times in timestamps)
    return {
        "images_per_second": process_count * TIMED_EPOCH_COUNT * len(dataset) / seconds,
        "first_epoch_seconds": max(times[1] - times[0] for times in timestamps),
        "eager_reason": next(filter(None, eager_reasons), None),
    }


def main():
    run = ResumableRun(__doc__)
    dataset = run.load_dataset("cifar10", "train")
    if run.device.type == "cuda":
        cases = [(BATCH_SIZE, 1, list(VARIANTS))]
        sweep_variants = ["plain", "the default", "compiled"]
        cases += [(SWEEP_BATCH_SIZE, count, sweep_variants) for count in (1, SWEEP_PROCESS_COUNT)]
    else:  # a dry run
        cases = [(BATCH_SIZE, 1, ["plain", "the default"])]
    baselines = {}
    for batch_size, process_count, names in cases:
        for name in names:
            label = f"batch size {batch_size}, {process_count} at once, {name}"
            arguments = run.options.architecture, dataset, batch_size, run.device, process_count
            measure = partial(measure_throughput, VARIANTS[name], *arguments)
            result = run.load_or_measure(f"throughput at {label}", measure)
            throughput = result["images_per_second"]
            speedup = throughput / baselines.setdefault(batch_size, throughput)
            line = f"{label}: {throughput:,.0f} images/s, {speedup:.2f}×"
            line += f"; first epoch {result['first_epoch_seconds']:.1f} s"
            if result["eager_reason"]:
                line += f"; eager, because {result['eager_reason']}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
