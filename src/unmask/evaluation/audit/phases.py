"""The order of the audit's phases."""

from dataclasses import replace

import torch
from torch import Tensor

from unmask.attacks import autoattack
from unmask.attacks.state import AttackState
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.evaluation.audit import strategies
from unmask.evaluation.audit.config import DEFAULT_AUDIT_CONFIG, AuditConfig
from unmask.evaluation.audit.internal_attack import attack_internals
from unmask.evaluation.audit.masking import estimate_pgd_gap
from unmask.evaluation.audit.restarts import run_restarts, run_thorough_restarts
from unmask.evaluation.audit.scheduler import AttackScheduler, Strategy
from unmask.evaluation.audit.strategies import StrategyFn, UserLoss, make_adaptive_strategy
from unmask.evaluation.metrics import AUDIT_NAME, AttackStatistics
from unmask.evaluation.strategy_names import StrategyName
from unmask.models.adapter.accelerator import Precision
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT, GradientMode, ModelAdapter
from unmask.models.isolation import Model
from unmask.threat_support import list_unsupported_settings

SEARCH_PRECISIONS = (Precision.FLOAT16, Precision.TF32)


def make_audit_spec(
    thorough: bool = False,
    loss: UserLoss | None = None,
    stand_in: Model | None = None,
    starts: Tensor | None = None,
    config: AuditConfig = DEFAULT_AUDIT_CONFIG,
) -> AttackSpec:
    """Return the audit as an attack for an `Evaluator`. See `unmask.audit` for the other arguments.

    Args:
        config: The tuned constants, which a benchmark may vary.
    """

    def audit_chunk(
        state: AttackState, chunk: slice, approximation: ModelAdapter | None
    ) -> AttackMetadata:
        if starts is not None:
            chunk_starts = torch.as_tensor(starts[chunk]).detach().to(state.images)
            strategies.refine_custom_starts(state, config, chunk_starts)
            state.verify_candidates(StrategyName.CUSTOM_STARTS)
        initial_pass_count = state.model.passes.total
        metadata = search_examples(state, config, loss, approximation, thorough)
        with state.model.use_exact_path():  # rounding could hide or mimic gradient masking
            pgd_statistics = estimate_pgd_gap(state, state.model.passes.total - initial_pass_count)
        return replace(metadata, statistics=metadata.statistics + pgd_statistics)

    return AttackSpec(AUDIT_NAME, audit_chunk, stand_in, precisions=SEARCH_PRECISIONS)


def search_examples(
    state: AttackState,
    config: AuditConfig,
    loss: UserLoss | None,
    approximation: ModelAdapter | None,
    is_thorough: bool = False,
) -> AttackMetadata:
    """Run the phases that attack the survivors of `state`."""
    model, config = state.model, config.adapt_to_norm(state.threat.norm)
    initial_pass_count = model.passes.total
    with model.use_exact_path():
        access = attack_internals(state, config, is_thorough)

    extra_strategies = _create_extra_strategies(state, loss, approximation)
    # The model's own margins add little to its internal ones if they are noisy or flat.
    has_uninformative_margins = (
        model.properties.is_stochastic or not model.properties.has_nonzero_gradients
    )
    scheduler = AttackScheduler(
        state,
        config,
        extra_strategies,
        has_faithful_proxy=access.has_faithful_proxy,
        stops_early=access.has_faithful_proxy and has_uninformative_margins,
    )
    scheduler.run()

    pass_count = model.passes.total - initial_pass_count
    _compensate_small_set(state, config, pass_count, scheduler.has_local_optima)
    if model.properties.is_discontinuous and scheduler.has_local_optima:
        pass_budget = config.discontinuity_passes * len(state.survivors())
        run_restarts(state, config, pass_budget, config.max_passes_per_success)
    thorough_description = None
    if is_thorough:
        thorough_description = _run_thorough_phase(state, config, extra_strategies)

    # An approximation supplies the gradients that the model lacks.
    lacks_gradients = scheduler.is_black_box or access.has_opaque_member
    is_black_box = lacks_gradients and approximation is None
    statistics = AttackStatistics(
        without_gradient=scheduler.zero_gradient_count,
        black_box_images=len(state.survivors()) if is_black_box else 0,
        still_gaining=scheduler.is_unconverged and not is_thorough,
        is_guided=state.surrogate is not None,
    )
    return AttackMetadata(statistics, thorough_description)


def _compensate_small_set(
    state: AttackState, config: AuditConfig, pass_count: int, has_local_optima: bool
) -> None:
    """Add restarts, since margin thresholds estimated from few samples stop too early."""
    pass_budget = float(config.min_passes - pass_count)
    if has_local_optima:
        missing_fraction = 1 - len(state.images) / config.small_set_size
        compensation = pass_count * missing_fraction * config.small_set_restart_fraction
        pass_budget = max(pass_budget, compensation)
    run_restarts(state, config, pass_budget)


def _run_thorough_phase(
    state: AttackState, config: AuditConfig, extra_strategies: list[Strategy]
) -> str:
    """Run restarts and then AutoAttack on the robust samples, and return a description of both."""
    run_thorough_restarts(state, config)
    threat, criterion = state.threat, state.criterion
    if autoattack.get_unsupported_reason(
        state.model.properties, criterion.reject_class
    ) or list_unsupported_settings(
        StrategyName.AUTOATTACK,
        threat.norm,
        has_targets=criterion.targets is not None,
        has_mask=threat.mask is not None,
        quantize=threat.quantize,
    ):
        AttackScheduler(state, config, extra_strategies, is_exhaustive=True).run()
        return (
            "restarts, then every strategy at its largest budget, since AutoAttack does not apply"
        )
    autoattack.autoattack(state)
    state.verify_candidates(StrategyName.AUTOATTACK)
    description = f"restarts, then AutoAttack, standard version ({autoattack.LIBRARY_VERSION})"
    if autoattack.supports_square(state):
        return description
    return f"{description} with Unmask's Square, since the official one fails on this image size"


def _create_extra_strategies(
    state: AttackState,
    loss: UserLoss | None,
    approximation: ModelAdapter | None,
) -> list[Strategy]:
    """Return the strategies that depend on an optional input or on a property of the model."""
    model, extra_strategies = state.model, list[Strategy]()

    def add_strategy(name: StrategyName, run: StrategyFn, attacks_all: bool = False) -> None:
        extra_strategies.append(Strategy(name, run, attacks_all))

    if state.criterion.reject_class is not None:
        add_strategy(StrategyName.REJECT_BYPASS, strategies.run_reject_bypass)
    if state.surrogate is not None:
        add_strategy(StrategyName.TRANSFER, strategies.run_transfer)
        add_strategy(StrategyName.G_PGA, strategies.run_g_pga)
    if model.properties.has_obfuscated_gradients and model.properties.has_gradients:
        # BPDA may replace a custom gradient that the model's author had made useful.
        mode = replace(STANDARD_GRADIENT, use_logits=True)
        add_strategy(StrategyName.STANDARD_GRADIENT, make_adaptive_strategy(mode))
    if approximation is not None:
        mode = GradientMode(use_logits=True, stand_in=approximation)
        add_strategy(
            StrategyName.CUSTOM_APPROXIMATION, make_adaptive_strategy(mode), attacks_all=True
        )
    if loss is not None:
        mode = GradientMode(
            straight_through=model.properties.has_obfuscated_gradients, stand_in=approximation
        )
        add_strategy(StrategyName.CUSTOM_LOSS, make_adaptive_strategy(mode, loss), attacks_all=True)
    return extra_strategies
