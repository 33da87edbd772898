"""The sample images that a report shows. Needs no PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from unmask.data.image_dataset import Pixels, to_uint8

REPORT_SAMPLES_FILE = "exhibit.npz"


@dataclass(frozen=True)
class ReportSamples:
    """The field names are also the keys of the stored arrays."""

    labels: list[int]
    answers: list[int]  # the model's predictions for `attacked`
    clean: Pixels
    attacked: Pixels

    def save(self, path: Path) -> None:
        pixels = {"clean": to_uint8(self.clean), "attacked": to_uint8(self.attacked)}
        arrays: dict[str, Any] = vars(self) | pixels
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """The robustness curve that files up to version 0.8 also hold is ignored."""
        with np.load(path) as arrays:
            labels, answers = arrays["labels"].tolist(), arrays["answers"].tolist()
            return cls(labels, answers, arrays["clean"], arrays["attacked"])
