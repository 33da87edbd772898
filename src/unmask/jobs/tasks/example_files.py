"""The adversarial examples that a job keeps for the distance search and for the evidence."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.evaluation.metrics import CLEAN_ERROR
from unmask.evaluation.result import Result
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.file_names import EXAMPLES_FILE
from unmask.jobs.tasks.schemas import ExampleSpec

type ExampleByIndex = dict[int, Tensor]  # CHW, by the index in the order of evaluation


def collect_examples(result: Result, start: int) -> ExampleByIndex:
    """Return the verified examples of `result`, whose first image has the index `start`."""
    return {
        start + row: result.adversarial[row]
        for row, label in enumerate(result.broken_by)
        if label not in ("", CLEAN_ERROR)
    }


def save_examples(context: TaskContext[ExampleSpec], examples: ExampleByIndex) -> None:
    """Write those of `examples` that the spec requests, losslessly."""
    if "example_stop" not in context.spec:
        return
    indices = sorted(index for index in examples if index < context.spec["example_stop"])
    arrays: dict[str, NDArray[Any]] = {
        "indices": np.array(indices, np.int64),
        "images": np.array([examples[index].cpu().numpy() for index in indices], np.float32),
    }
    # Deflate, which `np.savez_compressed` uses, would take longer than a short attack.
    path = context.output_directory / EXAMPLES_FILE
    with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def load_examples(path: Path) -> ExampleByIndex:
    with np.load(path) as arrays:
        indices, images = arrays["indices"].tolist(), torch.from_numpy(arrays["images"])
    return dict(zip(indices, images, strict=True))


def insert_examples(images: Tensor, start: int, examples: ExampleByIndex) -> Tensor:
    """Return a copy of `images`, whose first has the index `start`, with the examples inserted."""
    return torch.stack([examples.get(index, image) for index, image in enumerate(images, start)])
