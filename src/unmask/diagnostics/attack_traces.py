"""Per-step measurements of attacks: gradient magnitude, feature distortion and Grad-CAM maps.

A trace keeps attacking every image, including those that are already misclassified.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from unmask.attacks import losses
from unmask.attacks.g_pga import make_guided_loss
from unmask.attacks.gradient_ascent import run_gradient_ascent
from unmask.attacks.state import AttackState, make_objective
from unmask.data.tensors import to_nhwc_array
from unmask.diagnostics.context import DiagnosticContext
from unmask.diagnostics.result import TableRow
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT, GradientMode
from unmask.models.features import compute_grad_cam, extract_pre_logit_features

COMPARED_ATTACKS = ("pgd", "cw", "g-pga")
RELATIVE_STEP_SIZE = 0.25
HEAT_MAP_IMAGE_COUNT = 10


@dataclass(frozen=True)
class AttackStep:
    """One iterate of an attack on one chunk of images."""

    index: int
    state: AttackState
    adv_images: Tensor
    gradients: Tensor


def trace_attack(
    context: DiagnosticContext,
    attack: str,
    steps: int,
    surrogate_name: str | None,
    measure_fn: Callable[[AttackStep], dict[str, Tensor]] = lambda _: {},
    **guidance_options: Any,
) -> list[TableRow]:
    """Run an attack and measure each of its iterates.

    Args:
        context: The model and images.
        attack: "pgd", "cw", "transfer" or "g-pga".
        steps: The number of gradient steps.
        surrogate_name: The key of a model in `context.surrogates`.
        measure_fn: Returns per-image values by column name.
        **guidance_options: The options of G-PGA's loss.

    Returns:
        One row for each step from 0 to `steps`, with the accuracy at that iterate and the mean of
        each value of `measure_fn`.
    """
    totals: list[defaultdict[str, float]] = [defaultdict(float) for _ in range(steps + 1)]

    def run_trace(state: AttackState, chunk: slice, _: object) -> AttackMetadata:
        if chunk.start == 0:  # the evaluation may have restarted
            for step_totals in totals:
                step_totals.clear()
        images, criterion = state.images, state.criterion
        step_counter = count()
        if attack == "g-pga":
            all_indices = torch.arange(len(images), device=images.device)
            start_images = images
            loss = make_guided_loss(state, all_indices, **guidance_options)
        else:
            start_images = state.threat.random_point(images, state.generator)
            loss = losses.margin(criterion) if attack == "cw" else losses.cross_entropy(criterion)
        gradient_mode = STANDARD_GRADIENT
        if attack == "transfer":
            gradient_mode = GradientMode(stand_in=state.get_surrogate())

        def compute_gradients(indices: Tensor, adv_images: Tensor) -> tuple[Tensor, None]:
            objective = make_objective(loss, indices)
            logits, gradients = state.model.compute_gradients(adv_images, objective, gradient_mode)
            state.update_best(indices, adv_images, logits)
            is_clean_correct = state.predictions == criterion.labels
            is_robust = is_clean_correct & ~criterion.is_error(logits.argmax(1))
            step = AttackStep(next(step_counter), state, adv_images, gradients)
            for name, values in ({"accuracy": is_robust} | measure_fn(step)).items():
                totals[step.index][name] += float(values.sum())
            return gradients, None

        step_sizes = [RELATIVE_STEP_SIZE] * (steps + 1)
        run_gradient_ascent(state.threat, images, start_images, compute_gradients, step_sizes)
        return AttackMetadata()

    image_count = len(context.run_spec(AttackSpec(attack, run_trace), surrogate_name))
    return [
        {"step": index} | {name: total / image_count for name, total in step_totals.items()}
        for index, step_totals in enumerate(totals)
    ]


def gradients(context: DiagnosticContext, *, steps: int = 20) -> list[TableRow]:
    """Trace the input gradient and the change in pre-logit features, as l1 norms per image.

    The attacks' losses differ in scale, so their gradient magnitudes do too.
    """

    @lru_cache(1)
    def extract_clean_features(state: AttackState) -> Tensor:
        return extract_pre_logit_features(state.model, state.images)

    def measure_step(step: AttackStep) -> dict[str, Tensor]:
        adv_features = extract_pre_logit_features(step.state.model, step.adv_images)
        distortion = adv_features - extract_clean_features(step.state)
        return {
            "gradient_magnitude": step.gradients.abs().flatten(1).sum(1),
            "feature_distortion": distortion.abs().sum(1),
        }

    return [
        {"attack": attack} | row
        for attack in COMPARED_ATTACKS
        for row in trace_attack(context, attack, steps, context.first_surrogate_name, measure_step)
    ]


def attention(context: DiagnosticContext, *, steps: int = 20) -> list[TableRow]:
    """Measure how much each attack changes the Grad-CAM map of the true class.

    The dispersion is the mean absolute difference per pixel between maps scaled to [0, 1].
    """

    def compute_heat_maps(caption: str, state: AttackState, images: Tensor) -> Tensor:
        heat_maps = compute_grad_cam(state.model, images, state.criterion.labels)
        if caption not in context.heat_maps:
            context.heat_maps[caption] = (
                to_nhwc_array(images[:HEAT_MAP_IMAGE_COUNT]),
                to_nhwc_array(heat_maps[:HEAT_MAP_IMAGE_COUNT]),
            )
        return heat_maps

    def measure_dispersion(attack: str, step: AttackStep) -> dict[str, Tensor]:
        if step.index < steps:
            return {}
        clean_maps = compute_heat_maps("clean", step.state, step.state.images)
        adv_maps = compute_heat_maps(attack, step.state, step.adv_images)
        return {"dispersion": (clean_maps - adv_maps).abs().mean((1, 2, 3))}

    rows = []
    for attack in COMPARED_ATTACKS:
        measure_fn = partial(measure_dispersion, attack)
        trace = trace_attack(context, attack, steps, context.first_surrogate_name, measure_fn)
        rows.append({"attack": attack} | trace[-1])
    return rows
