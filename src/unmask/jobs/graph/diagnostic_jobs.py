"""Create the jobs of the diagnostics, and those that measure the rejection of outliers."""

from dataclasses import replace
from typing import Any

from unmask import registry
from unmask.diagnostics.result import (
    BLACK_BOX,
    MASKING_CURVES,
    OUTLIER_RANKING,
    OUTLIERS,
    TWO_MOONS,
)
from unmask.errors import InputError
from unmask.jobs.config.evaluation_spec import DiagnosticConfig
from unmask.jobs.config.threat_spec import EvaluationThreat
from unmask.jobs.graph import kinds
from unmask.jobs.graph.evaluation_inputs import EvaluatedModel, EvaluationInputs, list_references
from unmask.jobs.graph.job import Job, create_job
from unmask.jobs.graph.model_jobs import Inputs, list_model_references
from unmask.jobs.tasks import schemas

type RejectionJob = Job[schemas.RejectionSpec, schemas.RejectionResult]
type DiagnosticJob = Job[schemas.DiagnosticSpec, schemas.DiagnosticResult]
type TableJob = Job[Any, schemas.TableResult]


class DiagnosticJobBuilder:
    def __init__(self, inputs: EvaluationInputs, threat: EvaluationThreat) -> None:
        self._inputs = inputs
        self._threat = threat
        self._model_jobs = inputs.model_jobs
        self._configs = {config.name: config for config in inputs.experiment_spec.diagnostics}

    def list_shared_jobs(self) -> list[Job]:
        """Return the jobs that run before the per-model ones: black-box examples and two moons."""
        jobs: list[Job] = []
        if config := self._configs.get(BLACK_BOX):
            seeds = self._inputs.params.seeds
            jobs = [self._create_black_box_source_job(config, seed) for seed in seeds]
        return jobs + self.list_standalone_jobs(TWO_MOONS)

    def list_standalone_jobs(self, name: str) -> list[TableJob]:
        """Return one job per seed for a diagnostic that uses none of the evaluated models."""
        if name not in self._configs:
            return []
        seeds = self._inputs.params.seeds
        if name == TWO_MOONS:
            references = (
                registry.get_reference("recipe", "dustbin"),
                registry.get_reference("architecture", "mlp"),
            )
            return [
                create_job(kinds.TWO_MOONS, f"{name} seed={seed}", {"seed": seed}, {}, *references)
                for seed in seeds
            ]
        if name == OUTLIER_RANKING:
            return [self._model_jobs.create_ranking_job(seed) for seed in seeds]
        return []

    def create_model_jobs(self, model: EvaluatedModel) -> dict[str, DiagnosticJob]:
        """Return the job of each diagnostic that runs on `model`, by the diagnostic's name."""
        return {
            name: self._create_diagnostic_job(config, model)
            for name, config in self._configs.items()
            if model.name in config.models and name not in (MASKING_CURVES, OUTLIERS)
        }

    def create_rejection_job(self, model: EvaluatedModel, may_reject: bool) -> RejectionJob | None:
        is_requested = OUTLIERS in self._configs and model.name in self._configs[OUTLIERS].models
        if not (self._inputs.is_test_split and (is_requested or may_reject)):
            return None
        if not (outlier_inputs := self._get_test_outlier_inputs()):
            return None
        self._check_uses_shared_test_set(OUTLIERS, model)
        description, inputs = self._model_jobs.describe_model("model", model.job)
        inputs |= outlier_inputs | {"test": self._inputs.get_dataset_file("test")}
        spec: schemas.RejectionSpec = {"model": description, "seed": model.seed}
        references = [registry.DIAGNOSTICS[OUTLIERS].reference, *list_model_references(description)]
        name = f"outliers {model.name} seed={model.seed}"
        return create_job(kinds.REJECTION, name, spec, inputs, *references)

    def _create_black_box_source_job(self, config: DiagnosticConfig, seed: int) -> DiagnosticJob:
        """Return the job that attacks the source model and saves the examples for all others."""
        (source_name,) = config.surrogates
        source_job = self._model_jobs.create_surrogate_jobs(seed)[source_name]
        source = EvaluatedModel(f"its source {source_name}", seed, source_job)
        job = self._create_base_job(config, source, example_limit=0)
        return replace(job, spec={**job.spec, "shares_examples": True})

    def _create_diagnostic_job(
        self, config: DiagnosticConfig, model: EvaluatedModel
    ) -> DiagnosticJob:
        job = self._create_base_job(config, model, self._inputs.count_evidence_images())
        shared_inputs = {}
        if config.name == "feature-space":
            shared_inputs = self._get_test_outlier_inputs()
        elif config.name == BLACK_BOX:
            source_job = self._create_black_box_source_job(config, model.seed)
            shared_inputs["examples"] = self._model_jobs.find_output_file(
                source_job, "examples.npz"
            )
        if shared_inputs:
            self._check_uses_shared_test_set(config.name, model)
        return replace(job, inputs=job.inputs | shared_inputs)

    def _create_base_job(
        self, config: DiagnosticConfig, model: EvaluatedModel, example_limit: int
    ) -> DiagnosticJob:
        common_spec, inputs = self._inputs.build_spec(model, self._threat, config.surrogates)
        spec: schemas.DiagnosticSpec = {
            **common_spec,  # type: ignore[typeddict-item]
            "diagnostic": config.name,
            "options": config.options,
            "count": self._inputs.count_images(config.image_count),
        }
        if example_limit:
            spec["example_stop"] = min(example_limit, spec["count"])
        references = [registry.DIAGNOSTICS[config.name].reference, *list_references(spec)]
        references += [attack.reference for attack in registry.ATTACKS.values()]  # loaded by name
        name = f"{config.name} of {model.name} seed={model.seed}"
        return create_job(kinds.DIAGNOSTIC, name, spec, inputs, *references)

    def _get_test_outlier_inputs(self) -> Inputs:
        has_test_outliers = any(config.test for config in self._inputs.params.outliers.values())
        if has_test_outliers and (outliers_job := self._model_jobs.outliers_job):
            return {"outliers": self._model_jobs.find_output_file(outliers_job, "test.npz")}
        return {}

    def _check_uses_shared_test_set(self, diagnostic: str, model: EvaluatedModel) -> None:
        """Outliers and black-box examples are generated once, with the dataset's preprocessing."""
        shared_file = self._inputs.get_dataset_file("test")
        if model.job.inputs.get("test", shared_file).digest != shared_file.digest:
            raise InputError(
                f"evaluate.imported.{model.name}: {diagnostic} requires the shared test images, "
                "but this model uses its library's transform; set its preprocessing to data"
            )
