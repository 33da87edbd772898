"""Prepare the outlier sets as one training file and one test file, labeled by set."""

from unmask.data.image_dataset import ImageDataset
from unmask.data.splits import create_seen_images, prepare_outliers
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import OutliersSpec, SizesResult
from unmask.reporting.image_grid import save_image_grid


def run(context: TaskContext[OutliersSpec]) -> SizesResult:
    test_images = context.load_dataset("the task's test").images
    shape = test_images.shape[1:]
    seen_images = create_seen_images(test_images)
    # Training sets come first, so that adding a test-only set does not change the training file.
    ordered_sets = sorted(context.spec["sets"], key=lambda entry: not entry[1]["train"])
    splits_by_set = {}
    description = []
    for name, options in ordered_sets:
        splits_by_set[name], lines = prepare_outliers(shape=shape, seen=seen_images, **options)
        description += [f"{name}: {line}" for line in lines]
    for split in seen_images:
        images_by_set = {
            name: splits[split].images
            for name, splits in splits_by_set.items()
            if len(splits[split])
        }
        dataset = ImageDataset.from_classes(images_by_set, shape)
        dataset.save(context.output_directory / f"{split}.npz")
    grid_rows = {
        name: max(splits.values(), key=len).images for name, splits in splits_by_set.items()
    }
    save_image_grid(context.output_directory / "examples.png", grid_rows)
    sizes = {
        f"{name} {split}": len(splits[split])
        for name, splits in splits_by_set.items()
        for split in seen_images
    }
    return {"sizes": sizes, "description": description}
