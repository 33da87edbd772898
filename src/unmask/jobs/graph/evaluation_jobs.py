"""List the jobs that evaluate each model at each seed, and their order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.schema import Params
from unmask.jobs.graph.diagnostic_jobs import (
    DiagnosticJob,
    DiagnosticJobBuilder,
    RejectionJob,
    TableJob,
)
from unmask.jobs.graph.evaluation_inputs import EvaluatedModel, EvaluationInputs
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.model_jobs import ModelJob, ModelJobs
from unmask.jobs.graph.threat_jobs import ThreatJobBuilder, ThreatJobs, list_threat_check_jobs
from unmask.jobs.store.job_store import JobStore

BATCH_COUNT = 3  # attacks; minimum distances; evidence


@dataclass(frozen=True)
class ModelEvaluationJobs(ThreatJobs):
    """The jobs that produce and evaluate one model at one seed.

    The inherited fields are those of the training threat model.
    """

    name: str
    seed: int
    model_job: ModelJob
    rejection_job: RejectionJob | None
    diagnostic_jobs: dict[str, DiagnosticJob]
    threat_jobs: dict[str, ThreatJobs]  # by the name in `evaluate.threats`

    @property
    def job_batches(self) -> tuple[list[Job], list[Job], list[Job]]:
        batches = super().job_batches
        batches[0].extend(filter(None, [self.rejection_job, *self.diagnostic_jobs.values()]))
        for threat_jobs in self.threat_jobs.values():
            for batch, jobs in zip(batches, threat_jobs.job_batches, strict=True):
                batch.extend(jobs)
        return batches

    @property
    def jobs(self) -> list[Job]:
        """All evaluation jobs, which excludes `model_job`."""
        return [job for batch in self.job_batches for job in batch]


def iter_evaluation_batches(
    list_evaluations: Callable[[], Sequence[ModelEvaluationJobs]],
) -> Iterator[list[Job]]:
    """Yield batches of independent jobs. Store a batch's results before requesting the next."""
    evaluations = list_evaluations()
    for index in range(BATCH_COUNT):
        batch = [job for jobs in evaluations for job in jobs.job_batches[index]]
        if index and any(job.awaited_job for job in batch):
            evaluations = list_evaluations()
            batch = [job for jobs in evaluations for job in jobs.job_batches[index]]
        yield batch


class EvaluationJobs:
    """Creates an experiment's evaluation jobs.

    Only the test split gets `evaluate.threats`, minimum distances and evidence.

    Args:
        experiment_spec: The resolved parameters.
        model_jobs: Creates the jobs of the evaluated models and of the surrogates.
        store: Provides the results of upstream jobs.
        split: The dataset split to evaluate on.
        params: Overrides `experiment_spec.params`, for another threat model or image count.
    """

    def __init__(
        self,
        experiment_spec: ExperimentSpec,
        model_jobs: ModelJobs,
        store: JobStore,
        split: str = "test",
        params: Params | None = None,
    ) -> None:
        params = params or experiment_spec.params
        self._inputs = EvaluationInputs(experiment_spec, model_jobs, store, split, params)
        self._training_threat, *threats = experiment_spec.resolve_threats(params)
        self._threats = threats if self._inputs.is_test_split else []
        self._diagnostics = DiagnosticJobBuilder(self._inputs, self._training_threat)

    def list_model_evaluations(self) -> list[ModelEvaluationJobs]:
        model_jobs, params = self._inputs.model_jobs, self._inputs.params
        evaluations = []
        for model_spec in self._inputs.experiment_spec.defenses:
            may_reject = model_spec.has_dustbin or model_spec.is_detector
            for seed in params.seeds:
                job = model_jobs.create_defense_job(model_spec, seed)
                model = EvaluatedModel(model_spec.name, seed, job)
                evaluations.append(self._create_model_evaluation(model, may_reject))
        for name, config in params.evaluate.imported.items():
            job = model_jobs.create_imported_model_job(name, config, is_evaluated=True)
            may_reject = config.reject_class is not None
            for seed in params.seeds:
                model = EvaluatedModel(name, seed, job)
                evaluations.append(self._create_model_evaluation(model, may_reject))
        return evaluations

    def iter_model_job_batches(self) -> Iterator[list[Job]]:
        return iter_evaluation_batches(self.list_model_evaluations)

    def list_threat_check_jobs(self) -> list[Job]:
        return list_threat_check_jobs(self._inputs, self._threats)

    def list_shared_jobs(self) -> list[Job]:
        return self._diagnostics.list_shared_jobs()

    def list_standalone_jobs(self, name: str) -> list[TableJob]:
        return self._diagnostics.list_standalone_jobs(name)

    def _create_model_evaluation(
        self, model: EvaluatedModel, may_reject: bool
    ) -> ModelEvaluationJobs:
        """`may_reject` follows from the parameters. The result of the model's job overrides it."""
        if model_result := self._inputs.store.get(model.job):
            may_reject = model_result.result["reject_class"] is not None
        diagnostic_jobs = self._diagnostics.create_model_jobs(model)
        builder = ThreatJobBuilder(self._inputs, model, self._training_threat)
        return ModelEvaluationJobs(
            **vars(builder.build_jobs(diagnostic_jobs)),
            name=model.name,
            seed=model.seed,
            model_job=model.job,
            rejection_job=self._diagnostics.create_rejection_job(model, may_reject),
            diagnostic_jobs=diagnostic_jobs,
            threat_jobs={
                str(threat.name): ThreatJobBuilder(self._inputs, model, threat).build_jobs({})
                for threat in self._threats
                if threat.applies_to(model.name)
            },
        )
