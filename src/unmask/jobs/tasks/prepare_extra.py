"""Prepare the extra training images as one file that training jobs memory-map."""

from unmask.data.image_dataset import ImageDataset
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import ExtraImagesSpec, SizesResult
from unmask.reporting.image_grid import GRID_COLUMN_COUNT, save_image_grid
from unmask.training.extra_source import write_extra_dataset


def run(context: TaskContext[ExtraImagesSpec]) -> SizesResult:
    spec, path = context.spec, context.output_directory / "extra.npz"
    validation_set, test_set = map(context.load_dataset, ("validation split", "test split"))
    duplicate_count = write_extra_dataset(
        path,
        spec["source"],
        test_set,
        [validation_set.images, test_set.images],
        count=spec["count"],
        pseudo_label=spec["pseudo_label"],
    )
    images = ImageDataset.load(path).images
    save_image_grid(
        context.output_directory / "examples.png", {"extra": images[:GRID_COLUMN_COUNT]}
    )
    description = (
        f"extra: {len(images):,} images of {spec['source']}, without {duplicate_count:,} "
        "duplicates of validation or test images"
    )
    return {"sizes": {"extra": len(images)}, "description": [description]}
