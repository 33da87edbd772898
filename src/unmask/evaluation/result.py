"""The return type of `unmask.audit` and `unmask.attack`."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmask.errors import InputError
from unmask.evaluation.evidence.provenance import Provenance
from unmask.evaluation.metrics import RobustnessMetrics
from unmask.evaluation.robustbench import build_model_info
from unmask.models.isolation import Model


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(RobustnessMetrics):
    """The metrics of an audit or attack, with its adversarial examples.

    It has every field and property of `RobustnessMetrics`, such as `robust_accuracy` and
    `verdict`. `print(result)` gives a summary, and `len(result)` the number of images.

    Attributes:
        adversarial: For each image a verified adversarial example, or else the clean image.
            For a large `DataLoader` or `Dataset` it is mapped from a temporary file.
        labels: The class index of each image.
        mask: The threat model's mask, as booleans of shape (1 or N, 1 or C, H, W).
        distances: For a minimum-distance search, the distance of each image.
        provenance: The names and digests of the model and the data, and the software versions.
    """

    adversarial: Tensor
    labels: Tensor
    mask: Tensor | None = None
    distances: list[float] | None = None
    provenance: Provenance | None = None

    @property
    def robust(self) -> Tensor:
        """A boolean tensor: whether each image is correct and has no adversarial example."""
        return torch.tensor(self.is_robust, device=self.adversarial.device)

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON-compatible values, without the images.

        Returns:
            The format version, the metrics, and `model`, `data` and `versions`.
        """
        return super().to_dict() | (self.provenance.to_dict() if self.provenance else {})

    def to_json(self) -> str:
        """Serialize the metrics, without the images.

        Returns:
            A JSON object with the keys of `to_dict`.
        """
        return json.dumps(self.to_dict())

    def to_robustbench(self, **fields: Any) -> dict[str, Any]:
        """Export an entry for RobustBench's `model_info` directory.

        Args:
            **fields: Any of `link`, `name`, `authors`, `additional_data`, `number_forward_passes`,
                `dataset`, `venue` and `architecture`.

        Returns:
            The entry. The robust accuracy is its `reported`; `autoattack_acc` is None.

        Raises:
            InputError: If RobustBench does not have the threat model.
        """
        versions = self.provenance.versions if self.provenance else {}
        return build_model_info(self, versions.get("unmask") or version("unmask"), **fields)

    def save_adversarial(
        self,
        path: str | Path,
        *,
        attacked_only: bool = False,
        model: Model | None = None,
        images: Any = None,
    ) -> Path:
        """Write `adversarial` as evidence for `unmask verify`. `unmask audit --data` reads it too.

        Args:
            path: An `.npz` file with the arrays `images` (N×H×W×C floats, or uint8 with
                `quantize`), `labels`, `indices` and `metadata`. Or `adv.png` or `adv/`, either of
                which writes the attacked images to `adv/LABEL/INDEX.png`.
            attacked_only: Whether the `.npz` file omits the images without an adversarial example.
            model: For PNG files without `quantize`, the evaluated model. Each example is rounded
                inside the ε-ball, and omitted unless it is still adversarial.
            images: With `model`, the evaluated images or their `DataLoader` or `Dataset`.

        Returns:
            The file or the directory.

        Raises:
            InputError: If PNG files cannot be verified, or would replace other files.
            OSError: If `path` cannot be written.
        """
        from unmask.evaluation.evidence import export  # which imports this module

        if (model is None) != (images is None):
            raise InputError("pass both model and images, or neither")
        inputs = None if model is None else export.read_rounding_inputs(self, model, images)
        return export.export_result(path, self, attacked_only, rounding_inputs=inputs)

    def __repr__(self) -> str:
        return str(self)
