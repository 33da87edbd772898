"""Resolve and validate the entries of `evaluate.attacks` and `evaluate.diagnostics`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unmask import registry
from unmask.diagnostics.result import MASKING_CURVES, OUTLIER_RANKING, OUTLIERS, TWO_MOONS
from unmask.errors import InputError, format_suggestion
from unmask.jobs.config.component_options import validate_options
from unmask.jobs.config.model_spec import ModelSpec
from unmask.jobs.config.schema import AttackEntry, DiagnosticEntry
from unmask.jobs.config.signatures import read_signature

NAIVE_SURROGATE = "naive"  # the default surrogate for the diagnostics of Abbasi et al.
STANDALONE_DIAGNOSTICS = (OUTLIER_RANKING, TWO_MOONS)  # they run on no evaluated model
ModelsByName = dict[str, ModelSpec | None]  # None for an imported model


@dataclass(frozen=True)
class AttackConfig:
    name: str  # of its table column
    attack: str
    options: dict[str, Any]
    needs_surrogate: bool
    eot: int | None
    bare: bool
    models: list[str]


@dataclass(frozen=True)
class DiagnosticConfig:
    name: str
    models: list[str]
    surrogates: list[str]
    image_count: int | None
    options: dict[str, Any]


def resolve_attack(
    name: str, entry: AttackEntry, models: ModelsByName, guiding_surrogate_names: Sequence[str]
) -> AttackConfig:
    key = f"evaluate.attacks.{name}"
    attack = registry.get_attack_name(entry.attack or name)
    options = validate_options("attack", attack, entry.model_extra or {}, key)
    signature = read_signature(registry.get_reference("attack", attack))
    record = registry.get_attack(attack, signature.inputs if signature else ())
    if record.needs_surrogate and not guiding_surrogate_names:
        raise _create_missing_surrogate_error(key)
    if name in ("audit", "clean"):
        raise InputError(f"{key}: '{name}' is reserved for a column that is always measured")
    model_names = expand_model_names(entry.models, models, f"{key}.models") or list(models)
    for model in _get_trained_models(model_names, models):
        if attack == "autoattack":
            allows_randomized = options["version"] == "rand" or entry.bare
            _check_autoattack_support(model, key, allows_randomized=allows_randomized)
        if entry.bare and model.is_detector:
            raise InputError(
                f"{key}.bare: {model.name} may reject; list the other models in {key}.models"
            )
    return AttackConfig(
        name, attack, options, record.needs_surrogate, entry.eot, entry.bare, model_names
    )


def resolve_diagnostic(
    name: str,
    entry: DiagnosticEntry,
    models: ModelsByName,
    surrogates: ModelsByName,
    guiding_surrogate_names: list[str],
) -> DiagnosticConfig:
    key = f"evaluate.diagnostics.{name}"
    valid_names = [MASKING_CURVES, *STANDALONE_DIAGNOSTICS, *registry.BUILT_IN["diagnostic"]]
    if name not in valid_names:
        raise InputError(f"{key}: unknown diagnostic; {format_suggestion(name, valid_names)}")
    model_names = expand_model_names(entry.models, models, f"{key}.models") or list(models)
    if name in STANDALONE_DIAGNOSTICS:
        if entry != DiagnosticEntry():
            raise InputError(f"{key}: it takes no keys; write {name}: {{}}")
        return DiagnosticConfig(name, [], [], None, {})
    if name in (MASKING_CURVES, OUTLIERS):
        if entry.model_extra or entry.surrogates or entry.images:
            raise InputError(f"{key}: it reuses the evaluation's results, so it takes only models")
        if name == MASKING_CURVES:
            model_names = _select_mask_at_models(_get_trained_models(model_names, models), key)
        return DiagnosticConfig(name, model_names, [], None, {})

    options = validate_options("diagnostic", name, entry.model_extra or {}, key)
    if "attacks" in options:
        try:
            registry.validate_timed_attacks(options["attacks"])
        except InputError as error:
            raise InputError(f"{key}.attacks: {error}") from error
    record = registry.DIAGNOSTICS[name]
    for model in _get_trained_models(model_names, models):
        architecture = registry.get_architecture(model.training_spec["architecture"])
        if record.needs_convolutions and not architecture.has_convolutions:
            raise InputError(f"{key}: Grad-CAM needs convolutions, and {model.name} has none")
        if name == "binarization" and model.is_detector:
            raise InputError(
                f"{key}: the detector of {model.name} rejects the planted examples; "
                f"list the other models in {key}.models"
            )
        if name == "timing" and "autoattack" in options.get("attacks", ()):
            _check_autoattack_support(model, key, allows_randomized=False)

    if record.surrogates == "naive":
        default_surrogates = [NAIVE_SURROGATE]
    elif record.surrogates == "all":
        default_surrogates = list(surrogates)
    else:
        default_surrogates = guiding_surrogate_names
    surrogate_names = (
        expand_model_names(entry.surrogates, surrogates, f"{key}.surrogates") or default_surrogates
    )
    if record.surrogates == "none":
        surrogate_names = []
    elif record.needs_surrogate and not surrogate_names:
        raise _create_missing_surrogate_error(key)
    if record.surrogates == "naive" and len(surrogate_names) > 1:
        raise InputError(
            f"{key}.surrogates: name only one, on which the adversarial examples are generated"
        )
    return DiagnosticConfig(name, model_names, surrogate_names, entry.images, options)


def _check_autoattack_support(model: ModelSpec, key: str, *, allows_randomized: bool) -> None:
    """The official AutoAttack assumes a deterministic model without a reject class."""
    if model.has_dustbin or model.is_detector:
        reason = "may reject"
    elif model.wrapper and model.wrapper.record.is_randomized and not allows_randomized:
        reason = "is randomized"
    else:
        return
    raise InputError(
        f"{key}: AutoAttack miscounts on {model.name}, which {reason}; "
        f"list the other models in {key}.models, or use aa-standard"
    )


def _get_trained_models(names: list[str], models: ModelsByName) -> list[ModelSpec]:
    return [model for name in names if (model := models[name]) is not None]


def _select_mask_at_models(models: list[ModelSpec], key: str) -> list[str]:
    names = [
        model.name
        for model in models
        if model.training_spec["recipe"] == "mask-at" and not model.wrapper
    ]
    if not names:
        raise InputError(f"{key}: it needs a mask-at defense")
    return names


def expand_model_names(names: list[str], models: ModelsByName, key: str) -> list[str]:
    """Return the distinct models in `names`. An entry's name selects every model of its grid."""
    expanded_names: list[str] = []
    for name in names:
        matches = [
            model_name
            for model_name, model in models.items()
            if model_name == name or (model is not None and model.entry_name == name)
        ]
        if not matches:
            hint = format_suggestion(name, models)
            raise InputError(f"{key}: no model is called '{name}'; {hint}")
        expanded_names += [match for match in matches if match not in expanded_names]
    return expanded_names


def _create_missing_surrogate_error(key: str) -> InputError:
    return InputError(f"{key}: it needs a surrogate; list a value in surrogate.beta")
