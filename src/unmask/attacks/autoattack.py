"""The official AutoAttack (Croce and Hein 2020), run by pyautoattack and verified by Unmask."""

import logging
from importlib import metadata
from typing import Any, Literal

import torch
from torch import Tensor

from unmask.attacks.apgd import MAX_TARGET_CLASSES
from unmask.attacks.autoattack_versions import VERSIONS
from unmask.attacks.square import run_square_attack
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import ThreatModel
from unmask.errors import InputError
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT, ModelAdapter
from unmask.models.adapter.properties import ModelProperties
from unmask.models.isolation import Model

LIBRARY_VERSION = f"pyautoattack {metadata.version('pyautoattack')}"


def get_unsupported_reason(
    properties: ModelProperties, reject_class: int | None, version: str = "standard"
) -> str | None:
    """Return why AutoAttack cannot evaluate the model, or None if it can."""
    if reject_class is not None:
        return "it counts a rejection as a success"
    if properties.is_stochastic and version != "rand":
        return "it counts a single misclassification by a randomized model as a success"
    if properties.is_batch_dependent:
        return "the model's output depends on the rest of the batch"
    if not properties.has_gradients or properties.has_obfuscated_gradients:
        return "the model's gradients are missing or obfuscated"
    return None


def autoattack(
    state: AttackState,
    *,
    version: Literal["standard", "plus", "rand", "march-2020", "cheap"] = "standard",
) -> None:
    """Run the official implementation of an AutoAttack version.

    Raises:
        InputError: AutoAttack does not support the model; see `get_unsupported_reason`.
    """
    if state.threat.norm == "l1" and version != "standard":
        raise InputError(f"AutoAttack's version '{version}' does not support norm l1")
    reason = get_unsupported_reason(state.model.properties, state.criterion.reject_class, version)
    if reason:
        raise InputError(f"AutoAttack does not apply here: {reason}; use the audit")
    model, sample_indices = state.model, state.survivors()
    if not len(sample_indices):
        return

    def compute_logits(images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            return _InputGradientOnly.apply(images, model)  # type: ignore[no-any-return]
        return model.forward(images, STANDARD_GRADIENT)[1]

    seed = state.generator.initial_seed()
    attack = create_official_autoattack(compute_logits, state.threat, version, seed, model.device)
    target_count = min(MAX_TARGET_CLASSES, model.properties.class_count - 1)
    attack.fab.n_target_classes = target_count
    attack.apgd_targeted.n_target_classes = min(attack.apgd_targeted.n_target_classes, target_count)
    for component, min_class_count in (("apgd-dlr", 3), ("apgd-t", 4)):
        if model.properties.class_count < min_class_count and component in attack.attacks_to_run:
            attack.attacks_to_run.remove(component)
    use_built_in_square = "square" in attack.attacks_to_run and not supports_square(state)
    if use_built_in_square:
        attack.attacks_to_run.remove("square")

    def attack_batch(batch: slice) -> tuple[Tensor]:
        images = state.images[sample_indices[batch]].contiguous()
        labels = state.criterion.labels[sample_indices[batch]]
        adv_images, _ = attack.run_standard_evaluation(images, labels, batch_size=len(images))
        # Its perturbations may exceed ε by a rounding error.
        return (state.threat.project(images, adv_images),)

    # pyautoattack seeds the generator of every GPU.
    with (
        torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"),
        model.use_exact_path(),  # it stops at any misclassification, however small its margin
    ):
        (adv_images,) = model.map_batches(len(sample_indices), attack_batch)
    state.evaluate_candidates(sample_indices, adv_images)
    if use_built_in_square:
        run_square_attack(state, state.get_active_indices(), VERSIONS[version].query_count)


def supports_square(state: AttackState) -> bool:
    """In ℓ1 and ℓ2, pyautoattack's Square starts from tiles that must fit into the image."""
    height, width = state.images.shape[2:]
    if state.threat.norm == "linf":
        return True
    tile_size = height // 5
    offset = (height - 5 * tile_size) // 2
    return tile_size > 1 and all(offset <= side % tile_size for side in (height, width))


def estimate_passes(class_count: int) -> int:
    """Return the forward and backward passes of the standard version on one robust image."""
    # APGD-CE; APGD-T and FAB-T for each target class; Square.
    return 200 + 500 * min(MAX_TARGET_CLASSES, class_count - 1) + VERSIONS["standard"].query_count


class _InputGradientOnly(torch.autograd.Function):
    """FAB calls `backward`, which would otherwise accumulate into the model's parameters."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, model: ModelAdapter) -> Tensor:
        ctx.model, ctx.images = model, images.detach().requires_grad_()
        with torch.enable_grad():
            ctx.logits = model.forward(ctx.images, STANDARD_GRADIENT)[1]
        return ctx.logits.detach()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, logit_gradients: Tensor) -> tuple[Tensor, None]:
        with torch.enable_grad():
            loss = (ctx.logits * logit_gradients).sum()
        gradients = ctx.model.compute_input_gradient(loss, ctx.images, retain_graph=True)
        return gradients.contiguous(), None  # pyautoattack calls `view` on it


def create_official_autoattack(
    model: Model,
    threat: ThreatModel,
    version: str,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Any:
    """Create a `pyautoattack.AutoAttack` with the components and budgets of `version`."""
    from pyautoattack import AutoAttack

    attack = AutoAttack(
        model,
        eps=threat.eps,
        norm=threat.norm.capitalize(),
        seed=seed,
        device=device,
        version="rand" if version == "rand" else "standard",
    )
    # The library has removed the versions of March 2020, but not their components.
    config = VERSIONS[version]
    attack.attacks_to_run = list(config.components)
    attack.square.n_queries = config.query_count
    if threat.norm != "l1":  # whose standard version has its own number of restarts
        attack.apgd.n_restarts = attack.fab.n_restarts = config.run_count
    attack.logger = logging.getLogger(__name__)
    return attack
