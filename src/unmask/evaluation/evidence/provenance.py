"""Identify the model and the data of an evaluation, independently of file names and processors."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from unmask.attacks.criterion import Criterion
from unmask.attacks.projection import PIXEL_LEVELS
from unmask.attacks.state import AttackState
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.runtime import get_environment_info

MARGIN_SAMPLE_COUNT = 32


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What was evaluated, and with which software.

    Attributes:
        model_name: A description, which is never compared.
        model_digest: The SHA-256 of the parameters' values; None if no module has any.
        clean_margins: The margins of the first images. They cover what `model_digest` does not:
            the code, the buffers and the normalization.
        data_name: A description, which is never compared.
        data_digest: The SHA-256 of the images, rounded to 8 bits, and of their labels.
        data_indices: The index of each image in its data source; None if they are the first ones.
        versions: The versions of Unmask, PyTorch, NumPy and Python, and the device.
    """

    model_name: str
    model_digest: str | None
    clean_margins: list[float]
    data_name: str
    data_digest: str
    data_indices: list[int] | None = None
    versions: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that are added to a result's JSON."""
        return {
            "model": {"name": self.model_name, "digest": self.model_digest},
            "data": {
                "name": self.data_name,
                "digest": self.data_digest,
                "indices": self.data_indices,
            },
            "versions": self.versions,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], clean_margins: list[float]) -> "Provenance":
        model, data = stored["model"], stored["data"]
        return cls(
            model_name=model["name"],
            model_digest=model["digest"],
            clean_margins=clean_margins,
            data_name=data["name"],
            data_digest=data["digest"],
            data_indices=data["indices"],
            versions=stored["versions"],
        )


class DataHasher:
    """Computes `Provenance.data_digest`, whatever the chunk sizes are."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def update(self, images: Tensor, labels: Tensor) -> None:
        for image, label in zip(images.cpu(), labels.tolist(), strict=True):
            self._hash.update(f"{label} {tuple(image.shape)}".encode())
            self._hash.update((image * PIXEL_LEVELS).round_().byte().numpy().tobytes())

    def get_digest(self) -> str:
        return self._hash.hexdigest()


class ProvenanceRecorder:
    """Observes an evaluation, without calling the model."""

    def __init__(self) -> None:
        self._hasher = DataHasher()
        self._model_digest: str | None = None
        self._clean_margins: list[float] = []
        self._device = "cpu"

    def wrap_spec(self, spec: AttackSpec) -> AttackSpec:
        """Return `spec` with a `run` that first records each chunk."""

        def record_and_run(
            state: AttackState, chunk: slice, stand_in: ModelAdapter | None
        ) -> AttackMetadata:
            if chunk.start == 0:  # also after a restart
                self._hasher, self._device = DataHasher(), str(state.model.device)
                self._model_digest = compute_model_digest(state.model)
                self._clean_margins = compute_clean_margins(state)
            self._hasher.update(state.images, state.criterion.labels)
            return spec.run(state, chunk, stand_in) if spec.run else AttackMetadata()

        return replace(spec, run=record_and_run)

    def get_provenance(
        self, model_name: str, data_name: str, data_indices: Iterable[int] | None = None
    ) -> Provenance:
        indices = None if data_indices is None else [int(index) for index in data_indices]
        return Provenance(
            model_name=model_name,
            model_digest=self._model_digest,
            clean_margins=self._clean_margins,
            data_name=data_name,
            data_digest=self._hasher.get_digest(),
            data_indices=None if indices == list(range(len(indices or ()))) else indices,
            versions=get_environment_info(self._device),
        )


def compute_model_digest(model: ModelAdapter) -> str | None:
    """Hash the set of parameter values, which wrapping, renaming or copying does not change.

    Buffers are left out, since a constructor may compute them with another processor's rounding.
    """
    if model.properties.is_stateful:
        model.state.restore_tensors()
    digests = {
        hashlib.sha256(parameter.detach().float().cpu().contiguous().numpy().data).digest()
        for module in model.state.get_modules()
        for parameter in module.parameters(recurse=False)
        # A subclass, such as a quantized or lazy parameter, may have no plain values.
        if type(parameter) is nn.Parameter
        and parameter.layout == torch.strided
        and not (parameter.is_meta or parameter.is_quantized or parameter.is_complex())
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest() if digests else None


def compute_clean_margins(state: AttackState) -> list[float]:
    criterion = Criterion(state.criterion.labels[:MARGIN_SAMPLE_COUNT])
    return criterion.compute_margin(state.clean_logits[:MARGIN_SAMPLE_COUNT]).tolist()
