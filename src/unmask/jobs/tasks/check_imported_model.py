"""Check an imported model on the test images and map its outputs, before any training."""

import numpy as np
import torch

from unmask.data.labels import ClassTable, map_labels_to_outputs
from unmask.data.tensors import to_tensors
from unmask.evaluation.runner import AttackRunner
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.model_loading import load_imported_model, move_to_device
from unmask.jobs.tasks.schemas import ImportedModelResult, ImportedModelSpec
from unmask.models.digest import compute_weights_digest

SAMPLE_SIZE = 100


def run(context: TaskContext[ImportedModelSpec]) -> ImportedModelResult:
    loaded = load_imported_model(context.spec)
    for path in loaded.files:  # such as the external data of an ONNX file
        context.track_file(path)
    test_set = context.load_dataset("test")
    weights_digest = compute_weights_digest(loaded.model)
    reject_class = context.spec["reject_class"]
    if reject_class is None and loaded.config:
        reject_class = loaded.config.reject_class
    model = move_to_device(loaded.model, context.device)
    evaluator = AttackRunner(model=model, eps=0, reject_class=reject_class, device=context.device)

    class_table = ClassTable.from_dict(context.spec["class_table"])
    labels = np.unique(test_set.labels)
    first_image, _ = to_tensors(test_set[:1])
    properties, reject_index = evaluator.probe(first_image)
    model_classes = loaded.config.classes if loaded.config else None
    output_by_label = np.full(len(class_table.names), -1)  # -1 for a class without test images
    output_by_label[labels] = map_labels_to_outputs(
        labels, class_table, properties.class_count, reject_index, model_classes
    )

    images, sample_labels = to_tensors(test_set.to_stream().take_sample(SAMPLE_SIZE).load())
    clean_result = evaluator.predict(images, torch.tensor(output_by_label)[sample_labels])
    return {
        "weights_digest": weights_digest,
        "output_by_label": output_by_label.tolist(),
        "reject_class": clean_result.reject_class,
        "warnings": clean_result.warnings,
    }
