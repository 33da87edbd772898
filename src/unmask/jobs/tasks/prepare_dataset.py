"""Prepare the dataset's train, validation and test splits."""

from unmask.data.image_dataset import is_sorted_by_class
from unmask.data.splits import prepare_splits
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import DatasetResult, DatasetSpec
from unmask.reporting.image_grid import save_image_grid


def run(context: TaskContext[DatasetSpec]) -> DatasetResult:
    prepared = prepare_splits(**context.spec)
    splits = prepared.splits
    for name, split in splits.items():
        split.save(context.output_directory / f"{name}.npz")
    train, test = splits["train"], splits["test"]
    save_image_grid(
        context.output_directory / "examples.png", {"training": train.images, "test": test.images}
    )
    return {
        "classes": train.classes,
        "sizes": {name: len(split) for name, split in splits.items()},
        "sorted": is_sorted_by_class(test.labels),
        "class_table": prepared.class_table.to_dict(),
        "description": prepared.description,
    }
