"""The spec and the result of each kind of job.

They are JSON, and their keys are part of the stored format: adoption matches stored specs. This
module has no effect at run time, so no job's key covers it.

mypy rejects `{**base, ...}` for a type that adds an optional key, so those expressions ignore
`typeddict-item`. The tests validate real specs and results against these types.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, final

type Options = dict[str, Any]  # keyword arguments, validated against the function that takes them
type Serialized = dict[str, Any]  # the output of a class's `to_dict`


class ThreatSpec(TypedDict):
    norm: str
    eps: float


class DatasetSpec(TypedDict):
    source: str
    size: list[int] | None
    crop: float
    channels: int | None
    keep: list[str]
    drop: list[str]
    train: int | None
    validation: int
    test: int
    test_list: str | None


class SizesResult(TypedDict):
    sizes: dict[str, int]
    description: NotRequired[list[str]]


class DatasetResult(SizesResult):
    classes: Sequence[str]
    sorted: bool  # whether the test set is sorted by class
    class_table: Serialized


class OutliersSpec(TypedDict):
    sets: list[tuple[str, Options]]


class ImportedModelSource(TypedDict):
    model: str
    weights: str | None
    weights_entry: str | None
    mean: list[float] | None
    std: list[float] | None
    reject_class: int | None


class LibraryModelSpec(ImportedModelSource):
    preprocessing: str
    data: DatasetSpec | None  # None unless a transform may apply to the test images


class LibraryModelResult(TypedDict):
    description: NotRequired[list[str]]


class ImportedModelSpec(ImportedModelSource):
    file_digests: list[str]
    class_table: NotRequired[Serialized]  # absent only from a pending job


class ModelResult(TypedDict):
    reject_class: int | None
    warnings: NotRequired[list[str]]


class ImportedModelResult(ModelResult):
    weights_digest: str
    output_by_label: list[int]


@final
class ImportedModelDescription(ImportedModelSource):
    file_digests: list[str]
    weights_digest: NotRequired[str]  # these two are absent only from a pending job
    output_by_label: NotRequired[list[int]]


@final
class CheckpointDescription(TypedDict):
    architecture: str
    wrapper: NotRequired[str]


type ModelDescription = CheckpointDescription | ImportedModelDescription


class NetworkSpec(TypedDict):
    architecture: str
    network: Options


class InitialWeightsSpec(NetworkSpec):
    weights_entry: str | None
    rejects: bool


class ExtraImagesSpec(TypedDict):
    source: str
    count: int | None
    pseudo_label: bool


class TrainingSetup(NetworkSpec):
    train: Options  # those of `Training`, and `workers`
    recipe: str
    options: Options
    threat: NotRequired[ThreatSpec]  # if the recipe or the wrapper takes it
    weights_entry: NotRequired[str]  # of the initial weights


class TrainingSpec(TrainingSetup):
    seed: int
    outliers: NotRequired[str]  # the only outlier set that it trains on
    labeler: NotRequired[CheckpointDescription]  # the network that labels the extra images


class TrainingResult(ModelResult):
    curves: list[dict[str, float]]
    precision: str
    best_epoch: NotRequired[int]
    eager_reason: NotRequired[str]  # why the steps were not replayed as CUDA graphs


class BestCheckpointSpec(TrainingSpec):
    checkpoint: str
    reject_class: NotRequired[int | None]  # absent only from a pending job


class WrapperOptions(TypedDict):
    name: str
    options: Options


class WrappedModelSpec(TrainingSpec):
    wrapper: WrapperOptions
    like: NotRequired[CheckpointDescription]  # the model whose rejection rate it matches


class IntermediateAuditOptions(TypedDict):
    epochs: int
    images: int | None
    threat: ThreatSpec


class IntermediateAuditSpec(TrainingSpec):
    glance: IntermediateAuditOptions


class TimingResult(TypedDict):
    seconds_per_image: float
    seconds_per_pass: float
    busy_fraction: float  # of a training step's time, the part that grows with the batch size
    memory_fraction: float  # of the GPU's memory, at the peak; 0 on a CPU


class NaiveModelSpec(TypedDict):
    naive: CheckpointDescription


class InterpolationSpec(NaiveModelSpec):
    count: int
    seed: int


class AdversariesSpec(InterpolationSpec):
    i_fgs: Options
    threat: ThreatSpec


class SeedSpec(TypedDict):
    seed: int


class RejectionSpec(SeedSpec):
    model: ModelDescription


class EvaluationThreatSpec(ThreatSpec):
    """A mask is the input named `mask`."""

    targets: NotRequired[str | int]  # "random", or the index of one of the model's outputs
    quantize: NotRequired[bool]


class ThreatCheckSpec(TypedDict):
    quantize: bool


class EvaluationSpec(RejectionSpec):
    surrogates: list[tuple[str, ModelDescription]]
    threat: EvaluationThreatSpec
    images: int | None  # the size of an evenly spaced sample, if the test set is sorted by class


class ExampleSpec(EvaluationSpec):
    example_stop: NotRequired[int]  # the job keeps the adversarial examples below this index


class ShardSpec(ExampleSpec):
    shard: tuple[int, int]  # the start and stop index


class AuditSpec(ShardSpec):
    thorough: bool
    saves_report_samples: NotRequired[bool]


class AuditResult(TypedDict):
    audit: Serialized


class NamedAttackSpec(ShardSpec):
    attack: str
    options: Options
    eot: int | None
    bare: bool


class AttackResult(TypedDict):
    attack: Serialized


class DistanceResult(TypedDict):
    distances: list[float | None]  # None where no adversarial example was found


class EvidenceSpec(ShardSpec):
    attack_labels: list[str]  # of the inputs `examples 0`, `examples 1`, ...; the first wins


class EvidenceResult(TypedDict):
    images: int
    robust_count: int
    warnings: NotRequired[list[str]]


class DiagnosticSpec(ExampleSpec):
    diagnostic: str
    options: Options
    count: int
    shares_examples: NotRequired[bool]


class TableResult(TypedDict):
    # Records are stored with sorted keys, so a row is a list of pairs to keep the column order.
    table: list[list[tuple[str, Any]]]
    images: int


class DiagnosticResult(TableResult):
    broken: list[int]


class RejectionResult(TableResult):
    rejected: dict[str, float]
    separation: dict[str, float]
