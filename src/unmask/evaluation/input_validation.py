"""Validate an evaluation's devices, batch sizes, labels, reject class and auxiliary models."""

from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Integral

import torch
from torch import Tensor

from unmask.defenses.wrappers.threshold import RejectingModule
from unmask.errors import InputError
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.isolation import Model, get_first_weight

# One device, or several: a sequence, or a string such as "cuda:0,cuda:1".
Devices = torch.device | str | Sequence[torch.device | str]


def select_devices(requested: Devices | None, model: Model, images: Tensor) -> list[torch.device]:
    """Return the requested devices, or else that of the model's weights or of `images`."""
    weight = get_first_weight(model)
    names = requested or (images.device if weight is None else weight.device)
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")]
    devices = []
    for name in names if isinstance(names, Sequence) else [names]:
        try:
            devices.append(torch.empty(0, device=name).device)  # 'cuda' becomes 'cuda:0'
        except (RuntimeError, AssertionError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"device '{name}' cannot be used: {reason}") from error
    if len({device.type for device in devices}) > 1:
        raise InputError(f"the devices {', '.join(map(str, devices))} must be of one type")
    if len(set(devices)) > 1 and weight is None:
        raise InputError("several devices require an nn.Module as the model, to copy it to each")
    return devices


def validate_batch_sizes(batch_size: int | None, min_batch_size: int | None) -> None:
    for name, value in (("batch_size", batch_size), ("min_batch_size", min_batch_size)):
        if value is not None and not (isinstance(value, Integral) and value >= 1):
            raise InputError(f"{name} {value} must be at least 1, and an integer")
    if batch_size and min_batch_size and min_batch_size > batch_size:
        raise InputError(f"min_batch_size {min_batch_size} must not exceed batch_size {batch_size}")


def infer_reject_class(model: ModelAdapter, probe_images: Tensor) -> int | None:
    """Return -1 if the model's outputs are those of a `RejectingModule`, however it is wrapped."""
    rejecting_modules = [
        module for module in model.state.get_modules() if isinstance(module, RejectingModule)
    ]
    if not rejecting_modules:
        return None
    output_counts: list[int] = []

    def record_output_count(module: object, inputs: object, outputs: Tensor) -> None:
        output_counts.append(outputs.shape[1])

    with ExitStack() as hooks:
        for module in rejecting_modules:
            hooks.enter_context(module.register_forward_hook(record_output_count))
        model.compute_outputs(probe_images)
    return -1 if model.properties.class_count in output_counts else None


def validate_labels_for_model(
    model: ModelAdapter, labels: Tensor, reject_class: int | None
) -> None:
    """Require each label to be an output of the model, other than the reject class."""
    min_label, max_label, output_count = (
        int(labels.min()),
        int(labels.max()),
        model.properties.class_count,
    )
    if min_label < 0 or max_label >= output_count:
        raise InputError(
            f"labels span [{min_label}, {max_label}] but the model has {output_count} outputs; "
            f"number the classes from 0 to {output_count - 1}"
        )
    if reject_class is not None and (labels == reject_class).any():
        raise InputError(f"some labels are {reject_class}, the reject class; remove those images")


def validate_reject_class(reject_class: int | None, output_count: int) -> int | None:
    """Return `reject_class` as a non-negative index; a negative one counts from the last output."""
    if reject_class is None:
        return None
    if not -output_count <= reject_class < output_count or output_count < 3:
        raise InputError(
            f"reject_class {reject_class} must be one of the model's {output_count} outputs, "
            "which must include at least two other classes"
        )
    return reject_class % output_count


def validate_auxiliary_model(
    auxiliary: ModelAdapter, model: ModelAdapter, reject_class: int | None, role: str
) -> None:
    """Require the same output count, except that a surrogate may lack a final reject class."""
    model_count, auxiliary_count = model.properties.class_count, auxiliary.properties.class_count
    lacks_only_reject_class = reject_class == model_count - 1 == auxiliary_count
    if role == "surrogate" and lacks_only_reject_class:
        return
    if auxiliary_count != model_count:
        raise InputError(
            f"the {role} has {auxiliary_count} outputs and the model {model_count}; "
            "they must have the same classes"
        )
