"""Interpolate cross-class neighbors in the naive network's feature space, for the dustbin."""

import numpy as np

from unmask.data.image_dataset import ImageDataset
from unmask.defenses.dustbin_data import find_cross_class_neighbors, interpolate_images
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import InterpolationSpec, SizesResult
from unmask.models.checkpoint import load_checkpoint
from unmask.reporting.image_grid import save_image_grid


def run(context: TaskContext[InterpolationSpec]) -> SizesResult:
    spec = context.spec
    dataset = context.load_dataset("train")
    naive_model, _ = load_checkpoint(context.inputs["naive"], spec["naive"]["architecture"])
    images, neighbors = find_cross_class_neighbors(
        naive_model.to(context.device),
        dataset,
        spec["count"],
        spec["seed"],
        context.device,
        context.report_progress,
    )
    interpolations = interpolate_images(images, neighbors)
    labels = np.zeros(len(interpolations), np.int64)
    ImageDataset(interpolations, labels, ("blend",)).save(context.output_directory / "blends.npz")
    grid_rows = {"image": images, "neighbor": neighbors, "blend": interpolations}
    save_image_grid(context.output_directory / "examples.png", grid_rows)
    return {"sizes": {"blends": len(interpolations)}}
