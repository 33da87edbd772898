"""Generate I-FGS adversarial examples against the naive network, as dustbin training data."""

import warnings

import numpy as np

from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_nhwc_array, to_tensors
from unmask.errors import UnmaskError
from unmask.evaluation.api import attack
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.model_loading import load_job_model
from unmask.jobs.tasks.schemas import AdversariesSpec, SizesResult
from unmask.reporting.image_grid import save_image_grid

CHUNK_SIZE = 1000


def run(context: TaskContext[AdversariesSpec]) -> SizesResult:
    spec = context.spec
    dataset = context.load_dataset("train")
    naive_model, _ = load_job_model(context, "naive", spec["naive"])
    shuffled_indices = np.random.default_rng(spec["seed"]).permutation(len(dataset))
    warnings.simplefilter("ignore")  # the results table reports the warnings
    success_indices = shuffled_indices[:0]
    adversarial_chunks = []
    for indices in np.split(shuffled_indices, range(CHUNK_SIZE, len(dataset), CHUNK_SIZE)):
        images, labels = to_tensors(dataset[indices])
        result = attack("i-fgs", naive_model, images, labels, **spec["threat"], **spec["i_fgs"])
        is_adversarial = np.array(result.broken_by) == "i-fgs"
        success_indices = np.concatenate([success_indices, indices[is_adversarial]])
        adversarial_chunks.append(to_nhwc_array(result.adversarial)[is_adversarial])
        context.report_progress(min(1, len(success_indices) / spec["count"]))
        if len(success_indices) >= spec["count"]:
            break
    if len(success_indices) == 0:
        raise UnmaskError(
            "I-FGS found no adversarial example for the naive network; increase threat.eps"
        )
    adv_images = np.concatenate(adversarial_chunks)[: spec["count"]]
    adv_dataset = ImageDataset.from_classes({"adversary": adv_images}, adv_images.shape[1:])
    adv_dataset.save(context.output_directory / "images.npz")
    grid_rows = {"image": dataset.images[success_indices], "I-FGS": adv_images}
    save_image_grid(context.output_directory / "examples.png", grid_rows)
    return {"sizes": {"adversaries": len(adv_images)}}
