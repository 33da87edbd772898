"""Run one diagnostic on one model."""

import warnings

import numpy as np

from unmask.diagnostics.api import run_diagnostic
from unmask.diagnostics.context import DiagnosticContext
from unmask.diagnostics.result import Examples
from unmask.evaluation.evaluator import Evaluator
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.diagnostic_io import load_outlier_tensors, save_diagnostic_result
from unmask.jobs.tasks.example_files import save_examples
from unmask.jobs.tasks.model_loading import get_model_tensors, load_job_model, load_surrogates
from unmask.jobs.tasks.schemas import DiagnosticResult, DiagnosticSpec
from unmask.jobs.tasks.shard import get_evaluated_indices


def run(context: TaskContext[DiagnosticSpec]) -> DiagnosticResult:
    spec = context.spec
    dataset = context.load_dataset("test")[get_evaluated_indices(context)[: spec["count"]]]
    model, reject_class = load_job_model(context, "model", spec["model"])
    evaluator = Evaluator(
        model=model,
        reject_class=reject_class,
        seed=spec["seed"],
        device=context.device,
        **spec["threat"],
    )
    images, labels = get_model_tensors(dataset, spec["model"])
    diagnostic_context = DiagnosticContext(
        evaluator,
        images,
        labels,
        load_surrogates(context),
        load_outlier_tensors(context),
        _load_shared_examples(context),
    )
    warnings.simplefilter("ignore")  # the results table reports the warnings
    findings = run_diagnostic(spec["diagnostic"], diagnostic_context, spec["options"])
    if spec.get("shares_examples"):
        arrays = (array for examples in findings.examples.values() for array in examples)
        np.savez(context.output_directory / "examples.npz", *arrays, names=list(findings.examples))
    save_examples(context, diagnostic_context.success_examples)
    result = save_diagnostic_result(context, findings)
    return {**result, "broken": findings.broken}


def _load_shared_examples(context: TaskContext[DiagnosticSpec]) -> dict[str, Examples]:
    if "examples" not in context.inputs:
        return {}
    with np.load(context.inputs["examples"]) as arrays:
        return {
            name: Examples(arrays[f"arr_{2 * index}"], arrays[f"arr_{2 * index + 1}"])
            for index, name in enumerate(arrays["names"].tolist())
        }
