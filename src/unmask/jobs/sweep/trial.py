"""The state of one trial of a sweep, and the jobs that train and evaluate its models."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from unmask.evaluation.metrics import RobustnessMetrics
from unmask.jobs.config.model_spec import ModelSpec, describe_threat
from unmask.jobs.config.schema import Params
from unmask.jobs.graph import kinds
from unmask.jobs.graph.evaluation_jobs import EvaluationJobs, ModelEvaluationJobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job, create_job
from unmask.jobs.sweep.search_space import TrialParams
from unmask.jobs.tasks import schemas
from unmask.reporting.summary import ModelEvaluation

RUNGS, FULL_PROGRESS = (25, 50), 100  # in percent of a trial's epochs


@dataclass(frozen=True)
class TrialJobs:
    experiment: Experiment
    model_spec: ModelSpec
    base_params: Params  # as in params.yaml; every trial is evaluated under their threat model

    @property
    def epoch_count(self) -> int:
        return int(self.model_spec.training_spec["train"]["epochs"])

    def list_rungs(self) -> dict[int, int]:
        """Map each rung to its epoch count. A short training has fewer rungs."""
        rungs: dict[int, int] = {}
        for rung in RUNGS:
            epochs = max(1, self.epoch_count * rung // FULL_PROGRESS)
            if epochs < self.epoch_count and epochs not in rungs.values():
                rungs[rung] = epochs
        return rungs

    def iter_job_batches(self, *stages: str) -> Iterator[list[Job]]:
        for stage in stages:
            yield from self.experiment.iter_job_batches(stage)

    def list_training_jobs(self) -> list[Job[schemas.TrainingSpec]]:
        return [
            self.experiment.model_jobs.create_training_job(self.model_spec, seed)
            for seed in self.base_params.seeds
        ]

    def list_intermediate_audit_jobs(self, epochs: int) -> list[Job[Any, schemas.AuditResult]]:
        """Return a job for each seed that trains for `epochs` epochs and audits the result."""
        options: schemas.IntermediateAuditOptions = {
            "epochs": epochs,
            "images": self.base_params.sweep.images,
            "threat": describe_threat(self.base_params),
        }
        jobs = []
        for training_job in self.list_training_jobs():
            job = create_job(
                kinds.INTERMEDIATE_AUDIT,
                f"{training_job.name} up to epoch {epochs}",
                {**training_job.spec, "glance": options},
                training_job.inputs,
                *self.model_spec.code_references,
            )
            jobs.append(
                replace(job, worker_count=training_job.worker_count, resume_key=training_job.key)
            )
        return jobs

    def is_evaluation_stored(self) -> bool:
        evaluations = self.list_evaluation_jobs("validation", thorough=False)
        return all(self.experiment.store.get(job) for jobs in evaluations for job in jobs.jobs)

    def list_evaluation_jobs(self, split: str, thorough: bool) -> list[ModelEvaluationJobs]:
        """Return the jobs that evaluate the trial's model on `split`, grouped by seed."""
        experiment, base_params = self.experiment, self.base_params
        image_count = base_params.evaluate.images if split == "test" else base_params.sweep.images
        evaluate = experiment.params.evaluate.model_copy(
            update={"images": image_count, "thorough": thorough}
        )
        params = experiment.params.model_copy(
            update={"threat": base_params.threat, "evaluate": evaluate}
        )
        evaluation_jobs = EvaluationJobs(
            experiment.spec, experiment.model_jobs, experiment.store, split, params
        )
        return [
            jobs
            for jobs in evaluation_jobs.list_model_evaluations()
            if jobs.name == self.model_spec.name
        ]


@dataclass
class SweepTrial:
    name: str
    params: TrialParams
    key: str = ""  # the same in every sweep that has this trial
    model_params: dict[str, Any] = field(default_factory=dict)  # all hyperparameters
    job_keys: set[str] = field(default_factory=set)  # of its own training and evaluation jobs
    jobs: TrialJobs | None = None
    # The validation results for each seed, by the key of its model's job.
    quick_evaluations: dict[str, ModelEvaluation] = field(default_factory=dict)
    thorough_evaluations: dict[str, ModelEvaluation] = field(default_factory=dict)
    last_rung_epoch: int | None = None
    error_message: str | None = None

    @property
    def is_ranked(self) -> bool:
        return bool(self.quick_evaluations) and self.error_message is None

    @property
    def quick_worst_cases(self) -> list[RobustnessMetrics]:
        return [evaluation.worst_case for evaluation in self.quick_evaluations.values()]
