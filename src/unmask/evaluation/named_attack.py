"""A built-in or custom attack, by name, as an `AttackSpec`."""

from collections.abc import Mapping
from typing import Any

import torch

from unmask import registry
from unmask.attacks.state import AttackState
from unmask.errors import InputError
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.models.adapter.accelerator import Precision
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.isolation import Model
from unmask.options import get_input_names, validate_call_options
from unmask.step_size import parse_step_size_options


def make_attack_spec(
    name: str, options: Mapping[str, Any], eot: int | None = None, bare: Model | None = None
) -> AttackSpec:
    """Validate `options`, and return the named attack for an `Evaluator`. See `unmask.attack`."""
    name = registry.get_attack_name(name)
    attack_fn = registry.load_component("attack", name)
    record = registry.get_attack(name, get_input_names(attack_fn))
    if name in registry.ATTACKS:
        options = parse_step_size_options(options)
    options = validate_call_options(name, attack_fn, options)
    if eot is not None and not (isinstance(eot, int) and eot > 0):
        raise InputError(f"eot {eot} must be a positive integer")

    def run_attack(state: AttackState) -> None:
        if name in registry.ATTACKS or not record.needs_surrogate:
            attack_fn(state, **options)
            return
        adapter = state.get_surrogate()

        def compute_surrogate_logits(images: torch.Tensor) -> torch.Tensor:
            return adapter.forward(images, adapter.best_gradient_mode)[1]

        attack_fn(state, surrogate=compute_surrogate_logits, **options)

    def attack_chunk(
        state: AttackState, _: slice, bare_model: ModelAdapter | None
    ) -> AttackMetadata:
        if bare_model is None:
            run_attack(state)
        elif len(indices := state.survivors()):
            transfer_state = state.create_transfer_state(indices, bare_model)
            run_attack(transfer_state)
            state.evaluate_candidates(indices, transfer_state.best_candidates)
        return AttackMetadata()

    # TF32 is PyTorch's default for convolutions on a GPU, so the published attacks run in it.
    return AttackSpec(name, attack_chunk, bare, eot or record.eot_samples, [Precision.TF32])
