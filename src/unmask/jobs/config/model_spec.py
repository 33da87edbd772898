"""Expand an entry of `defend` into validated model specs."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmask import registry
from unmask.errors import InputError, format_suggestion
from unmask.jobs.config.component_options import validate_options
from unmask.jobs.config.schema import DefenseEntry, Params, to_list
from unmask.jobs.config.signatures import read_signature
from unmask.jobs.tasks.schemas import ThreatSpec, TrainingSetup
from unmask.reporting.formatting import format_value

REJECT_CLASS_INPUTS = ("outliers", "interpolations", "adversaries")
VALID_INPUTS = {"recipe": ("threat", *REJECT_CLASS_INPUTS), "wrapper": ("eps", "pool")}
OUTLIER_RANK_INDICES = {"auto": 0, "worst": -1}  # values of `outliers` that select a set by rank
MAX_MODELS = 10_000


@dataclass(frozen=True)
class WrapperSpec:
    name: str
    options: dict[str, Any]
    inputs: list[str]
    record: registry.Wrapper
    reject_like: str | None  # the model whose rejection rate on validation images it matches


@dataclass(frozen=True)
class ModelSpec:
    name: str
    entry_name: str  # the name in params.yaml, which all the models of a grid share
    params_key: str  # the entry's dotted key, for error messages
    training_spec: TrainingSetup
    inputs: list[str]  # the recipe's positional parameters
    code_references: list[str]
    wrapper: WrapperSpec | None
    outliers: str | None  # if set, the only outlier set that it trains on
    uses_best_checkpoint: bool  # instead of the last epoch's
    initial_weights: Path | None

    @property
    def uses_extra_images(self) -> bool:
        return "extra_fraction" in self.training_spec["train"]

    @property
    def worker_count(self) -> int:
        return int(self.training_spec["train"]["workers"])

    @property
    def has_dustbin(self) -> bool:
        return any(name in self.inputs for name in REJECT_CLASS_INPUTS)

    @property
    def is_detector(self) -> bool:
        return self.wrapper is not None and self.wrapper.record.adds_reject_class


def expand_defense_entry(
    params: Params, class_count: int | None, name: str, entry: DefenseEntry, key: str
) -> list[ModelSpec]:
    """Return one model for each combination of the entry's list-valued options.

    Args:
        class_count: The number of classes, if it is known.
        key: The entry's location in params.yaml, for error messages.
    """
    recipe = entry.recipe or name
    grid = dict(entry.model_extra or {})
    if entry.outliers is not None:
        grid["outliers"] = entry.outliers
    network = entry.model or params.model
    network_key = f"{key}.model" if entry.model else "model"
    train_settings = params.train.to_spec(entry.train)
    base_spec: TrainingSetup = {
        "architecture": network.architecture,
        "network": validate_options(
            "architecture", network.architecture, network.options, network_key
        ),
        "train": train_settings,
        "recipe": recipe,
        "options": {},
    }
    if train_settings["batch_size"] < 2 * train_settings["workers"]:
        raise InputError(f"{key}: train.batch_size must be at least twice train.workers")
    if network.weights and network.weights_entry:
        base_spec["weights_entry"] = network.weights_entry
    uses_best_checkpoint = entry.checkpoint == "best"
    if uses_best_checkpoint and not params.data.validation:
        raise InputError(f"{key}.checkpoint: best needs validation images; set data.validation")
    if not 0 < math.prod(len(to_list(values)) for values in grid.values()) <= MAX_MODELS:
        raise InputError(f"{key}: its lists must expand to between 1 and {MAX_MODELS:,} models")
    wrapper = _resolve_wrapper(entry, recipe, params, key)
    varied_options = [option for option, values in grid.items() if isinstance(values, list)]

    models = []
    for combination in itertools.product(*map(to_list, grid.values())):
        raw_options = dict(zip(grid, combination, strict=True))
        outliers = raw_options.pop("outliers", None)
        options = validate_options("recipe", recipe, raw_options, key)
        if recipe in registry.BUILT_IN["recipe"]:
            validate_label_smoothing(options, class_count, key)
        recipe_reference = registry.get_reference("recipe", recipe)
        architecture_reference = registry.get_reference("architecture", network.architecture)
        inputs = _read_inputs("recipe", recipe_reference, key)
        _validate_outlier_set(outliers, inputs, params, key)
        training_spec: TrainingSetup = {**base_spec, "options": options}
        if "threat" in inputs:
            training_spec["threat"] = describe_threat(params)
        values = options | {"outliers": outliers}
        suffixes = [f"{option}={format_value(values[option])}" for option in varied_options]
        model = ModelSpec(
            name=" ".join([name, *suffixes]),
            entry_name=name,
            params_key=key,
            training_spec=training_spec,
            inputs=inputs,
            code_references=[recipe_reference, architecture_reference],
            wrapper=wrapper,
            outliers=outliers,
            uses_best_checkpoint=uses_best_checkpoint,
            initial_weights=Path(network.weights).expanduser() if network.weights else None,
        )
        if wrapper and model.is_detector and model.has_dustbin != wrapper.record.needs_dustbin:
            reason = "has a reject class already; use dustbin-threshold"
            if not model.has_dustbin:
                reason = "has no dustbin; use max-softmax"
            raise InputError(f"{key}.wrap: {recipe} {reason}")
        models.append(model)
    return models


def describe_threat(params: Params) -> ThreatSpec:
    return {"norm": params.threat.norm, "eps": params.threat.eps}


def validate_label_smoothing(options: dict[str, Any], class_count: int | None, key: str) -> None:
    upper_bound = (class_count - 1) / class_count if class_count else 1
    if options.get("delta", 0) >= upper_bound:
        raise InputError(
            f"{key}.delta: {options['delta']:g} must be below {upper_bound:.4g}, "
            "or the true class gets no more weight than any other class"
        )


def _validate_outlier_set(name: str | None, inputs: list[str], params: Params, key: str) -> None:
    training_sets = [set_name for set_name, config in params.outliers.items() if config.train]
    if "outliers" in inputs and not training_sets:
        raise InputError(f"{key}: it trains on outliers; give a set in outliers a train count")
    if name is None:
        return
    if "outliers" not in inputs:
        raise InputError(f"{key}.outliers: its recipe does not train on outliers")
    if name in OUTLIER_RANK_INDICES and name in params.outliers:
        raise InputError(f"{key}.outliers: '{name}' selects a set by rank; rename outliers.{name}")
    valid_names = [*OUTLIER_RANK_INDICES, *training_sets]
    if name not in valid_names:
        hint = format_suggestion(name, valid_names)
        raise InputError(f"{key}.outliers: no set with a train count is called '{name}'; {hint}")


def _resolve_wrapper(
    entry: DefenseEntry, recipe: str, params: Params, key: str
) -> WrapperSpec | None:
    wrap, wrap_key = entry.wrap, f"{key}.wrap"
    if not wrap and (default_wrapper := registry.get_default_wrapper(recipe)):
        wrap, wrap_key = {default_wrapper: {}}, key
    if len(wrap) > 1:
        raise InputError(f"{wrap_key}: name one wrapper, and nest its options under its name")
    detectors = [name for name, record in registry.WRAPPERS.items() if record.adds_reject_class]
    if entry.reject_like and not wrap.keys() & detectors:
        raise InputError(f"{key}.reject_like: it needs wrap: {' or '.join(detectors)}")
    if not wrap:
        return None
    name, raw_options = next(iter(wrap.items()))
    options = validate_options("wrapper", name, raw_options, wrap_key)
    record = registry.get_wrapper(name)
    if record.adds_reject_class and not params.data.validation:
        raise InputError(f"{wrap_key}: its threshold needs validation images; set data.validation")
    if record.adds_reject_class and not 0 < options["accept"] <= 1:
        raise InputError(f"{wrap_key}.accept: it must be a fraction in (0, 1]; 90% is 0.9")
    if entry.reject_like and "accept" in raw_options:
        raise InputError(f"{wrap_key}.accept: set either accept or reject_like, not both")
    inputs = _read_inputs("wrapper", record.reference, wrap_key)
    return WrapperSpec(name, options, inputs, record, entry.reject_like)


def _read_inputs(kind: str, reference: str, key: str) -> list[str]:
    """Return the inputs that a recipe or a wrapper requests through its positional parameters."""
    signature = read_signature(reference)
    if signature is None:
        raise InputError(f"{key}: {reference} must be a function defined in that file")
    inputs = signature.inputs
    if kind == "wrapper":
        inputs = inputs[1:]  # the first parameter is the network
    for name in inputs:
        if name not in VALID_INPUTS[kind]:
            raise InputError(
                f"{key}: {reference} takes '{name}', which is not an input (put options after "
                f"a *); {format_suggestion(name, VALID_INPUTS[kind])}"
            )
    return inputs
