"""The stored resume state: its file, its configuration fingerprint and the global RNG states."""

import io
import random
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unmask.models.checkpoint import ModelConfig
from unmask.training.config import OMITTED_AT_DEFAULT, Training

History = list[dict[str, float]]  # the metrics of each completed epoch

# Stored states are matched by their fingerprint's exact text, so these templates are a file format.
# Their labels are literals, which do not follow the names of classes.
_MODEL_TEMPLATE = (
    "Blueprint(architecture={0.architecture!r}, shape={0.shape!r}, classes={0.classes!r}, "
    "rejects={0.rejects!r}, options={0.options!r}, wrapping={1})"
)
_WRAPPER_TEMPLATE = (
    "Wrapping(name={0.name!r}, eps={0.eps!r}, options={0.options!r}, rejects={0.rejects!r})"
)
_TRAINING_TEMPLATE = (
    "Training(epochs={0.epochs!r}, batch_size={0.batch_size!r}, optimizer={0.optimizer!r}, "
    "lr={0.lr!r}, weight_decay={0.weight_decay!r}, schedule={0.schedule!r}, drops={0.drops!r}, "
    "augment={0.augment!r}, precision={0.precision!r}{1})"
)


def format_config_fingerprint(
    model_config: ModelConfig,
    config: Training,
    *,
    image_count: int,
    seed: int,
    device_type: str,
    world_size: int,
    input_checksums: Mapping[str, int] | None = None,
) -> str:
    """Return the text that identifies the training run to which a resume state belongs.

    `input_checksums` identifies optional inputs, such as initial weights, by name.
    """
    wrapper = _WRAPPER_TEMPLATE.format(model_config.wrapping) if model_config.wrapping else None
    model = _MODEL_TEMPLATE.format(model_config, wrapper)
    optional_values = {
        name: getattr(config, name)
        for name in OMITTED_AT_DEFAULT
        if getattr(config, name) != getattr(Training, name)
    }
    optional_values.update(input_checksums or {})
    suffix = "".join(f", {name}={value!r}" for name, value in optional_values.items())
    training = _TRAINING_TEMPLATE.format(config, suffix)
    return f"({model}, {training}, {image_count!r}, {seed!r}, {device_type!r}, {world_size!r})"


def get_global_rng_states(device: torch.device) -> dict[str, Any]:
    """Return the global generators' states, in types that a `weights_only` load accepts."""
    accelerator_state = None
    if device.type != "cpu":
        accelerator_state = torch.get_device_module(device).get_rng_state(device)
    algorithm, keys, *position = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "accelerator": accelerator_state,
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *position),
    }


def set_global_rng_states(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states["accelerator"], device)
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


def save_resume_state(path: Path, state: dict[str, Any]) -> None:
    """Write `state` to `path` atomically."""
    # Serialized in memory, because on a full disk the error of `torch.save` names no cause.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    temporary_path = path.with_name(f"{path.name}.draft")
    try:
        temporary_path.write_bytes(buffer.getbuffer())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def load_resume_state(path: Path) -> dict[str, Any] | None:
    """Return the state in `path`, or None if the file is missing or corrupt."""
    if not _has_valid_checksums(path):
        return None
    state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
    return state


def _has_valid_checksums(path: Path) -> bool:
    """PyTorch writes checksums, but does not verify them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError):
        return False
