"""Open a data source for a loaded model, as images that are read one chunk at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import nn

from unmask.data.arrays import check_not_black
from unmask.data.class_filter import resolve_kept_labels, select_classes
from unmask.data.image_dataset import ImageStream, resize_and_crop
from unmask.data.labels import ClassTable, map_labels_to_outputs
from unmask.data.mapped_tensors import concatenate_to_mapped_tensor
from unmask.data.sources.decoding import DEFAULT_DECODER, Decoder
from unmask.data.sources.directory_listing import join_names
from unmask.data.sources.resolver import open_dataset
from unmask.data.tensors import to_tensors
from unmask.errors import InputError
from unmask.evaluation.image_chunks import ImageChunks
from unmask.evaluation.runner import AttackRunner
from unmask.models.loading import LoadedModel


def open_test_stream(
    source: str,
    loaded_model: LoadedModel,
    evaluator: AttackRunner,
    count: int | None = None,
    size: tuple[int, int] | None = None,
    crop: float | None = None,
    channels: int | None = None,
    select_indices: Callable[[int], Sequence[int]] | None = None,
) -> tuple[ImageStream, list[str], Sequence[int]]:
    """Return the source's test images, or all if it has no such split, its description, and the
    indices of the images in that split.

    The images are resized for the model, and the labels are indices of its outputs. A library's
    transform applies to image files, unless `size` or `crop` is given.

    Args:
        select_indices: Instead of `count`, returns the indices from the split's image count.
    """
    model_config, preprocessing = loaded_model.config, loaded_model.preprocessing
    decoder = DEFAULT_DECODER
    if preprocessing:
        transform = None if size or crop else preprocessing.transform
        decoder = Decoder(transform, preprocessing.applies_exif_orientation)
    dataset = open_dataset(source, decoder, needs_train=False)
    split = dataset.train if dataset.test is None else dataset.test
    if not split:
        raise InputError(f"{source} contains no images")
    if model_config:
        channels, size = channels or model_config.shape[0], size or model_config.shape[1:]
    elif split.is_image_files:
        if shape := loaded_model.input_shape:
            channels, size = channels or shape[0], size or shape[1:]
        channels = channels or _infer_input_channels(loaded_model)
        size = size or (preprocessing.size if preprocessing else None)
    if crop and crop < 1 and not size:
        raise InputError(f"crop {crop} requires a size")

    kept_labels = resolve_kept_labels(split, (), ())
    class_table = ClassTable.from_stream(split, kept_labels)
    filtered_split = select_classes(split, kept_labels)
    image_count = len(filtered_split)
    indices = (
        select_indices(image_count) if select_indices else filtered_split.get_sample_indices(count)
    )
    stream = filtered_split.take_indices(indices)
    if split.is_image_files:
        check_not_black(source, stream.read())
    stream = stream.map(partial(resize_and_crop, size=size, channels=channels, crop=crop or 1.0))

    properties, reject_class = evaluator.probe(to_tensors(stream.take_first(1).load())[0])
    output_count = properties.class_count
    model_classes = model_config.classes if model_config else None
    # Use the labels of the whole split, so that `count` cannot change how labels are mapped.
    labels = np.unique(filtered_split.labels)
    output_indices = map_labels_to_outputs(
        labels, class_table, output_count, reject_class, model_classes
    )
    name_by_output = {
        int(output): class_table.names[int(label)]
        for label, output in zip(labels, output_indices, strict=True)
    }
    class_count = output_count if reject_class is None else output_count - 1
    class_count = max(class_count, max(name_by_output) + 1)
    class_names = tuple(name_by_output.get(output, str(output)) for output in range(class_count))
    stream = stream.replace_labels(
        output_indices[labels.searchsorted(stream.labels)], model_classes or class_names
    )

    split_name = "test" if dataset.test is not None else "images"
    description = dataset.describe(class_table.names, {split_name: len(stream)})
    if select_indices and len(stream) < image_count:
        description.append(f"The evidence covers only {len(stream):,} of {image_count:,} images")
    if not np.array_equal(output_indices, labels):
        mapping = [f"{name} = {output}" for output, name in name_by_output.items()]
        description.insert(1, f"Model outputs: {join_names(mapping)}")
    return stream, description, indices


def read_in_order(stream: ImageStream, indices: Sequence[int]) -> ImageChunks:
    """Arrange the images of `open_test_stream`, which are in the source's order, like `indices`."""
    chunks = ImageChunks.from_stream(stream)
    if list(indices) == sorted(indices):
        return chunks
    images = concatenate_to_mapped_tensor(chunks.read())
    return ImageChunks.from_tensors(images, chunks.labels, np.argsort(np.argsort(indices)).tolist())


def _infer_input_channels(loaded_model: LoadedModel) -> int | None:
    """Return the first convolution's channel count, since image files do not determine it."""
    modules = loaded_model.model.modules() if isinstance(loaded_model.model, nn.Module) else ()
    first_conv = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    return first_conv.in_channels if first_conv and first_conv.in_channels in (1, 3) else None
