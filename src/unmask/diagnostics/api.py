"""Run a diagnostic by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unmask import registry
from unmask.data.tensors import validate_images, validate_labels
from unmask.diagnostics.context import DiagnosticContext
from unmask.diagnostics.result import BLACK_BOX, DIAGNOSTICS_WITH_AUDIT_ROW, Examples, Findings
from unmask.epsilon import parse_norm
from unmask.errors import InputError, format_suggestion
from unmask.evaluation.audit.phases import make_audit_spec
from unmask.evaluation.evaluator import Evaluator
from unmask.models.isolation import Model
from unmask.options import validate_call_options
from unmask.step_size import parse_step_size_options
from unmask.threat_support import validate_diagnostic_norm


def diagnose(
    name: str,
    model: Model,
    images: Any,
    labels: Any,
    eps: float | str,
    *,
    surrogates: Mapping[str, Model] | None = None,
    outliers: Mapping[str, Any] | None = None,
    examples: Mapping[str, Examples] | None = None,
    norm: str = "linf",
    reject_class: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> Findings:
    """Run a diagnostic of gradient masking or of rejection on a model.

    Args:
        name: The diagnostic, such as "sanity", "gradients", "binarization" or "black-box".
        model: A callable from images to class scores.
        images: An N×C×H×W tensor or array of floats in [0, 1].
        labels: The class index of each image.
        eps: The perturbation budget, as a number or a string such as "8/255".
        surrogates: Surrogate models, keyed by their names in the table. Optional for
            "binarization", ignored by "white-box" and "outliers", and required otherwise.
        outliers: Sets of out-of-distribution images, keyed by their names in the table. Each image
            has the shape of one of `images`.
        examples: For "black-box": the `examples` of earlier findings on the same images, which are
            reused instead of being generated again.
        norm: "linf" or "l2".
        reject_class: The index of the model's output that rejects an input.
        seed: The seed of all random numbers.
        batch_size: The number of images per forward pass, as in `unmask.audit`.
        device: The device to run on, as in `unmask.audit`.
        **options: The options of the diagnostic, such as `steps`.

    Returns:
        The diagnostic's table and plot data.

    Raises:
        InputError: If `name`, an option or an input is invalid, or the diagnostic does not support
            the model.
        UnmaskError: If no adversarial examples can be generated for the diagnostic.
    """
    diagnostic_names = registry.BUILT_IN["diagnostic"]
    if name not in diagnostic_names:
        raise InputError(
            f"unknown diagnostic '{name}'; {format_suggestion(name, diagnostic_names)}"
        )
    validate_diagnostic_norm(parse_norm(norm))
    record = registry.DIAGNOSTICS[name]
    if record.surrogates == "none" or not (record.needs_surrogate or surrogates):
        surrogates = {}
    elif not (isinstance(surrogates, Mapping) and surrogates):
        raise InputError("surrogates must name at least one model: {'trades': other}")
    if examples and name != BLACK_BOX:
        raise InputError(f"only the diagnostic '{BLACK_BOX}' accepts examples, not '{name}'")
    images = validate_images(images)
    labels = validate_labels(labels, len(images))
    examples = dict(examples or {})
    for sample_indices, _ in examples.values():
        if len(sample_indices) and sample_indices.max() >= len(images):
            raise InputError(
                f"examples refers to image {sample_indices.max()}, but there are only "
                f"{len(images)} images; pass the images that they were generated from"
            )
    evaluator = Evaluator(
        model=model,
        eps=eps,
        norm=norm,
        reject_class=reject_class,
        seed=seed,
        batch_size=batch_size,
        device=device,
    )
    outlier_sets = _validate_outliers(outliers or {}, images)
    context = DiagnosticContext(evaluator, images, labels, surrogates, outlier_sets, examples)
    findings = run_diagnostic(name, context, options)
    if name not in DIAGNOSTICS_WITH_AUDIT_ROW:
        return findings

    # The audit's row is the worst case over the audit and the diagnostic's attacks.
    audit_result = context.run_spec(make_audit_spec())
    broken_by = ["any" if index in context.success_examples else "" for index in range(len(images))]
    findings = replace(findings, broken=sorted(context.success_examples))
    return findings.append_audit_row(replace(audit_result, broken_by=broken_by))


def run_diagnostic(name: str, context: DiagnosticContext, options: Mapping[str, Any]) -> Findings:
    """Validate `options` and the inputs in `context`, and run the diagnostic `name`."""
    diagnostic_fn = registry.load_component("diagnostic", name)
    options = parse_step_size_options(options)
    options = validate_call_options(name, diagnostic_fn, options)

    # Classifying images of the lowest and highest label rejects invalid input before any long run.
    surrogate = context.surrogates[context.first_surrogate_name] if context.surrogates else None
    probe_indices = torch.stack([context.labels.argmin(), context.labels.argmax()]).cpu()
    probe_result = replace(context.evaluator, surrogate=surrogate).predict(
        context.images[probe_indices], context.labels[probe_indices]
    )
    context.evaluator = replace(context.evaluator, reject_class=probe_result.reject_class)

    rows = diagnostic_fn(context, **options)
    return Findings(
        name,
        images=len(context.images),
        rows=rows,
        broken=sorted(context.success_examples),
        maps=context.heat_maps,
        panels=context.subplots,
        examples=context.examples,
    )


def _validate_outliers(outliers: Mapping[str, Any], images: Tensor) -> dict[str, Tensor]:
    if not isinstance(outliers, Mapping):
        raise InputError("outliers must map names to sets of images: {'letters': images}")
    outlier_sets = {name: validate_images(values) for name, values in outliers.items()}
    for name, outlier_images in outlier_sets.items():
        if outlier_images.shape[1:] != images.shape[1:]:
            raise InputError(
                f"the outliers '{name}' have shape {tuple(outlier_images.shape[1:])}; "
                f"expected that of the images, {tuple(images.shape[1:])}"
            )
    return outlier_sets
