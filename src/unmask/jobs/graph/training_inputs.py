"""The jobs and input files for extra training images and initial weights."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

from unmask import registry
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.model_spec import ModelSpec
from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import InputFile, Job, create_job
from unmask.jobs.tasks import schemas
from unmask.models import CHECKPOINT_FILENAME

if TYPE_CHECKING:
    from unmask.jobs.graph.model_jobs import ModelJobs


class TrainingInputs:
    def __init__(self, model_jobs: ModelJobs, experiment_spec: ExperimentSpec) -> None:
        self._model_jobs, self._experiment_spec = model_jobs, experiment_spec

    @cached_property
    def _extra_source_job(self) -> Job | None:
        """`extra_job` without its inputs from the dataset's job, so it can be cached."""
        config = self._experiment_spec.params.extra
        if config is None:
            return None
        inputs, references = self._model_jobs.resolve_sources([config.source])
        spec = cast(schemas.ExtraImagesSpec, config.model_dump())
        return create_job(kinds.EXTRA_IMAGES, "extra", spec, inputs, *references)

    @property
    def extra_job(self) -> Job | None:
        job = self._extra_source_job
        if job is None:
            return None
        splits = {f"{split} split": self._find_split(split) for split in ("validation", "test")}
        return replace(job, inputs=job.inputs | splits)

    def create_weights_check_jobs(self) -> list[Job]:
        """Return jobs that load each distinct pair of a network and its initial weights."""
        jobs = {}
        for model in self._experiment_spec.trained_models:
            if model.initial_weights is None:
                continue
            setup = model.training_spec
            spec: schemas.InitialWeightsSpec = {
                "architecture": setup["architecture"],
                "network": setup["network"],
                "weights_entry": setup.get("weights_entry"),
                "rejects": model.has_dustbin,
            }
            inputs = {
                "test": self._find_split("test"),
                "initial weights": self._model_jobs.create_input(model.initial_weights),
            }
            reference = registry.get_reference("architecture", setup["architecture"])
            name = f"weights {model.initial_weights.name}"
            job = create_job(kinds.WEIGHTS_CHECK, name, spec, inputs, reference)
            jobs[job.key] = job
        return list(jobs.values())

    def add_to_job(
        self,
        model: ModelSpec,
        seed: int,
        spec: schemas.TrainingSpec,
        inputs: dict[str, InputFile],
        references: list[str],
    ) -> None:
        """Extend the spec, inputs and code references of the training job of `model`, in place."""
        if model.initial_weights:
            inputs["initial weights"] = self._model_jobs.create_input(model.initial_weights)
        if model.uses_extra_images and (extra_job := self.extra_job):
            inputs["extra"] = self._model_jobs.find_output_file(extra_job, "extra.npz")
            if extra_job.spec["pseudo_label"]:
                naive_model = self._experiment_spec.naive_model
                naive_job = self._model_jobs.create_training_job(naive_model, seed)
                architecture = naive_job.spec["architecture"]
                spec["labeler"] = {"architecture": architecture}
                inputs["labeler"] = self._model_jobs.find_output_file(
                    naive_job, CHECKPOINT_FILENAME
                )
                references.append(registry.get_reference("architecture", architecture))

    def _find_split(self, split: str) -> InputFile:
        return self._model_jobs.find_output_file(self._model_jobs.dataset_job, f"{split}.npz")
