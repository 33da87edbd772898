"""The spec entries and the inputs that the evaluation jobs have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.errors import InputError
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.schema import Params
from unmask.jobs.config.threat_spec import EvaluationThreat
from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import InputFile, Job, has_kind
from unmask.jobs.graph.model_jobs import Inputs, ModelJob, ModelJobs, list_model_references
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.tasks import schemas
from unmask.threat_support import RANDOM_TARGETS


@dataclass(frozen=True)
class EvaluatedModel:
    name: str
    seed: int
    job: ModelJob


@dataclass(frozen=True)
class EvaluationInputs:
    """What an experiment's models are evaluated on.

    Attributes:
        experiment_spec: The resolved parameters.
        model_jobs: Creates the jobs of the evaluated models and of the surrogates.
        store: Provides the results of upstream jobs.
        split: The dataset split to evaluate on.
        params: May differ from `experiment_spec.params` in `threat` and `evaluate`.
    """

    experiment_spec: ExperimentSpec
    model_jobs: ModelJobs
    store: JobStore
    split: str
    params: Params

    @property
    def is_test_split(self) -> bool:
        return self.split == "test"

    def count_images(self, limit: int | None = None) -> int:
        """Until the dataset is prepared, this is an estimate from the parameters."""
        if dataset := self.store.get(self.model_jobs.dataset_job):
            split_size = dataset.result["sizes"][self.split]
        else:
            split_size = getattr(self.params.data, self.split)
        counts = split_size, self.params.evaluate.images, limit
        return min(count for count in counts if count is not None)

    def iter_shards(
        self, title: str, limit: int | None = None
    ) -> Iterator[tuple[str, tuple[int, int]]]:
        """Yield the job name and the start and stop index of each shard of the leading images."""
        image_count, shard_size = self.count_images(limit), self.params.evaluate.shard
        split_label = "images" if self.is_test_split else self.split
        for start in range(0, image_count, shard_size):
            stop = min(image_count, start + shard_size)
            yield f"{title} {split_label} {start}-{stop - 1}", (start, stop)

    def count_evidence_images(self) -> int:
        return self.count_images(self.params.evaluate.evidence) if self.is_test_split else 0

    def count_curve_images(self) -> int:
        return self.count_images(self.params.evaluate.curve) if self.is_test_split else 0

    def build_spec(
        self, model: EvaluatedModel, threat: EvaluationThreat, surrogate_names: Sequence[str] = ()
    ) -> tuple[schemas.EvaluationSpec, Inputs]:
        """Return the spec entries and inputs of every job that attacks `model` under `threat`."""
        description, inputs = self.model_jobs.describe_model("model", model.job)
        surrogate_jobs = (
            self.model_jobs.create_surrogate_jobs(model.seed) if surrogate_names else {}
        )
        surrogates = []
        for name in surrogate_names:
            surrogate_description, surrogate_inputs = self.model_jobs.describe_model(
                f"surrogate {name}", surrogate_jobs[name]
            )
            surrogates.append((name, surrogate_description))
            inputs |= surrogate_inputs
        dataset = self.store.get(self.model_jobs.dataset_job)
        needs_sampling = self.is_test_split and dataset and dataset.result["sorted"]
        spec: schemas.EvaluationSpec = {
            "model": description,
            "surrogates": surrogates,
            "threat": self.describe_threat(threat, model.job),
            "seed": model.seed,
            "images": self.count_images() if needs_sampling else None,
        }
        return spec, inputs | self.get_image_inputs(threat, model.job)

    def describe_threat(
        self, threat: EvaluationThreat, model_job: ModelJob | None
    ) -> schemas.EvaluationThreatSpec:
        """Omit the threat model's name and defaults. A target class becomes an output's index."""
        spec: schemas.EvaluationThreatSpec = {"norm": threat.norm, "eps": threat.eps}
        if threat.quantize:
            spec["quantize"] = True
        if threat.targets and (dataset := self.store.get(self.model_jobs.dataset_job)):
            target = threat.get_target_label(dataset.result["classes"])
            if target is not None and model_job and has_kind(model_job, kinds.IMPORTED_MODEL):
                target = self._get_output_index(model_job, target, threat)
            spec["targets"] = RANDOM_TARGETS if target is None else target
        return spec

    def get_image_inputs(self, threat: EvaluationThreat, model_job: ModelJob | None) -> Inputs:
        """Return the images, and the mask if any. Without `model_job`, those of a trained model."""
        if self.is_test_split and model_job and has_kind(model_job, kinds.IMPORTED_MODEL):
            inputs = {"test": model_job.inputs["test"]}  # may have the library's preprocessing
        else:
            inputs = {"test": self.get_dataset_file(self.split)}
        if threat.mask_path:
            inputs["mask"] = self.model_jobs.create_input(threat.mask_path)
        return inputs

    def get_dataset_file(self, split: str) -> InputFile:
        return self.model_jobs.find_output_file(self.model_jobs.dataset_job, f"{split}.npz")

    def _get_output_index(
        self,
        imported_job: Job[schemas.ImportedModelSpec, schemas.ImportedModelResult],
        label: int,
        threat: EvaluationThreat,
    ) -> int:
        imported_model = self.store.get(imported_job)
        if imported_model is None:  # the jobs that evaluate it are pending
            return label
        index = imported_model.result["output_by_label"][label]
        if index < 0:
            raise InputError(
                f"{threat.params_key}.targets: class '{threat.targets}' has no test images, so it "
                f"is not matched to an output of {imported_job.name}"
            )
        return index


def list_references(spec: schemas.EvaluationSpec) -> list[str]:
    """Return the code references that build the model and the surrogates of `spec`."""
    descriptions = [spec["model"], *(description for _, description in spec["surrogates"])]
    return [reference for item in descriptions for reference in list_model_references(item)]
