"""The schema of `params.yaml`. docs/parameters.md describes each key."""

import re
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    create_model,
    field_validator,
    model_validator,
)

from unmask.epsilon import parse_epsilon, parse_norm, parse_number
from unmask.errors import format_suggestion
from unmask.registry import split_architecture
from unmask.step_size import ABSOLUTE_STEP_SIZE, RELATIVE_STEP_SIZE, parse_step_size_options
from unmask.training.config import OMITTED_AT_DEFAULT, SETTING_PARSERS, Training


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number")
    return value


def _to_distinct_list(value: Any) -> list[Any]:
    values = to_list(value)
    if any(item in values[:index] for index, item in enumerate(values)):
        raise ValueError("a value is listed twice")
    return values


def _to_pair(value: Any) -> Any:
    return [value, value] if isinstance(value, int) else value


def _expand_wrapper_shorthand(value: Any) -> Any:
    """`wrap: input-noise` is short for `wrap: {input-noise: {}}`."""
    return {value: {}} if isinstance(value, str) else value or {}


CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Number = Annotated[float, BeforeValidator(parse_number)]
Count = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=1)]
ImageSide = Annotated[PositiveInt, Field(ge=4, le=4096)]
Numbers = Annotated[list[Number], BeforeValidator(to_list)]
Names = Annotated[list[str], BeforeValidator(lambda value: to_list([] if value is None else value))]
NoneAsEmpty = BeforeValidator(lambda value: {} if value is None else value)
Options = Annotated[dict[str, Any], NoneAsEmpty]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if cls.model_config["extra"] == "forbid" and isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    hint = format_suggestion(str(key), cls.model_fields)
                    raise ValueError(f"unknown key '{key}'; {hint}")
        return {} if data is None else data


class ThreatConfig(Section):
    norm: Annotated[str, BeforeValidator(parse_norm)] = "linf"
    eps: float

    @field_validator("eps", mode="before")
    @classmethod
    def _parse_eps(cls, value: Any, info: ValidationInfo) -> float:
        return parse_epsilon(value, info.data.get("norm", "l2"))


class DataConfig(Section):
    source: str
    size: Annotated[tuple[ImageSide, ImageSide] | None, BeforeValidator(_to_pair)] = None
    crop: Annotated[Number, Field(ge=0.1, le=1)] = 1.0
    channels: Literal[1, 3] | None = None
    keep: Names = []
    drop: Names = []
    train: Count | None = None
    validation: Count = 0
    test: PositiveInt = 1000
    test_list: str | None = None

    @model_validator(mode="after")
    def _check_crop_has_size(self) -> Self:
        if self.crop < 1 and self.size is None:
            raise ValueError("a crop below 1 requires size")
        return self


class OutlierSetConfig(Section):
    source: str
    keep: Names = []
    drop: Names = []
    crop: Annotated[Number, Field(ge=0.1, le=1)] = 1.0
    invert: bool = False
    train: Count = 0
    test: Count = 1000


class ExtraImagesConfig(Section):
    source: str
    count: PositiveInt | None = None
    pseudo_label: bool = False


class NetworkConfig(Section):
    architecture: str = "small-cnn"
    options: Options = {}
    weights: str | None = None  # the checkpoint from which training starts
    weights_entry: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _split_library_name(cls, data: Any) -> Any:
        """Turn `timm/NAME` into the library's architecture, with the name as its option."""
        name = data.get("architecture") if isinstance(data, dict) else None
        architecture, options = split_architecture(str(name))
        if not options:
            return data
        if data.get("options"):
            raise ValueError(f"a {architecture} network takes no options")
        return data | {"architecture": architecture, "options": options}


def _declare_training_fields() -> dict[str, Any]:
    """Return a pydantic field for each field of `Training`, with its default and its parser."""
    return {
        field.name: (Annotated[Any, BeforeValidator(SETTING_PARSERS[field.name])], field.default)
        for field in fields(Training)
    }


if TYPE_CHECKING:
    _TrainingSection = Section  # mypy does not accept a computed base class
else:
    _TrainingSection = create_model("Training", __base__=Section, **_declare_training_fields())


class TrainConfig(_TrainingSection):
    workers: PositiveInt = 1

    def to_spec(self, overrides: Self | None) -> dict[str, Any]:
        """Return the settings of a job, with the keys that are set in `overrides` replaced."""
        settings = self.model_dump(mode="json")
        if overrides:
            settings |= overrides.model_dump(mode="json", exclude_unset=True)
        for name in OMITTED_AT_DEFAULT:
            if settings[name] == getattr(Training, name):
                del settings[name]
        return settings


class ImportedModelConfig(Section):
    model: str
    weights: str | None = None
    weights_entry: str | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    reject_class: int | None = None
    preprocessing: Annotated[Literal["auto", "library", "data"], CaseInsensitive] = "auto"


class IFgsConfig(Section):
    steps: PositiveInt = 20
    relative_step_size: float | None = 0.1
    absolute_step_size: float | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _parse_step_size(cls, options: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(options, dict):
            options = parse_step_size_options(options)
            if ABSOLUTE_STEP_SIZE in options:
                options[RELATIVE_STEP_SIZE] = None
        return validate(options)


class InterpolateConfig(Section):
    count: PositiveInt = 1000
    i_fgs: IFgsConfig = IFgsConfig()


class DefenseEntry(Section):
    """Keys other than these are the recipe's options; a list gives one model per value."""

    model_config = ConfigDict(extra="allow")
    recipe: str | None = None
    model: NetworkConfig | None = None
    train: TrainConfig | None = None  # only the keys that are set override the top-level `train`
    wrap: Annotated[dict[str, Options], BeforeValidator(_expand_wrapper_shorthand)] = {}
    outliers: str | list[str] | None = None
    reject_like: str | None = None
    checkpoint: Annotated[Literal["last", "best"], CaseInsensitive] = "last"


class SurrogateConfig(Section):
    beta: Annotated[list[Annotated[Number, Field(ge=0)]], BeforeValidator(_to_distinct_list)] = [
        1.0
    ]
    steps: PositiveInt = 10
    model: NetworkConfig | None = None
    train: TrainConfig | None = None
    imported: dict[str, ImportedModelConfig] = {}
    others: Annotated[dict[str, DefenseEntry], NoneAsEmpty] = {}  # only for diagnostics


class AttackEntry(Section):
    """Keys other than these are the attack's options."""

    model_config = ConfigDict(extra="allow")
    attack: str | None = None
    models: Names = []
    eot: PositiveInt | None = None
    bare: bool = False


class DiagnosticEntry(Section):
    """Keys other than these are the diagnostic's options."""

    model_config = ConfigDict(extra="allow")
    models: Names = []
    surrogates: Names = []
    images: PositiveInt | None = None


class ThreatEntry(Section):
    """`norm` and `eps` default to those of `threat`."""

    norm: Annotated[str, BeforeValidator(parse_norm)] | None = None
    eps: Number | None = None
    targets: Annotated[str, Field(min_length=1)] | None = None
    mask: Annotated[str, Field(min_length=1)] | None = None
    quantize: bool = False
    attacks: Names = []
    models: Names = []


class EvaluateConfig(Section):
    images: PositiveInt | None = None
    shard: PositiveInt = 1000
    curve: Count | None = 200
    evidence: Count | None = 1000
    attacks: dict[str, AttackEntry] = {}
    threats: Annotated[dict[str, ThreatEntry], NoneAsEmpty] = {}
    thorough: bool = False
    imported: dict[str, ImportedModelConfig] = {}
    diagnostics: Annotated[dict[str, DiagnosticEntry], NoneAsEmpty] = {}


class ValueRange(Section):
    min: Number
    max: Number
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min >= self.max or (self.log and self.min <= 0):
            raise ValueError("min must be below max, and with log, above 0")
        return self


def _parse_dimension(value: Any) -> list[Any] | ValueRange:
    if isinstance(value, dict):
        return ValueRange.model_validate(value)
    values = _to_distinct_list(value)
    if not values:
        raise ValueError("list at least one value")
    return values


class SweepConfig(Section):
    defence: str | None = None
    space: Annotated[dict[str, Annotated[Any, BeforeValidator(_parse_dimension)]], NoneAsEmpty] = {}
    search: Annotated[Literal["grid", "random", "optuna"] | None, CaseInsensitive] = None
    trials: Annotated[PositiveInt, Field(le=10_000)] = 16
    at_once: PositiveInt = 4
    objective: Annotated[Literal["robust_accuracy", "masking_gap"], CaseInsensitive] = (
        "robust_accuracy"
    )
    images: PositiveInt | None = None
    finalists: Count = 2
    early_stopping: bool = False


class RunConfig(Section):
    ray_address: Annotated[str, Field(min_length=1)] | None = None
    store: Annotated[str, Field(min_length=1)] | None = None
    cpus_per_job: PositiveInt = 1
    gpus_per_job: Annotated[Number, Field(ge=0)] | None = None
    tracking_uri: str | None = None
    experiment: Annotated[str, Field(min_length=1)] = "unmask"

    @field_validator("store")
    @classmethod
    def _reject_credentials(cls, store: str | None) -> str | None:
        if store and re.match(r"\w+://.*(@|[?&][^=]*(key|secret|token))", store, re.IGNORECASE):
            raise ValueError(
                "keep credentials out of this file, which git stores; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY on every machine instead"
            )
        return store

    @field_validator("ray_address")
    @classmethod
    def _validate_ray_address(cls, address: str | None) -> str | None:
        if address and not re.fullmatch(r"auto|[^/@\s]+:\d{1,5}", address):
            raise ValueError("expected the head node's HOST:PORT or auto; run on a cluster node")
        return address


class Params(Section):
    seeds: Annotated[
        list[Annotated[Count, Field(lt=2**31)]],
        BeforeValidator(_to_distinct_list),
        Field(min_length=1),
    ]
    threat: ThreatConfig
    data: DataConfig
    outliers: Annotated[dict[str, OutlierSetConfig], BeforeValidator(lambda value: value or {})]
    extra: ExtraImagesConfig | None = None
    model: NetworkConfig
    train: TrainConfig
    interpolate: InterpolateConfig
    surrogate: SurrogateConfig
    defend: Annotated[dict[str, DefenseEntry], BeforeValidator(lambda value: value or {})]
    evaluate: EvaluateConfig
    sweep: SweepConfig = SweepConfig()
    run: RunConfig
