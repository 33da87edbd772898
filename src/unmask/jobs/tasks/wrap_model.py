"""Wrap a trained network in an inference-time defense, and save both as one checkpoint."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from unmask import registry
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.defenses.wrappers.threshold import Detector
from unmask.epsilon import compute_per_pixel_epsilon
from unmask.errors import InputError
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.model_loading import load_job_model
from unmask.jobs.tasks.schemas import ModelResult, WrappedModelSpec
from unmask.models import CHECKPOINT_FILENAME
from unmask.models.adapter.probing import compute_model_logits
from unmask.models.checkpoint import WrapperConfig, load_checkpoint, save_checkpoint
from unmask.options import get_input_names

MAX_POOL_VALUES = 2**23  # pixel values, over all classes


def run(context: TaskContext[WrappedModelSpec]) -> ModelResult:
    spec = context.spec
    wrapper_name = spec["wrapper"]["name"]
    network, model_config = load_checkpoint(context.inputs["network"], spec["architecture"])
    eps = compute_per_pixel_epsilon(shape=model_config.shape, **spec["threat"])
    wrapper_config = WrapperConfig(wrapper_name, eps, spec["wrapper"]["options"])
    pool = None
    if "pool" in get_input_names(registry.load_component("wrapper", wrapper_name)):
        pool = _build_image_pool(context.load_dataset("train"))
    # Building the wrapper here makes an error in it fail this job, instead of every attack job.
    model = wrapper_config.wrap_network(network, pool)
    fitted_buffers = None
    if isinstance(model, Detector):
        _fit_detector(context, model.to(context.device))
        wrapper_config = replace(wrapper_config, rejects=True)
        fitted_buffers = dict(model.named_buffers(recurse=False))
    model_config = replace(model_config, wrapping=wrapper_config)
    checkpoint_path = context.output_directory / CHECKPOINT_FILENAME
    save_checkpoint(checkpoint_path, network, model_config, pool, fitted_buffers)
    return {"reject_class": model_config.reject_class}


def _fit_detector(context: TaskContext[WrappedModelSpec], detector: Detector) -> None:
    validation_images, _ = to_tensors(context.load_dataset("validation"))
    if "like" in context.spec:  # match the acceptance rate of another model
        baseline, reject_class = load_job_model(context, "like", context.spec["like"])
        assert reject_class is not None
        predictions = compute_model_logits(baseline, validation_images).argmax(1)
        accepted_count = int((predictions != reject_class).sum())
        detector.accept = max(1, accepted_count) / len(validation_images)
    needs_training_data = type(detector).fit_statistics is not Detector.fit_statistics
    if needs_training_data:
        detector.fit(validation_images, *to_tensors(context.load_dataset("train")))
    else:
        detector.fit(validation_images)


def _build_image_pool(dataset: ImageDataset) -> Tensor:
    """Return equally many images of each class. `dataset` is already shuffled."""
    class_count = len(dataset.classes)
    indices_by_class = [np.flatnonzero(dataset.labels == label) for label in range(class_count)]
    class_sizes = [len(indices) for indices in indices_by_class]
    if 0 in class_sizes:
        raise InputError(
            "the wrapper's image pool needs a training image of every class; increase data.train"
        )
    size_limit = max(1, MAX_POOL_VALUES // class_count // dataset.images[0].size)
    images_per_class = min(max(class_sizes), size_limit)
    pool_indices = [np.resize(indices, images_per_class) for indices in indices_by_class]
    images, _ = to_tensors(dataset[np.concatenate(pool_indices)])
    return images.reshape(class_count, images_per_class, *images.shape[1:])
