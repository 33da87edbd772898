"""Find the minimum adversarial distances of one model on one shard, for the robustness curve."""

import math

from unmask.evaluation.min_distance.search import compute_min_distances
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.evidence_files import save_job_evidence
from unmask.jobs.tasks.example_files import (
    collect_examples,
    insert_examples,
    load_examples,
    save_examples,
)
from unmask.jobs.tasks.file_names import DISTANCES_FILE
from unmask.jobs.tasks.schemas import DistanceResult, ShardSpec
from unmask.jobs.tasks.shard import load_shard


def run(context: TaskContext[ShardSpec]) -> DistanceResult:
    runner, images, labels = load_shard(context)
    start, eps = context.spec["shard"][0], context.spec["threat"]["eps"]
    audit_examples = load_examples(context.inputs["starts"])
    context.report_progress(0)
    starts = insert_examples(images, start, audit_examples)
    curve = compute_min_distances(runner, images, labels, starts)
    distances = curve.distances.tolist()
    # An example within ε that the audit missed lowers the table's figure, so it is evidence too.
    new_examples = {
        index: example
        for index, example in collect_examples(curve.result, start).items()
        if distances[index - start] <= eps and index not in audit_examples
    }
    save_examples(context, new_examples)
    if "example_stop" in context.spec:
        save_job_evidence(context, DISTANCES_FILE, curve.result, runner, images, distances)
    return {"distances": [None if math.isinf(distance) else distance for distance in distances]}
