"""Load the inputs of a task that evaluates the test images, or one shard of them."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.data.masks import read_mask
from unmask.evaluation.runner import AttackRunner
from unmask.evaluation.threat_inputs import resolve_targets, validate_mask
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.model_loading import get_model_labels, get_model_tensors, load_job_model
from unmask.jobs.tasks.schemas import EvaluationSpec, ShardSpec
from unmask.threat_support import RANDOM_TARGETS

GOLDEN_RATIO = (1 + 5**0.5) / 2


def get_evaluated_indices(context: TaskContext[EvaluationSpec]) -> NDArray[np.int64]:
    """Return the indices in the test set of the images to evaluate, in the order of evaluation.

    A set that is sorted by class is sampled evenly, in a low-discrepancy order, so that the leading
    images, which get the curve, the evidence and the diagnostics, also span the classes.
    """
    image_count, sample_size = len(context.load_dataset("test")), context.spec["images"]
    if not sample_size:
        return np.arange(image_count)
    order = np.argsort(np.arange(sample_size) * GOLDEN_RATIO % 1, stable=True)
    return order * image_count // sample_size


def get_shard_indices(context: TaskContext[ShardSpec]) -> NDArray[np.int64]:
    return get_evaluated_indices(context)[slice(*context.spec["shard"])]


def load_mask(context: TaskContext[object]) -> Tensor | None:
    """Return the validated mask, with one row for all test images or one for each."""
    if "mask" not in context.inputs:
        return None
    image_count, height, width, channel_count = context.load_dataset("test").images.shape
    mask = read_mask(context.inputs["mask"])
    return validate_mask(mask, image_count, (channel_count, height, width))


def load_shard(context: TaskContext[ShardSpec]) -> tuple[AttackRunner, Tensor, Tensor]:
    """Return a runner for the job's model and threat model, and the shard's images and labels."""
    spec, test_set = context.spec, context.load_dataset("test")
    start, stop = spec["shard"]
    indices = get_shard_indices(context)
    images, labels = get_model_tensors(test_set[indices], spec["model"])
    model, reject_class = load_job_model(context, "model", spec["model"])
    mask = load_mask(context)
    warnings.simplefilter("ignore")  # the results table reports the warnings
    runner = AttackRunner(
        model=model,
        reject_class=reject_class,
        seed=spec["seed"] + start,
        device=context.device,
        mask=mask if mask is None or len(mask) == 1 else mask[torch.as_tensor(indices)],
        **spec["threat"],
    )
    if runner.targets == RANDOM_TARGETS:  # an image's target must not depend on its shard
        properties, reject_class = runner.probe(images)
        leading_labels = test_set.labels[get_evaluated_indices(context)[:stop]]
        targets = resolve_targets(
            RANDOM_TARGETS,
            get_model_labels(torch.as_tensor(leading_labels), spec["model"]),
            properties.class_count,
            reject_class,
            spec["seed"],
        )
        assert targets is not None
        runner = replace(runner, targets=targets[start:])
    return runner, images, labels
