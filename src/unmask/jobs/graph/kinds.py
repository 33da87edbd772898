"""The kinds of job: each one's task module, spec, result and properties."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from unmask.jobs.tasks import schemas


@dataclass(frozen=True)
class JobKind[Spec, Result]:
    name: str  # stored in job records and MLflow
    module: str  # in `unmask.jobs.tasks`
    spec_type: type[Spec]
    result_type: type[Result]
    _: KW_ONLY
    # It reads the user's images or downloads files, which workers may be unable to do.
    runs_on_driver: bool = False
    prepares_data: bool = False
    # Trainings, and the images made for them, whose last bits depend on the hardware. Datasets are
    # always read again, and evaluations always run again, so that an upgrade's fixes reach them.
    is_adoptable: bool = False
    tracks_files: bool = False  # it records dependencies even if it runs no user code


DATASET = JobKind(
    "task",
    "prepare_dataset",
    schemas.DatasetSpec,
    schemas.DatasetResult,
    runs_on_driver=True,
    prepares_data=True,
)
OUTLIERS = JobKind(
    "outliers",
    "prepare_outliers",
    schemas.OutliersSpec,
    schemas.SizesResult,
    runs_on_driver=True,
    prepares_data=True,
)
EXTRA_IMAGES = JobKind(
    "extra",
    "prepare_extra",
    schemas.ExtraImagesSpec,
    schemas.SizesResult,
    runs_on_driver=True,
    prepares_data=True,
)
LIBRARY_MODEL = JobKind(
    "library_model",
    "prepare_library_model",
    schemas.LibraryModelSpec,
    schemas.LibraryModelResult,
    runs_on_driver=True,
    tracks_files=True,
)
IMPORTED_MODEL = JobKind(
    "imported",
    "check_imported_model",
    schemas.ImportedModelSpec,
    schemas.ImportedModelResult,
    tracks_files=True,
)
ARCHITECTURE_CHECK = JobKind(
    "network", "check_architecture", schemas.NetworkSpec, schemas.SizesResult
)
WEIGHTS_CHECK = JobKind(
    "initial_weights", "check_initial_weights", schemas.InitialWeightsSpec, schemas.SizesResult
)
TRAINING = JobKind(
    "train", "train_model", schemas.TrainingSpec, schemas.TrainingResult, is_adoptable=True
)
BEST_CHECKPOINT = JobKind(
    "pick", "select_checkpoint", schemas.BestCheckpointSpec, schemas.ModelResult
)
WRAPPED_MODEL = JobKind("wrap", "wrap_model", schemas.WrappedModelSpec, schemas.ModelResult)
INTERPOLATION = JobKind(
    "interpolate",
    "interpolate_images",
    schemas.InterpolationSpec,
    schemas.SizesResult,
    is_adoptable=True,
)
ADVERSARIES = JobKind(
    "adversaries",
    "generate_adversaries",
    schemas.AdversariesSpec,
    schemas.SizesResult,
    is_adoptable=True,
)
OUTLIER_RANKING = JobKind("rank", "rank_outliers", schemas.NaiveModelSpec, schemas.TableResult)
ATTACK = JobKind("attack", "attack_model", schemas.NamedAttackSpec, schemas.AttackResult)
AUDIT = JobKind("audit", "audit_model", schemas.AuditSpec, schemas.AuditResult)
DISTANCE = JobKind("distance", "find_distances", schemas.ShardSpec, schemas.DistanceResult)
EVIDENCE = JobKind("evidence", "collect_evidence", schemas.EvidenceSpec, schemas.EvidenceResult)
THREAT_CHECK = JobKind("threat", "check_threat", schemas.ThreatCheckSpec, schemas.SizesResult)
DIAGNOSTIC = JobKind("diagnose", "run_diagnostic", schemas.DiagnosticSpec, schemas.DiagnosticResult)
REJECTION = JobKind(
    "rejection", "measure_rejection", schemas.RejectionSpec, schemas.RejectionResult
)
TWO_MOONS = JobKind("moons", "plot_two_moons", schemas.SeedSpec, schemas.TableResult)
INTERMEDIATE_AUDIT = JobKind(
    "glance", "audit_intermediate", schemas.IntermediateAuditSpec, schemas.AuditResult
)
TIMING = JobKind("timing", "measure_step_time", schemas.TrainingSpec, schemas.TimingResult)

KINDS: dict[str, JobKind[Any, Any]] = {
    value.name: value for value in list(globals().values()) if isinstance(value, JobKind)
}
DRIVER_KINDS = {name for name, kind in KINDS.items() if kind.runs_on_driver}
DATA_KINDS = {name for name, kind in KINDS.items() if kind.prepares_data}
ADOPTABLE_KINDS = {name for name, kind in KINDS.items() if kind.is_adoptable}
FILE_TRACKING_KINDS = {name for name, kind in KINDS.items() if kind.tracks_files}


def get_task_module(kind: str) -> str:
    return f"unmask.jobs.tasks.{KINDS[kind].module}"
