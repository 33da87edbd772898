"""`unmask plan`: list the missing jobs, and estimate their runtime."""

import math
from collections.abc import Iterator

from rich.text import Text

from unmask import registry
from unmask.jobs.config.model_spec import REJECT_CLASS_INPUTS
from unmask.jobs.execution.gpu_sharing import get_setup_digest
from unmask.jobs.graph import kinds
from unmask.jobs.graph.dry_run import iter_planned_jobs
from unmask.jobs.graph.job import Job, create_job
from unmask.jobs.graph.stages import STAGES
from unmask.jobs.session import Session, open_session
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.sweep.trial import TrialJobs
from unmask.jobs.tasks.schemas import TrainingSpec
from unmask.models import CHECKPOINT_FILENAME
from unmask.reporting.tables import create_table, create_wide_console

# Model passes per image. The audit needs more under gradient masking, and AutoAttack more with
# a higher robust accuracy.
AUDIT_PASSES = 150
THOROUGH_PASSES = 5000
DEFAULT_ATTACK_STEPS = 200  # for an attack without a `steps` option
DISTANCE_PASSES = 500


def print_plan(is_sweep: bool) -> None:
    with open_session("plan", is_logged=False) as session:
        for batch in session.experiment.iter_data_job_batches():
            session.run_until_complete(session.run_jobs(batch))
        if not is_sweep:
            session.resolve_upgrade()
        sweep_jobs = _iter_sweep_jobs(session) if is_sweep else None
        planned_jobs = list(iter_planned_jobs(session.experiment, sweep_jobs))
        missing = [planned for planned in planned_jobs if not planned.is_stored]
        console = create_wide_console(session.console)
        if not missing:
            console.print(f"All {len(planned_jobs)} jobs are in the store.")
            return

        missing_jobs = [planned.job for planned in missing]
        all_jobs = [planned.job for planned in planned_jobs]
        estimator = RuntimeEstimator(session, all_jobs, missing_jobs)
        table = create_table([], "Stage", "Job")
        table.add_column("Time", justify="right")
        durations_by_stage: dict[str, list[float]] = {}  # one duration per worker of each job
        for planned in missing:
            seconds = estimator.estimate_seconds(planned.job)
            duration = _format_duration(seconds) if seconds else "–"
            table.add_row(planned.stage, Text(planned.job.name), duration)
            durations = durations_by_stage.setdefault(planned.stage, [])
            durations += [seconds] * planned.job.worker_count
        total_seconds = sum(
            max(*durations, sum(durations) / session.slot_count)
            for durations in durations_by_stage.values()
        )

        console.print("", table, "", sep="\n")
        summary = f"{len(missing)} of {len(planned_jobs)} jobs would run"
        if total_seconds:
            summary += f", {session.slot_count} at a time: about {_format_duration(total_seconds)}"
        console.print(f"{summary}.")
        if is_sweep:
            console.print("This excludes the finalists' audits and the best trial's test.")
        elif not all(map(estimator.estimate_seconds, missing_jobs)):
            console.print("Jobs with a dash are not in that estimate.")


class RuntimeEstimator:
    """Times a few steps of each distinct training setup on the workers, and extrapolates."""

    def __init__(self, session: Session, all_jobs: list[Job], missing_jobs: list[Job]) -> None:
        store = session.store
        self._experiment = session.experiment
        self._dataset = store.require_result(self._experiment.model_jobs.dataset_job)
        self._representative_jobs: dict[str, Job] = {}  # by digest of the training setup
        checkpoint_kinds = kinds.TRAINING, kinds.BEST_CHECKPOINT, kinds.WRAPPED_MODEL
        self._jobs_by_checkpoint_digest = {
            self._experiment.model_jobs.find_output_file(job, CHECKPOINT_FILENAME).digest: job
            for job in all_jobs
            if any(job.kind == kind.name for kind in checkpoint_kinds)
        }
        model_jobs = filter(None, map(self._find_model_job, missing_jobs))
        timing_jobs = [self._create_timing_job(job) for job in model_jobs]
        try:
            session.run_until_complete(session.run_jobs(timing_jobs))
            self._timings = {job.key: store.require_result(job).result for job in timing_jobs}
        finally:
            for job_result in filter(None, map(store.get, timing_jobs)):
                store.remove(job_result.key)  # timings are valid only on this machine

    def estimate_seconds(self, job: Job) -> float:
        """Return 0 if no timing applies to `job`."""
        model_job = self._find_model_job(job)
        if model_job is None:
            return 0
        timing = self._timings[self._create_timing_job(model_job).key]
        spec = job.spec
        if job.kind == "train":
            image_count = self._dataset.result["sizes"]["train"] + self._count_reject_images(job)
            epochs = spec["train"]["epochs"]
            return float(timing["seconds_per_image"] * image_count * epochs / job.worker_count)
        start, stop = spec["shard"]
        if job.kind == "attack":
            pass_count = 2 * spec["options"].get("steps", DEFAULT_ATTACK_STEPS)
        elif job.kind == "distance":
            pass_count = DISTANCE_PASSES
        elif job.kind == "evidence":
            pass_count = 2
        else:
            pass_count = AUDIT_PASSES + (THOROUGH_PASSES if spec["thorough"] else 0)
        return float(timing["seconds_per_pass"] * pass_count * (stop - start))

    def _find_model_job(self, job: Job) -> Job | None:
        """Return the job of the model whose speed determines the runtime of `job`."""
        if job.kind in ("audit", "attack", "distance", "evidence") and "model" in job.inputs:
            return self._jobs_by_checkpoint_digest[job.inputs["model"].digest]
        return job if job.kind == "train" else None

    def _count_reject_images(self, job: Job) -> int:
        params = self._experiment.params
        counts = dict.fromkeys(REJECT_CLASS_INPUTS, params.interpolate.count)
        counts["outliers"] = sum(config.train for config in params.outliers.values())
        return sum(count for name, count in counts.items() if name in job.inputs)

    def _create_timing_job(self, model_job: Job) -> Job:
        job = self._representative_jobs.setdefault(get_setup_digest(model_job), model_job)
        spec: TrainingSpec = job.spec.copy()
        spec.pop("outliers", None)
        inputs = dict.fromkeys(("train", *REJECT_CLASS_INPUTS), self._dataset.get_file("train.npz"))
        recipe = registry.get_reference("recipe", spec["recipe"])
        architecture = registry.get_reference("architecture", spec["architecture"])
        return create_job(kinds.TIMING, f"timing of {job.name}", spec, inputs, recipe, architecture)


def _iter_sweep_jobs(session: Session) -> Iterator[tuple[str, Job]]:
    """Optuna's later suggestions depend on results, so random samples approximate them."""
    from unmask.jobs.sweep.search import iter_variants  # importing Ray Tune takes seconds

    experiment = session.experiment
    space = SearchSpace(experiment)
    session.max_worker_count = space.validate_and_get_max_workers()
    for config in iter_variants(space):
        trial = TrialJobs(*space.build_experiment(space.round_config(config)), experiment.params)
        batches = [list(trial.experiment.iter_jobs(stage)) for stage in STAGES[:-1]]
        for evaluation in trial.list_evaluation_jobs("validation", False):
            batches.append(evaluation.jobs)
        yield from (("sweep", job) for batch in batches for job in batch)


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{math.ceil(seconds)} s"
