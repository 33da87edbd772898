"""A sweep's search space, and the mapping of a trial's values onto `params.yaml`."""

import copy
import itertools
import math
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Self

from unmask.epsilon import parse_number
from unmask.errors import InputError, format_suggestion
from unmask.jobs.config.loader import validate_params
from unmask.jobs.config.model_spec import MAX_MODELS, ModelSpec
from unmask.jobs.config.schema import Params, ValueRange
from unmask.jobs.graph.experiment import Experiment
from unmask.reporting.formatting import format_value

TrialParams = dict[str, Any]  # a value for each dimension, by name
PER_DEFENSE_SECTIONS = ("model", "train")  # varied only for the swept defense
# These define how trials are evaluated, so varying them would reward the easiest evaluation.
FIXED_SECTIONS = ("run", "sweep", "seeds", "threat", "data", "evaluate")
VARIABLE_KEYS = ("threat.eps", "data.train", "evaluate.attacks")  # exceptions to FIXED_SECTIONS
SIGNIFICANT_DIGITS = 4  # of a sample from a range


@dataclass(frozen=True)
class Dimension:
    name: str
    path: tuple[str, ...]  # of keys in params.yaml
    values: list[Any] | ValueRange

    @property
    def is_in_model_spec(self) -> bool:
        return self.path[0] in ("defend", "threat")

    @property
    def grid_values(self) -> list[Any]:
        """All the values of a list, or the two bounds of a range."""
        if isinstance(self.values, list):
            return self.values
        return [to_int_if_integral(self.values.min), to_int_if_integral(self.values.max)]

    def round_sample(self, sample: Any) -> Any:
        """Round a sample from a range to a number that is short enough for params.yaml."""
        if isinstance(self.values, list):
            return sample
        rounded = sample if isinstance(sample, int) else float(f"{sample:.{SIGNIFICANT_DIGITS}g}")
        return to_int_if_integral(float(min(self.values.max, max(self.values.min, rounded))))


class SearchSpace:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        params = experiment.params
        self.settings = params.sweep
        self.seed = params.seeds[0]
        self.defense = _resolve_swept_defense(params)
        self._base_data = params.model_dump(mode="json", exclude_unset=True, exclude={"sweep"})
        self.dimensions = self._collect_dimensions()
        range_names = [
            dimension.name
            for dimension in self.dimensions
            if isinstance(dimension.values, ValueRange)
        ]
        self.search_method = self.settings.search or ("random" if range_names else "grid")
        if not self.dimensions:
            raise InputError("sweep.space: name a parameter to vary, such as delta: [0, 0.5, 0.75]")
        check_has_validation_images(params)
        if range_names and self.search_method == "grid":
            raise InputError(f"sweep.space.{range_names[0]}: a grid needs a list of values")
        grid_size = math.prod(len(dimension.grid_values) for dimension in self.dimensions)
        self.trial_count = grid_size if self.search_method == "grid" else self.settings.trials
        if self.trial_count > MAX_MODELS:
            raise InputError(f"sweep.space: a grid may have at most {MAX_MODELS:,} points")

    @classmethod
    def from_config(cls, experiment: Experiment, config: TrialParams) -> Self:
        """Return the space whose only point is `config`, from a user's own Tuner."""
        params = experiment.params
        single_values = {key: [value] for key, value in config.items()}
        settings = params.sweep.model_copy(update={"space": single_values, "search": "grid"})
        space = cls(experiment.copy_with_params(params.model_copy(update={"sweep": settings})))
        if space.trial_count > 1:
            name = space.dimensions[-1].name
            raise InputError(
                f"defend.{space.defense}.{name} lists several values; add {name} to param_space"
            )
        return space

    def round_config(self, config: TrialParams) -> TrialParams:
        """Return the parameters for a searcher's `config`, in the order of the dimensions."""
        return {
            dimension.name: dimension.round_sample(config[dimension.name])
            for dimension in self.dimensions
        }

    def validate_and_get_max_workers(self) -> int:
        """Validate each dimension's grid values, and return any training's largest worker count."""
        is_grid = self.search_method == "grid"
        candidates = self.iter_grid() if is_grid else self._iter_single_variations()
        max_workers = 1
        may_reject_values = set()
        for trial_params in candidates:
            experiment, model = self.build_experiment(trial_params)
            max_workers = max(max_workers, experiment.spec.max_workers)
            may_reject_values.add(model.has_dustbin or model.is_detector)
        if len(may_reject_values) > 1:
            raise InputError("sweep.space: only some trials may reject, so they are not comparable")
        return max_workers

    def iter_grid(self) -> Iterator[TrialParams]:
        names = [dimension.name for dimension in self.dimensions]
        for values in itertools.product(*(dimension.grid_values for dimension in self.dimensions)):
            yield dict(zip(names, values, strict=True))

    def accepts_floats(self, dimension: Dimension) -> bool:
        """Return whether a non-integer value within the dimension's range passes validation."""
        low, high = dimension.grid_values
        value = low + min(0.5, (high - low) / 2)
        try:
            self.build_experiment(next(self.iter_grid()) | {dimension.name: value})
        except InputError:
            return False
        return True

    def format_trial_name(self, trial_params: TrialParams) -> str:
        suffixes = [f"{name}={format_value(value)}" for name, value in trial_params.items()]
        return " ".join([self.defense, *suffixes])

    def build_experiment(self, trial_params: TrialParams) -> tuple[Experiment, ModelSpec]:
        """Return an experiment with only the trial's model and its dependencies, and that model."""
        trial_name = self.format_trial_name(trial_params)
        data = copy.deepcopy(self._base_data)
        self.set_values(trial_params, data)
        entry = {
            key: value[0] if isinstance(value, list) else value
            for key, value in data["defend"][self.defense].items()
        }
        entry["recipe"] = entry.get("recipe") or self.defense

        # Of the other entries, keep only the one that defines the `reject_like` model.
        entry_names = {model.name: model.entry_name for model in self._experiment.spec.defenses}
        required_name = entry_names.get(entry.get("reject_like", ""))
        data["defend"] = {
            name: other for name, other in data["defend"].items() if name == required_name
        }
        data["defend"][trial_name] = entry
        data["surrogate"].pop("others", None)
        attacks = self._select_attacks(data["evaluate"].get("attacks", {}))
        data["evaluate"] |= {"attacks": attacks, "imported": {}, "diagnostics": {}}
        try:
            experiment = self._experiment.copy_with_params(validate_params(data))
        except InputError as error:
            message = str(error).replace(f"defend.{trial_name}", "sweep.space")
            raise InputError(f"{message} (in the trial {trial_name})") from error
        return experiment, experiment.spec.get_defense(trial_name)

    def set_values(self, trial_params: TrialParams, data: MutableMapping[str, Any]) -> None:
        """Write `trial_params` into `data`, the parsed content of params.yaml.

        Each mapping on a dimension's path is copied, since its YAML aliases are the same object.
        """
        for dimension in self.dimensions:
            *parent_keys, leaf_key = dimension.path
            section = data
            for depth, key in enumerate(parent_keys):
                child = section.get(key)
                is_defense_model = parent_keys[0] == "defend" and depth == 2 and key == "model"
                if child is None and is_defense_model:
                    # An entry's `model` replaces the top-level section, so it starts as a copy.
                    child = copy.deepcopy(self._base_data["model"])
                if isinstance(child, str) and key == "wrap":
                    child = {child: {}}
                if not isinstance(child, MutableMapping | None):
                    raise InputError(f"sweep.space.{dimension.name}: {key} has no nested keys")
                section[key] = dict(child or {})
                section = section[key]
            value = trial_params[dimension.name]
            if isinstance(section.get(leaf_key), list) and not isinstance(value, list):
                value = [value]
            section[leaf_key] = value

    def _collect_dimensions(self) -> list[Dimension]:
        """A list in the swept entry is a dimension too, unless `sweep.space` names that key."""
        dimensions = [
            Dimension(key, self._resolve_path(key), values)
            for key, values in self.settings.space.items()
        ]
        explicit_paths = {dimension.path for dimension in dimensions}
        if len(explicit_paths) < len(dimensions):
            raise InputError("sweep.space: two of its keys name the same parameter")
        for key, values in self._base_data["defend"][self.defense].items():
            path = ("defend", self.defense, key)
            if path not in explicit_paths and isinstance(values, list) and len(values) > 1:
                dimensions.append(Dimension(key, path, values))
        # Shorten `defend.mask-at.delta` to `delta`, and convert `8/255` to a number.
        prefix = f"defend.{self.defense}."
        return [
            Dimension(
                dimension.name.removeprefix(prefix),
                dimension.path,
                _parse_fractions(dimension.values),
            )
            for dimension in dimensions
        ]

    def _resolve_path(self, key: str) -> tuple[str, ...]:
        """Return the path in params.yaml for a key of `sweep.space`."""
        entry_key = key.removeprefix(f"defend.{self.defense}.")
        path = tuple(key.split("."))
        is_top_level = (
            entry_key == key
            and path[0] in Params.model_fields
            and path[0] not in PER_DEFENSE_SECTIONS
        )
        if not is_top_level or key == "outliers":
            return "defend", self.defense, *entry_key.split(".")
        if path[0] == "defend":
            raise InputError(f"sweep.space.{key}: only {self.defense} is swept; see sweep.defence")
        is_fixed = path[0] in FIXED_SECTIONS and ".".join(path[:2]) not in VARIABLE_KEYS
        if len(path) == 1 or is_fixed:
            raise InputError(f"sweep.space.{key}: all trials must share this, to be comparable")
        return path

    def _select_attacks(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Return the attack entries that apply to the swept defense, adding PGD if it is absent."""
        spec = self._experiment.spec
        model_names = {model.name for model in spec.defenses if model.entry_name == self.defense}
        selected = {
            attack.name: entries[attack.name] | {"models": []}
            for attack in spec.attacks
            if model_names.intersection(attack.models)
        }
        has_pgd = any(
            (entry.get("attack") or name) == "pgd" and not entry.get("bare")
            for name, entry in selected.items()
        )
        if not has_pgd:
            selected["pgd-20"] = {"attack": "pgd", "steps": 20}
        return selected

    def _iter_single_variations(self) -> Iterator[TrialParams]:
        """Yield the first grid point with one dimension at a time set to each of its values."""
        first_params = next(self.iter_grid())
        for dimension in self.dimensions:
            for value in dimension.grid_values:
                yield first_params | {dimension.name: value}


def check_has_validation_images(params: Params) -> None:
    if not params.data.validation:
        raise InputError("data.validation: a sweep needs validation images; set it above 0")


def to_int_if_integral(number: float) -> float:
    return int(number) if number.is_integer() else number


def _resolve_swept_defense(params: Params) -> str:
    name = params.sweep.defence
    if name is None:
        paths = [key.split(".") for key in params.sweep.space]
        names_in_space = {path[1] for path in paths if path[0] == "defend" and len(path) > 2}
        candidates = names_in_space or set(params.defend)
        if len(candidates) != 1:
            raise InputError("sweep.defence: name the entry of defend to sweep")
        (name,) = candidates
    if name not in params.defend:
        hint = format_suggestion(name, params.defend)
        raise InputError(f"sweep.defence: defend has no '{name}'; {hint}")
    return name


def _parse_fractions(values: list[Any] | ValueRange) -> list[Any] | ValueRange:
    """Convert strings such as `8/255` to numbers, and keep others such as `timm/vit`."""

    def parse_fraction(value: Any) -> Any:
        try:
            return parse_number(value) if isinstance(value, str) and "/" in value else value
        except InputError:
            return value

    return [parse_fraction(value) for value in values] if isinstance(values, list) else values
