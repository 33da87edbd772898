"""Create the jobs that produce datasets and models.

A job's key includes the digests of its input files, so a job is pending until the jobs that it
depends on are in the store. A job that takes only a value from an upstream result also has a
pending input while that result is missing.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from unmask import registry
from unmask.data.sources.file_list import resolve_test_list_path
from unmask.data.sources.resolver import resolve_source_path
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.model_spec import (
    OUTLIER_RANK_INDICES,
    ModelSpec,
    describe_threat,
    validate_label_smoothing,
)
from unmask.jobs.config.schema import ImportedModelConfig
from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import InputFile, Job, create_job, has_kind
from unmask.jobs.graph.training_inputs import TrainingInputs
from unmask.jobs.hashing.digests import compute_path_digest, compute_value_digest
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.records import RECORD, JobResult
from unmask.jobs.tasks import schemas
from unmask.models import BEST_CHECKPOINT_FILENAME, CHECKPOINT_FILENAME
from unmask.models.zoos.robustbench_files import get_robustbench_weights_paths

SURROGATE_SEED_OFFSET = 2**31  # so that a surrogate never has the same seed as a defense

type ModelJob = Job[Any, schemas.ModelResult]  # a trained, wrapped or imported model
type Inputs = dict[str, InputFile]


def list_model_references(description: schemas.ModelDescription) -> list[str]:
    """Return the code references that build a model described by `ModelJobs.describe_model`."""
    if "model" in description:
        return [description["model"]] if registry.is_reference(description["model"]) else []
    references = [registry.get_reference("architecture", description["architecture"])]
    if "wrapper" in description:
        references.append(registry.get_reference("wrapper", description["wrapper"]))
    return references


def get_output_file(job: Job, job_result: JobResult | None, file_name: str) -> InputFile:
    """Return a file of `job_result`, or a pending input if `job` has no result."""
    if job_result is None:
        return InputFile.create_pending(job, file_name)
    return job_result.get_file(file_name)


class ModelJobs:
    """Creates an experiment's data, training and import jobs.

    Args:
        experiment_spec: The resolved parameters.
        store: Provides the results of upstream jobs.
        data_jobs_source: An instance with the same `data` and `outliers` parameters. Its data jobs
            are reused, which avoids hashing the source images again.
    """

    def __init__(
        self,
        experiment_spec: ExperimentSpec,
        store: JobStore,
        data_jobs_source: ModelJobs | None = None,
    ) -> None:
        self._experiment_spec = experiment_spec
        self._params = experiment_spec.params
        self._store = store
        self.training_inputs = TrainingInputs(self, experiment_spec)
        if data_jobs_source:
            self.dataset_job = data_jobs_source.dataset_job
            self.outlier_sources_job = data_jobs_source.outlier_sources_job

    @cached_property
    def dataset_job(self) -> Job[schemas.DatasetSpec, schemas.DatasetResult]:
        config = self._params.data
        inputs, references = self.resolve_sources([config.source])
        if config.test_list:
            inputs["test_list"] = self.create_input(resolve_test_list_path(config.test_list))
        spec = cast(schemas.DatasetSpec, config.model_dump(mode="json"))
        return create_job(kinds.DATASET, "task", spec, inputs, *references)

    @cached_property
    def outlier_sources_job(self) -> Job | None:
        """`outliers_job` without its input from `dataset_job`, so it can be cached."""
        configs = self._params.outliers
        if not configs:
            return None
        sets = [(name, config.model_dump()) for name, config in configs.items()]
        inputs, references = self.resolve_sources([config.source for config in configs.values()])
        return create_job(kinds.OUTLIERS, "outliers", {"sets": sets}, inputs, *references)

    @property
    def outliers_job(self) -> Job | None:
        job = self.outlier_sources_job
        if job is None:
            return None
        test_file = self.find_output_file(self.dataset_job, "test.npz")
        return replace(job, inputs=job.inputs | {"the task's test": test_file})

    def create_library_model_job(
        self, name: str, config: ImportedModelConfig, is_evaluated: bool
    ) -> Job | None:
        """Return the driver job that downloads a library model or applies its transform, if any."""
        path = Path(config.model).expanduser()
        has_processor = (path / "preprocessor_config.json").is_file()  # a transformers directory
        if registry.is_reference(config.model) or (path.exists() and not has_processor):
            return None
        dataset = self._store.get(self.dataset_job)
        is_transformed = (
            is_evaluated
            and config.preprocessing != "data"
            and dataset is not None
            and dataset.result["class_table"]["is_image_files"]
        )
        if not (is_transformed or config.model.startswith("robustbench/")):
            return None
        spec: schemas.LibraryModelSpec = {
            **_describe_source(config),
            "preprocessing": config.preprocessing,
            "data": self.dataset_job.spec if is_transformed else None,
        }
        inputs = dict(self.dataset_job.inputs) if is_transformed else {}
        if has_processor:
            inputs["model"] = self.create_input(path)
        if dataset is None:
            inputs["dataset"] = InputFile.create_pending(self.dataset_job, RECORD)
        if config.weights:
            inputs["weights"] = self.create_input(Path(config.weights).expanduser())
        return create_job(kinds.LIBRARY_MODEL, f"library {name}", spec, inputs)

    def create_imported_model_job(
        self, name: str, config: ImportedModelConfig, is_evaluated: bool
    ) -> ModelJob:
        dataset = self._store.get(self.dataset_job)
        inputs = {"test": get_output_file(self.dataset_job, dataset, "test.npz")}
        if library_job := self.create_library_model_job(name, config, is_evaluated):
            library_result = self._store.get(library_job)
            if library_result is None:
                inputs["library"] = InputFile.create_pending(library_job, RECORD)
            elif "test.npz" in library_result.record.files:
                inputs["test"] = library_result.get_file("test.npz")
        paths = [Path(path).expanduser() for path in (config.model, config.weights) if path]
        paths += get_robustbench_weights_paths(config.model)
        spec: schemas.ImportedModelSpec = {
            **_describe_source(config),  # type: ignore[typeddict-item]
            "file_digests": [self.create_input(path).digest for path in paths if path.exists()],
        }
        if dataset:
            spec["class_table"] = dataset.result["class_table"]
        references = list_model_references(_describe_imported_model(spec))
        return create_job(kinds.IMPORTED_MODEL, f"imported {name}", spec, inputs, *references)

    def create_architecture_check_jobs(self) -> list[Job]:
        """Only the library itself can validate an architecture's name and input size."""
        specs = self._experiment_spec.library_networks
        unique_specs = {compute_value_digest(spec): spec for spec in specs}
        jobs = []
        for spec in unique_specs.values():
            name = f"network {spec['architecture']}/{spec['network']['name']}"
            reference = registry.get_reference("architecture", spec["architecture"])
            inputs = {"train": self.find_output_file(self.dataset_job, "train.npz")}
            jobs.append(create_job(kinds.ARCHITECTURE_CHECK, name, spec, inputs, reference))
        return jobs

    def create_training_job(
        self, model_spec: ModelSpec, seed: int, seed_offset: int = 0
    ) -> Job[schemas.TrainingSpec, schemas.TrainingResult]:
        dataset = self._store.get(self.dataset_job)
        spec: schemas.TrainingSpec = {**model_spec.training_spec, "seed": seed + seed_offset}  # type: ignore[typeddict-item]
        # The class count of a custom data source is unknown until its dataset is prepared.
        if dataset and spec["recipe"] in registry.RECIPES:
            class_count = len(dataset.result["classes"])
            validate_label_smoothing(spec["options"], class_count, model_spec.params_key)

        inputs = {
            split: get_output_file(self.dataset_job, dataset, f"{split}.npz")
            for split in ("train", "validation")
        }
        if "outliers" in model_spec.inputs and (outliers_job := self.outliers_job):
            inputs["outliers"] = self.find_output_file(outliers_job, "train.npz")
        if "interpolations" in model_spec.inputs:
            interpolation_job = self.create_interpolation_job(seed)
            inputs["interpolations"] = self.find_output_file(interpolation_job, "blends.npz")
        if "adversaries" in model_spec.inputs:
            adversaries_job = self.create_adversaries_job(seed)
            inputs["adversaries"] = self.find_output_file(adversaries_job, "images.npz")

        if model_spec.outliers in OUTLIER_RANK_INDICES:
            ranking_job = self.create_ranking_job(seed)
            if ranking := self._store.get(ranking_job):
                row = ranking.result["table"][OUTLIER_RANK_INDICES[model_spec.outliers]]
                spec["outliers"] = dict(row)["set"]
            else:
                inputs["ranking"] = InputFile.create_pending(ranking_job, model_spec.outliers)
        elif model_spec.outliers:
            spec["outliers"] = model_spec.outliers
        name = f"{model_spec.name} bare" if model_spec.wrapper else model_spec.name
        references = [*model_spec.code_references]
        self.training_inputs.add_to_job(model_spec, seed, spec, inputs, references)
        job = create_job(kinds.TRAINING, f"{name} seed={seed}", spec, inputs, *references)
        return replace(job, worker_count=model_spec.worker_count)

    def create_network_job(self, model_spec: ModelSpec, seed: int) -> ModelJob:
        """Return the job that outputs the selected checkpoint, without any wrapper."""
        training_job = self.create_training_job(model_spec, seed)
        if not model_spec.uses_best_checkpoint:
            return training_job
        spec: schemas.BestCheckpointSpec = {**training_job.spec, "checkpoint": "best"}  # type: ignore[typeddict-item]
        file_name = BEST_CHECKPOINT_FILENAME
        if training := self._store.get(training_job):
            spec["reject_class"] = training.result["reject_class"]
            if file_name not in training.record.files:  # the last epoch is the best
                file_name = CHECKPOINT_FILENAME
        inputs = {"best": get_output_file(training_job, training, file_name)}
        return create_job(kinds.BEST_CHECKPOINT, f"best epoch of {training_job.name}", spec, inputs)

    def create_defense_job(self, model_spec: ModelSpec, seed: int) -> ModelJob:
        """Return the job that outputs the final model, including its wrapper if it has one."""
        network_job = self.create_network_job(model_spec, seed)
        wrapper = model_spec.wrapper
        if wrapper is None:
            return network_job
        training_job = self.create_training_job(model_spec, seed)
        description, inputs = self.describe_checkpoint("network", network_job)
        inputs |= training_job.inputs
        spec: schemas.WrappedModelSpec = {
            **training_job.spec,  # type: ignore[typeddict-item]
            "wrapper": {"name": wrapper.name, "options": wrapper.options},
            "threat": describe_threat(self._params),
        }
        references = [wrapper.record.reference, *list_model_references(description)]
        if wrapper.reject_like:
            baseline_spec = self._experiment_spec.get_defense(wrapper.reject_like)
            baseline_job = self.create_defense_job(baseline_spec, seed)
            spec["like"], baseline_inputs = self.describe_checkpoint("like", baseline_job)
            inputs |= baseline_inputs
            references += list_model_references(spec["like"])
        name = f"{model_spec.name} seed={seed}"
        return create_job(kinds.WRAPPED_MODEL, name, spec, inputs, *references)

    def create_surrogate_jobs(self, seed: int) -> dict[str, ModelJob]:
        """Return the jobs of all trained and imported surrogates, by surrogate name."""
        jobs: dict[str, ModelJob] = {
            model_spec.name: self.create_training_job(model_spec, seed, SURROGATE_SEED_OFFSET)
            for model_spec in self._experiment_spec.trained_surrogates
        }
        for name, config in self._params.surrogate.imported.items():
            jobs[name] = self.create_imported_model_job(name, config, is_evaluated=False)
        return jobs

    def create_interpolation_job(self, seed: int) -> Job:
        naive, inputs = self._describe_naive_model(seed)
        count = self._params.interpolate.count
        spec: schemas.InterpolationSpec = {"naive": naive, "count": count, "seed": seed}
        references = list_model_references(naive)
        return create_job(kinds.INTERPOLATION, f"blends seed={seed}", spec, inputs, *references)

    def create_adversaries_job(self, seed: int) -> Job:
        naive, inputs = self._describe_naive_model(seed)
        spec: schemas.AdversariesSpec = {
            "naive": naive,
            "count": self._params.interpolate.count,
            "i_fgs": self._params.interpolate.i_fgs.model_dump(),
            "threat": describe_threat(self._params),
            "seed": seed,
        }
        references = [registry.get_reference("attack", "i-fgs"), *list_model_references(naive)]
        return create_job(kinds.ADVERSARIES, f"I-FGS seed={seed}", spec, inputs, *references)

    def create_ranking_job(self, seed: int) -> Job[schemas.NaiveModelSpec, schemas.TableResult]:
        outliers_job = self.outliers_job
        assert outliers_job is not None
        naive, inputs = self._describe_naive_model(seed)
        inputs["outliers"] = self.find_output_file(outliers_job, "train.npz")
        name, references = f"outlier ranking seed={seed}", list_model_references(naive)
        return create_job(kinds.OUTLIER_RANKING, name, {"naive": naive}, inputs, *references)

    def describe_model(self, role: str, job: ModelJob) -> tuple[schemas.ModelDescription, Inputs]:
        """Return the description and input files from which a worker loads the model of `job`.

        A trained model's checkpoint is the input named `role`. An imported model has no input.
        """
        if not has_kind(job, kinds.IMPORTED_MODEL):
            return self.describe_checkpoint(role, job)
        description = _describe_imported_model(job.spec)
        job_result = self._store.get(job)
        if job_result is None:
            return description, {f"{role} record": InputFile.create_pending(job, RECORD)}
        description["weights_digest"] = job_result.result["weights_digest"]
        description["output_by_label"] = job_result.result["output_by_label"]
        description["reject_class"] = job_result.result["reject_class"]  # may have been inferred
        return description, {}

    def describe_checkpoint(
        self, role: str, job: Job[schemas.TrainingSpec]
    ) -> tuple[schemas.CheckpointDescription, Inputs]:
        description: schemas.CheckpointDescription = {"architecture": job.spec["architecture"]}
        if has_kind(job, kinds.WRAPPED_MODEL):
            description["wrapper"] = job.spec["wrapper"]["name"]
        return description, {role: self.find_output_file(job, CHECKPOINT_FILENAME)}

    def find_output_file(self, job: Job, file_name: str) -> InputFile:
        return get_output_file(job, self._store.get(job), file_name)

    def _describe_naive_model(self, seed: int) -> tuple[schemas.CheckpointDescription, Inputs]:
        """The inputs include the naive network's training images."""
        naive_job = self.create_training_job(self._experiment_spec.naive_model, seed)
        description, inputs = self.describe_checkpoint("naive", naive_job)
        return description, inputs | {"train": naive_job.inputs["train"]}

    def resolve_sources(self, sources: list[str]) -> tuple[Inputs, list[str]]:
        """Return the inputs of the sources that are paths, and the references of the others."""
        paths = {source: resolve_source_path(source) for source in sources}
        references = [
            registry.get_reference("data source", source)
            for source, path in paths.items()
            if not path
        ]
        inputs = {source: self.create_input(path) for source, path in paths.items() if path}
        return inputs, references

    def create_input(self, path: Path) -> InputFile:
        cache_directory = self._store.state_directory / "digests"
        return InputFile(path.resolve(), compute_path_digest(path, cache_directory))


def _describe_source(config: ImportedModelConfig) -> schemas.ImportedModelSource:
    return cast(schemas.ImportedModelSource, config.model_dump(exclude={"preprocessing"}))


def _describe_imported_model(spec: schemas.ImportedModelSpec) -> schemas.ImportedModelDescription:
    fields = {name: value for name, value in spec.items() if name != "class_table"}
    return cast(schemas.ImportedModelDescription, fields)
