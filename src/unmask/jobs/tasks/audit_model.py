"""Audit one model on one shard of the test images."""

from dataclasses import replace

from unmask.evaluation.audit.phases import make_audit_spec
from unmask.evaluation.report_samples import REPORT_SAMPLES_FILE
from unmask.evaluation.report_sampling import collect_report_samples
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.example_files import collect_examples, save_examples
from unmask.jobs.tasks.model_loading import load_surrogates
from unmask.jobs.tasks.schemas import AuditResult, AuditSpec
from unmask.jobs.tasks.shard import load_shard
from unmask.reporting.image_grid import save_image_grid


def run(context: TaskContext[AuditSpec]) -> AuditResult:
    evaluator, images, labels = load_shard(context)
    surrogate = next(iter(load_surrogates(context).values()), None)
    evaluator = replace(evaluator, surrogate=surrogate)
    context.report_progress(0)
    result = evaluator.evaluate_tensors(make_audit_spec(context.spec["thorough"]), images, labels)
    save_examples(context, collect_examples(result, context.spec["shard"][0]))
    if context.spec.get("saves_report_samples"):
        samples = collect_report_samples(evaluator, images, labels, result.adversarial)
        samples.save(context.output_directory / REPORT_SAMPLES_FILE)
        grid_rows = {"clean": samples.clean, "attacked": samples.attacked}
        save_image_grid(context.output_directory / "examples.png", grid_rows)
    return {"audit": result.to_dict()}
