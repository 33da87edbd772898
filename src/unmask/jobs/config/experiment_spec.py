"""Resolve the parameters into models, attacks and diagnostics, and validate them together."""

from collections import Counter

from unmask import registry
from unmask.diagnostics.result import MASKING_CURVES, OUTLIER_RANKING, OUTLIERS
from unmask.errors import InputError, format_suggestion
from unmask.jobs.config.error_keys import prefix_errors
from unmask.jobs.config.evaluation_spec import (
    NAIVE_SURROGATE,
    ModelsByName,
    resolve_attack,
    resolve_diagnostic,
)
from unmask.jobs.config.model_spec import OUTLIER_RANK_INDICES, ModelSpec, expand_defense_entry
from unmask.jobs.config.schema import (
    DefenseEntry,
    DiagnosticEntry,
    ImportedModelConfig,
    Params,
)
from unmask.jobs.config.source_validation import (
    validate_data_and_count_classes,
    validate_imported_models,
)
from unmask.jobs.config.threat_spec import EvaluationThreat, resolve_threat, resolve_training_threat
from unmask.jobs.config.training_inputs import validate_extra_source, validate_training_inputs
from unmask.jobs.tasks.schemas import NetworkSpec
from unmask.threat_support import validate_diagnostic_norm, validate_recipe_norm


class ExperimentSpec:
    """Everything that `params` requests. The constructor raises `InputError` before any job runs.

    Args:
        same_data: A spec with the same datasets, which avoids listing their images again.
    """

    def __init__(self, params: Params, same_data: ExperimentSpec | None = None) -> None:
        self.params = params
        surrogate, evaluate = params.surrogate, params.evaluate
        self._class_count: int | None = (
            same_data._class_count if same_data else validate_data_and_count_classes(params)
        )
        self.defenses = self._expand_entries(params.defend, "defend")
        guiding_surrogates = self._expand_guiding_surrogates()
        other_surrogates = self._expand_entries(self._get_other_surrogates(), "surrogate.others")
        self.trained_surrogates = guiding_surrogates + other_surrogates
        self.guiding_surrogate_names = [
            *(model.name for model in guiding_surrogates),
            *surrogate.imported,
        ]
        # It labels the extra images, so it cannot train on them.
        naive_entry = DefenseEntry.model_validate({"train": {"extra_fraction": 0}})
        (self.naive_model,) = expand_defense_entry(
            params, self._class_count, "natural", naive_entry, "interpolate"
        )

        self._models = models = _index_by_name("defend", self.defenses, evaluate.imported)
        surrogates = _index_by_name("surrogate", self.trained_surrogates, surrogate.imported)
        self.attacks = [
            resolve_attack(name, entry, models, self.guiding_surrogate_names)
            for name, entry in evaluate.attacks.items()
        ]
        _, *self.threats = self.resolve_threats(params)
        diagnostic_entries = dict(evaluate.diagnostics)
        if self.needs_outlier_ranking:
            diagnostic_entries.setdefault(OUTLIER_RANKING, DiagnosticEntry())
        self.diagnostics = [
            resolve_diagnostic(name, entry, models, surrogates, self.guiding_surrogate_names)
            for name, entry in diagnostic_entries.items()
        ]
        self._validate_norm()
        self._validate_models()
        self._validate_required_inputs()
        validate_training_inputs(params, self.trained_models, self.trained_surrogates)
        if params.extra and not (same_data and same_data.params.extra == params.extra):
            validate_extra_source(params.extra)

    def resolve_threats(self, params: Params) -> list[EvaluationThreat]:
        """Return the training threat model of `params`, followed by `evaluate.threats`."""
        training_threat = resolve_training_threat(params.threat, self.attacks)
        return [training_threat] + [
            resolve_threat(name, entry, training_threat, self._models)
            for name, entry in params.evaluate.threats.items()
        ]

    def needs_input(self, name: str) -> bool:
        """Return whether any defense trains on the recipe input `name`."""
        return any(name in model.inputs for model in self.defenses)

    @property
    def needs_outlier_ranking(self) -> bool:
        is_requested = OUTLIER_RANKING in self.params.evaluate.diagnostics
        return is_requested or any(
            model.outliers in OUTLIER_RANK_INDICES for model in self.defenses
        )

    @property
    def needs_pseudo_labels(self) -> bool:
        is_unlabeled = self.params.extra is not None and self.params.extra.pseudo_label
        return is_unlabeled and any(model.uses_extra_images for model in self.defenses)

    @property
    def needs_naive_model(self) -> bool:
        return (
            self.needs_outlier_ranking
            or self.needs_pseudo_labels
            or self.needs_input("interpolations")
            or self.needs_input("adversaries")
        )

    @property
    def max_workers(self) -> int:
        return max((model.worker_count for model in self.trained_models), default=1)

    @property
    def trained_models(self) -> list[ModelSpec]:
        models = [*self.defenses, *self.trained_surrogates]
        if self.needs_naive_model:
            models.append(self.naive_model)
        return models

    def get_defense(self, name: str) -> ModelSpec:
        return next(model for model in self.defenses if model.name == name)

    @property
    def library_networks(self) -> list[NetworkSpec]:
        """The architecture and options of each trained network that comes from a model library."""
        return [
            {"architecture": setup["architecture"], "network": setup["network"]}
            for setup in (model.training_spec for model in self.trained_models)
            if registry.get_architecture(setup["architecture"]).is_library
        ]

    def _expand_entries(self, entries: dict[str, DefenseEntry], section: str) -> list[ModelSpec]:
        return [
            model
            for name, entry in entries.items()
            for model in expand_defense_entry(
                self.params, self._class_count, name, entry, f"{section}.{name}"
            )
        ]

    def _expand_guiding_surrogates(self) -> list[ModelSpec]:
        config = self.params.surrogate
        if not config.beta:
            return []
        settings = {name: getattr(config, name) for name in ("beta", "steps", "model", "train")}
        entry = DefenseEntry.model_validate({"recipe": "trades", **settings})
        return expand_defense_entry(self.params, self._class_count, "surrogate", entry, "surrogate")

    def _get_other_surrogates(self) -> dict[str, DefenseEntry]:
        """Add a separately initialized naive network if a diagnostic defaults to one."""
        surrogate, diagnostics = self.params.surrogate, self.params.evaluate.diagnostics
        needs_default = any(
            record.surrogates == "naive" and not diagnostics[name].surrogates
            for name, record in registry.DIAGNOSTICS.items()
            if name in diagnostics
        )
        if not needs_default or NAIVE_SURROGATE in surrogate.others | surrogate.imported:
            return surrogate.others
        return surrogate.others | {NAIVE_SURROGATE: DefenseEntry(recipe="natural")}

    def _validate_norm(self) -> None:
        norm = self.params.threat.norm
        for model in self.trained_models:
            with prefix_errors(model.params_key):
                validate_recipe_norm(model.training_spec["recipe"], norm)
        for config in self.diagnostics:
            if config.models and config.name not in (MASKING_CURVES, OUTLIERS):
                with prefix_errors(f"evaluate.diagnostics.{config.name}"):
                    validate_diagnostic_norm(norm)

    def _validate_models(self) -> None:
        validate_imported_models(self.params)
        for model in self.trained_surrogates:
            if model.wrapper or model.has_dustbin or model.uses_best_checkpoint:
                raise InputError(
                    f"{model.params_key}: a surrogate cannot have a wrapper, a reject class or "
                    "checkpoint: best"
                )
        dustbin_names = [
            model.name
            for model in self.defenses
            if model.has_dustbin
            and (not model.wrapper or (model.is_detector and not model.wrapper.reject_like))
        ]
        for model in self.defenses:
            reject_like = model.wrapper.reject_like if model.wrapper else None
            if reject_like and reject_like not in dustbin_names:
                raise InputError(
                    f"{model.params_key}.reject_like: no model with a dustbin and a rejection rate "
                    f"of its own is called '{reject_like}'; "
                    f"{format_suggestion(reject_like, dustbin_names)}"
                )

    def _validate_required_inputs(self) -> None:
        params = self.params
        outlier_sets = params.outliers.values()
        if self.needs_outlier_ranking and not any(config.train for config in outlier_sets):
            raise InputError(f"{OUTLIER_RANKING}: it needs a set in outliers with a train count")
        evaluates_outliers = OUTLIERS in params.evaluate.diagnostics
        if evaluates_outliers and not any(config.test for config in outlier_sets):
            raise InputError(
                f"evaluate.diagnostics.{OUTLIERS}: it needs a set in outliers with a test count"
            )
        if not self.defenses and not params.evaluate.imported:
            raise InputError("defend: list at least one defense, or a model in evaluate.imported")
        needs_training = self.defenses or self.trained_surrogates or self.needs_outlier_ranking
        if params.data.train == 0 and needs_training:
            raise InputError("data.train: with 0 images, defend and surrogate.beta must be empty")


def _index_by_name(
    key: str, trained_models: list[ModelSpec], imported_models: dict[str, ImportedModelConfig]
) -> ModelsByName:
    # The empty name is reserved for the results of diagnostics that run on no model.
    names = [*(model.name for model in trained_models), *imported_models, ""]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{key}: two models would be called '{name}'")
    return {model.name: model for model in trained_models} | dict.fromkeys(imported_models)
