"""Translate the `sweep` parameters into Ray Tune's search space, searcher and scheduler."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.variant_generator import generate_variants

from unmask.jobs.sweep.search_space import Dimension, SearchSpace, TrialParams
from unmask.jobs.sweep.trial import FULL_PROGRESS, RUNGS

METRIC, MODE = "score", "max"


def build_param_space(space: SearchSpace) -> dict[str, Any]:
    return {dimension.name: _create_domain(dimension, space) for dimension in space.dimensions}


def create_variant_generator(space: SearchSpace, max_concurrent: int) -> BasicVariantGenerator:
    """The searcher of a grid or a random search."""
    return BasicVariantGenerator(
        max_concurrent=max_concurrent, random_state=np.random.default_rng(space.seed)
    )


def iter_variants(space: SearchSpace) -> Iterator[TrialParams]:
    """Yield the configs that `create_variant_generator` gives to a Tuner, in the same order."""
    param_space, generator = build_param_space(space), np.random.default_rng(space.seed)
    configs = (
        config
        for _ in count()
        for _, config in generate_variants(param_space, random_state=generator)
    )
    return islice(configs, space.trial_count)


def create_optuna_searcher(space: SearchSpace) -> ConcurrencyLimiter:
    """Trials run in batches, so that no suggestion depends on which trial finishes first."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    startup_trial_count = min(10, max(2, space.trial_count // 3))
    sampler = optuna.samplers.TPESampler(seed=space.seed, n_startup_trials=startup_trial_count)
    searcher = OptunaSearch(metric=METRIC, mode=MODE, sampler=sampler)
    return ConcurrencyLimiter(searcher, space.settings.at_once, batch=True)


def create_scheduler(space: SearchSpace) -> TrialScheduler:
    if not space.settings.early_stopping:
        return FIFOScheduler()
    return ASHAScheduler(
        "progress", METRIC, MODE, max_t=FULL_PROGRESS, grace_period=RUNGS[0], reduction_factor=2
    )


def _create_domain(dimension: Dimension, space: SearchSpace) -> Any:
    values = dimension.values
    if isinstance(values, list):
        return tune.grid_search(values) if space.search_method == "grid" else tune.choice(values)
    if space.accepts_floats(dimension):
        return (tune.loguniform if values.log else tune.uniform)(values.min, values.max)
    return (tune.lograndint if values.log else tune.randint)(int(values.min), int(values.max) + 1)
