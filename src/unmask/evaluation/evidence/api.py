"""`unmask.verify_evidence`."""

from pathlib import Path
from typing import Any

import torch

from unmask.evaluation.evidence.files import open_evidence
from unmask.evaluation.evidence.verification import check_evidence, get_data_indices
from unmask.evaluation.evidence.verified_bound import Verification
from unmask.evaluation.image_chunks import ImageChunks, read_labeled_images
from unmask.evaluation.input_validation import Devices
from unmask.evaluation.runner import AttackRunner
from unmask.models.isolation import Model


def verify_evidence(
    path: str | Path,
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    reject_class: int | None = None,
    batch_size: int | None = None,
    device: Devices | None = None,
) -> Verification:
    """Check saved adversarial examples against a model and its data, without running an attack.

    Each clean image and each example takes one forward pass, or a vote if the model is randomized.

    Args:
        path: A file or directory written by `Result.save_adversarial`, `unmask audit` or the
            pipeline. Nothing in it is executed.
        model: A callable from images to class scores.
        images: The data that was evaluated, as in `unmask.audit`. It may have further images.
        labels: The class index of each image, unless `images` supplies them.
        reject_class: The model's reject class, if the evidence must name the same.
        batch_size: As in `unmask.audit`.
        device: As in `unmask.audit`.

    Returns:
        The upper bound on the robust accuracy that the file proves.

    Raises:
        VerificationError: If a claim of the file is false, or it is for another model or data.
        InputError: If an argument is invalid, or `path` is no evidence.
    """
    evidence = open_evidence(Path(path).expanduser())
    images, labels = read_labeled_images(images, labels, evidence.header.metrics.seed)
    indices = get_data_indices(evidence.header, len(images))
    runner = AttackRunner(
        model=model, eps=0, reject_class=reject_class, batch_size=batch_size, device=device
    )
    with torch.inference_mode(False):
        chunks = ImageChunks.from_tensors(images, labels, indices)
        return check_evidence(evidence, runner, chunks)
