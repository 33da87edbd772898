"""Extra training images, which stay on the host: their labels, and their part of each batch."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.image_dataset import ImageDataset, to_uint8
from unmask.data.tensors import to_tensors
from unmask.errors import InputError
from unmask.training.config import Training
from unmask.training.data_parallel import DataParallelGroup

LABELING_BATCH_SIZE = 256


class ExtraBatchLoader:
    """Copies a random sample of `dataset` to the device, in place, as CUDA graphs require.

    Attributes:
        pixels: This rank's shard of the sample, with the type and device of `training_pixels`.
        labels: Its labels.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        batch_size: int,
        training_pixels: Tensor,
        group: DataParallelGroup,
    ) -> None:
        self._dataset, self._batch_size = dataset, batch_size
        self._shard = group.get_shard(torch.arange(batch_size)).numpy()
        self.pixels = training_pixels.new_zeros(len(self._shard), *training_pixels.shape[1:])
        self.labels = training_pixels.new_zeros(len(self._shard), dtype=torch.int64)

    def load_batch(self, seed: int, progress: float) -> None:
        """Sample with replacement. The arguments determine the sample, so there is no state."""
        generator = np.random.default_rng([seed % 2**64, round(progress * 2**53)])
        indices = generator.integers(len(self._dataset), size=self._batch_size)
        sample = self._dataset[indices[self._shard]]
        pixels = sample.images
        if self.pixels.dtype == torch.uint8:
            pixels = to_uint8(pixels)
        elif pixels.dtype == np.uint8:
            pixels = pixels / np.float32(255)
        for target, array in ((self.pixels, pixels), (self.labels, sample.labels)):
            source = torch.from_numpy(array)
            target.copy_(source.pin_memory() if target.is_cuda else source, target.is_cuda)


def validate_extra_dataset(
    extra_dataset: ImageDataset | None, dataset: ImageDataset, config: Training
) -> None:
    if extra_dataset is None:
        if config.extra_fraction:
            raise InputError(f"extra_fraction is {config.extra_fraction:g}; pass extra images")
        return
    if not config.extra_fraction:
        raise InputError("the extra images would be unused; set extra_fraction above 0")
    actual_shape, expected_shape = extra_dataset.images.shape[1:], dataset.images.shape[1:]
    if actual_shape != expected_shape:
        raise InputError(f"the extra images have H×W×C {actual_shape}; expected {expected_shape}")
    labels = extra_dataset.labels
    if labels.min() < 0 or labels.max() >= len(dataset.classes):
        raise InputError(
            f"the extra labels span [{labels.min()}, {labels.max()}]; the training set has "
            f"{len(dataset.classes)} classes"
        )


@torch.no_grad()
def assign_pseudo_labels(
    dataset: ImageDataset, labeler: nn.Module, device: torch.device | str
) -> ImageDataset:
    """Return `dataset` with the predictions of `labeler`, which must be in evaluation mode."""
    predictions = []
    for start in range(0, len(dataset), LABELING_BATCH_SIZE):
        images, _ = to_tensors(
            dataset[np.arange(start, min(start + LABELING_BATCH_SIZE, len(dataset)))], device
        )
        predictions.append(labeler(images.contiguous())[:, : len(dataset.classes)].argmax(1))
    return replace(dataset, labels=torch.cat(predictions).cpu().numpy())
