"""Merge the adversarial examples of all attacks on one model into a file for `unmask verify`."""

from dataclasses import replace

from unmask.evaluation.metrics import CLEAN_ERROR
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.evidence_files import save_job_evidence
from unmask.jobs.tasks.example_files import ExampleByIndex, insert_examples, load_examples
from unmask.jobs.tasks.file_names import EVIDENCE_FILE
from unmask.jobs.tasks.schemas import EvidenceResult, EvidenceSpec
from unmask.jobs.tasks.shard import load_shard

WORST_CASE_NAME = "worst case"


def run(context: TaskContext[EvidenceSpec]) -> EvidenceResult:
    runner, images, labels = load_shard(context)
    examples: ExampleByIndex = {}
    attack_by_index: dict[int, str] = {}
    for file_index, attack_label in enumerate(context.spec["attack_labels"]):
        for index, example in load_examples(context.inputs[f"examples {file_index}"]).items():
            if index < len(images) and index not in examples:
                examples[index], attack_by_index[index] = example.clone(), attack_label

    result = runner.verify(images, labels, insert_examples(images, 0, examples))
    broken_by = [
        label if label in ("", CLEAN_ERROR) else attack_by_index.get(index, label)
        for index, label in enumerate(result.broken_by)
    ]
    result = replace(result, attack=WORST_CASE_NAME, broken_by=broken_by)
    save_job_evidence(context, EVIDENCE_FILE, result, runner, images)

    job_result: EvidenceResult = {"images": len(images), "robust_count": sum(result.is_robust)}
    if failure_count := sum(not broken_by[index] for index in examples):
        job_result["warnings"] = [
            f"{failure_count} of {len(examples)} adversarial examples failed a second "
            "verification; the table counts them, and the evidence omits them"
        ]
    return job_result
