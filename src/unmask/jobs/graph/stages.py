"""The pipeline's stages: their order, their dependencies and their jobs. dvc.yaml must agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING

from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import Job, has_kind

if TYPE_CHECKING:
    from unmask.jobs.graph.experiment import Experiment

# The jobs of a batch are independent, and their keys depend on the results of earlier batches.
type JobBatches = Iterator[list[Job]]


@dataclass(frozen=True)
class StageNode:
    iter_job_batches: Callable[[Experiment], JobBatches]
    upstream: tuple[str, ...] = ()  # the stages whose outputs it depends on in dvc.yaml
    trains_models: bool = False


def iter_data_batches(experiment: Experiment) -> JobBatches:
    yield [experiment.model_jobs.dataset_job]
    jobs = experiment.model_jobs.outliers_job, experiment.model_jobs.training_inputs.extra_job
    yield [job for job in jobs if job]


def _iter_prepare_batches(experiment: Experiment) -> JobBatches:
    model_jobs, params = experiment.model_jobs, experiment.params
    yield from iter_data_batches(experiment)
    imported = [(name, config, True) for name, config in params.evaluate.imported.items()]
    for name, config in params.surrogate.imported.items():
        imported.append((f"surrogate {name}", config, False))
    yield [job for job in starmap(model_jobs.create_library_model_job, imported) if job]
    imported_jobs = starmap(model_jobs.create_imported_model_job, imported)
    yield [
        *imported_jobs,
        *model_jobs.create_architecture_check_jobs(),
        *model_jobs.training_inputs.create_weights_check_jobs(),
    ]
    yield experiment.evaluation_jobs.list_threat_check_jobs()


def _iter_interpolate_batches(experiment: Experiment) -> JobBatches:
    model_jobs, spec, seeds = experiment.model_jobs, experiment.spec, experiment.params.seeds
    if not spec.needs_naive_model:
        return
    yield [model_jobs.create_training_job(spec.naive_model, seed) for seed in seeds]
    jobs: list[Job] = []
    if spec.needs_input("interpolations"):
        jobs += map(model_jobs.create_interpolation_job, seeds)
    if spec.needs_input("adversaries"):
        jobs += map(model_jobs.create_adversaries_job, seeds)
    if spec.needs_outlier_ranking:
        jobs += map(model_jobs.create_ranking_job, seeds)
    yield jobs


def _iter_surrogate_batches(experiment: Experiment) -> JobBatches:
    yield [
        job
        for seed in experiment.params.seeds
        for job in experiment.model_jobs.create_surrogate_jobs(seed).values()
        if has_kind(job, kinds.TRAINING)
    ]


def _iter_defend_batches(experiment: Experiment) -> JobBatches:
    model_jobs, seeds = experiment.model_jobs, experiment.params.seeds
    pairs = [(defense, seed) for defense in experiment.spec.defenses for seed in seeds]
    yield list(starmap(model_jobs.create_training_job, pairs))
    yield [
        model_jobs.create_network_job(defense, seed)
        for defense, seed in pairs
        if defense.uses_best_checkpoint
    ]
    # A `reject_like` threshold depends on another model's wrapper, so it comes last.
    for is_dependent in (False, True):
        yield [
            model_jobs.create_defense_job(defense, seed)
            for defense, seed in pairs
            if defense.wrapper and bool(defense.wrapper.reject_like) == is_dependent
        ]


def _iter_evaluate_batches(experiment: Experiment) -> JobBatches:
    yield experiment.evaluation_jobs.list_shared_jobs()
    yield from experiment.evaluation_jobs.iter_model_job_batches()


# In the order in which DVC runs them.
STAGE_GRAPH = {
    "prepare": StageNode(_iter_prepare_batches),
    "interpolate": StageNode(_iter_interpolate_batches, ("prepare",), trains_models=True),
    "surrogate": StageNode(_iter_surrogate_batches, ("prepare",), trains_models=True),
    "defend": StageNode(_iter_defend_batches, ("prepare", "interpolate"), trains_models=True),
    "evaluate": StageNode(_iter_evaluate_batches, ("prepare", "surrogate", "defend")),
}
STAGES = tuple(STAGE_GRAPH)
