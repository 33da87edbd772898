"""Run one attack on one model and one shard of the test images."""

from dataclasses import replace

from unmask.evaluation.metrics import RobustnessMetrics, merge_worst_case
from unmask.evaluation.named_attack import make_attack_spec
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.example_files import ExampleByIndex, collect_examples, save_examples
from unmask.jobs.tasks.model_loading import load_job_model, load_surrogates
from unmask.jobs.tasks.schemas import AttackResult, NamedAttackSpec
from unmask.jobs.tasks.shard import load_shard


def run(context: TaskContext[NamedAttackSpec]) -> AttackResult:
    """With several surrogates, the result is the per-sample worst case over them."""
    spec = context.spec
    evaluator, images, labels = load_shard(context)
    bare_model = None
    if spec["bare"] and "wrapper" in spec["model"]:
        bare_model, _ = load_job_model(context, "model", spec["model"], bare=True)
    attack_spec = make_attack_spec(spec["attack"], spec["options"], spec["eot"], bare_model)
    surrogates = list(load_surrogates(context).values())
    worst_case = None
    examples: ExampleByIndex = {}
    for index, surrogate in enumerate(surrogates or [None]):
        guided_evaluator = replace(evaluator, surrogate=surrogate)
        result = guided_evaluator.evaluate_tensors(attack_spec, images, labels)
        examples = collect_examples(result, spec["shard"][0]) | examples
        metrics = RobustnessMetrics.from_dict(result.to_dict())
        if worst_case is None:
            worst_case = metrics
        else:
            worst_case = merge_worst_case(worst_case, {attack_spec.name: metrics})
        context.report_progress((index + 1) / max(1, len(surrogates)))
    assert worst_case is not None
    save_examples(context, examples)
    return {"attack": worst_case.to_dict()}
