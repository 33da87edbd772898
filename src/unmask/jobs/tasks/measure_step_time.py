"""Measure a few training steps and attack passes, for `unmask plan` and for sharing GPUs."""

import time
from dataclasses import replace
from itertools import pairwise
from statistics import median

import torch
from torch import nn

from unmask.data.tensors import to_tensors
from unmask.evaluation.api import attack
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import TimingResult, TrainingSpec
from unmask.jobs.tasks.train_model import prepare_training
from unmask.training.trainer import train_classifier

TRAINING_STEP_COUNT = 6
ATTACK_IMAGE_COUNT = 128
MIN_HALVED_BATCH_SIZE = 4  # batch norm needs two images
CUDA_CONTEXT_BYTES = 2**29  # per process, outside PyTorch's allocator


def run(context: TaskContext[TrainingSpec]) -> TimingResult:
    dataset, recipe, model_config, config = prepare_training(context)
    dataset_bytes = dataset.images.nbytes + sum(images.nbytes for images in recipe.rejects)
    recipe = replace(recipe, rejects=[images[:1] for images in recipe.rejects], fallback=None)
    batch_size = min(config.batch_size, len(dataset))

    def count_images(batch_size: int) -> int:
        """Return the training images of the measured steps, without any extra images."""
        extra_batch_size = replace(config, batch_size=batch_size).extra_batch_size
        return min(TRAINING_STEP_COUNT * (batch_size - extra_batch_size), len(dataset))

    if context.device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    def get_time() -> float:
        if context.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_steps(batch_size: int) -> tuple[nn.Module, list[float]]:
        """Return the steps' durations in the second epoch; the first warms up and captures."""
        timestamps: list[float] = []
        model, _ = train_classifier(
            model_config,
            recipe,
            dataset[: count_images(batch_size)],
            # At this learning rate the weights keep their initial values, whatever the recipe.
            replace(config, epochs=3, lr=1e-12, batch_size=batch_size),
            device=context.device,
            on_progress=lambda _: timestamps.append(get_time()),
            stop_epoch=2,  # the schedule's last step is not a graph replay
            extra_dataset=dataset if config.extra_fraction else None,
        )
        measured = timestamps[len(timestamps) // 2 - 1 :]
        return model, [end - start for start, end in pairwise(measured)]

    model, durations = time_steps(batch_size)
    busy_fraction = 1.0
    if batch_size >= MIN_HALVED_BATCH_SIZE:
        # Linear extrapolation to an empty batch gives the latency, which other jobs can use.
        half_batch_seconds = median(time_steps(batch_size // 2)[1])
        busy_fraction = min(1, max(0, 2 * (1 - half_batch_seconds / median(durations))))

    images, _ = to_tensors(dataset[:ATTACK_IMAGE_COUNT], context.device)
    with torch.no_grad():
        labels = model(images)[:, : len(dataset.classes)].argmax(1)
    for steps in (1, 10):  # the first attack is a warm-up
        start_time = get_time()
        statistics = attack("pgd", model, images, labels, eps=1e-6, steps=steps).tally
        attack_seconds = get_time() - start_time
    pass_count = statistics.forward_passes + statistics.backward_passes

    memory_fraction = 0.0
    if context.device == "cuda":
        peak_bytes = torch.cuda.max_memory_reserved() + dataset_bytes + CUDA_CONTEXT_BYTES
        memory_fraction = peak_bytes / torch.cuda.mem_get_info()[1]
    return {
        "seconds_per_image": sum(durations) / count_images(batch_size),
        "seconds_per_pass": attack_seconds / pass_count,
        "busy_fraction": busy_fraction,
        "memory_fraction": memory_fraction,
    }
