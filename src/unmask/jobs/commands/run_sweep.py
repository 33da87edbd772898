"""`unmask sweep`: run the sweep of params.yaml, then store, log and print its summary."""

from dataclasses import replace
from functools import partial

from unmask.errors import InputError, UnmaskError
from unmask.jobs.config.schema import ValueRange
from unmask.jobs.execution.cluster import set_ray_environment
from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs
from unmask.jobs.report_builder import build_run_report, format_params
from unmask.jobs.results import read_evaluation, summarize_evaluations
from unmask.jobs.session import Session, open_session
from unmask.jobs.store.manifest import ManagedDirectory
from unmask.jobs.store.records import JobResult
from unmask.jobs.sweep.controller import SweepController
from unmask.jobs.sweep.outputs import export_sweep, log_sweep, store_sweep_summary
from unmask.jobs.sweep.params_update import apply_trial_params
from unmask.jobs.sweep.ranking import summarize_trial
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.tracking.model_metrics import average_metrics
from unmask.jobs.workspace import SWEEP_FILES
from unmask.reporting.formatting import format_threat, sanitize_file_name
from unmask.reporting.sweep_summary import SweepSummary, print_sweep_summary


def run_sweep(apply: bool, name: str | None = None) -> None:
    if name is not None and (not name or name != sanitize_file_name(name)):
        raise InputError(f"--name '{name}' must consist of letters, digits, '-', '_' and '.'")
    with open_session("sweep") as session:
        experiment, console = session.experiment, session.console
        workspace = experiment.workspace
        space = SearchSpace(experiment)
        if name:
            output_path = workspace.sweep_results_directory / name
            ManagedDirectory(workspace, output_path).check_can_write(SWEEP_FILES)
        session.max_worker_count = space.validate_and_get_max_workers()
        # Import Ray before the tracker's thread imports MLflow, since they share dependencies.
        set_ray_environment()
        from unmask.jobs.sweep.tuner import run_search

        controller = SweepController(experiment, space, session.run_jobs, session.tracker)
        console.print(f"sweep: {space.trial_count} trial(s) of {space.defense}")
        test_jobs = session.run_until_complete(controller.run(partial(run_search, session)))
        job_result, summary = _summarize_and_store(session, space, controller, test_jobs)
        directory = export_sweep(job_result, workspace, name, console.print)
        log_sweep(job_result, directory.name, session.tracker)
        print_sweep_summary(summary, console)
        console.print(f"\nThe report is results/sweep/{directory.name}/report.html")
        if summary.test_summary is None:
            if apply:
                raise UnmaskError("--apply: the sweep has no winner, so params.yaml is unchanged")
        elif apply:
            apply_trial_params(summary.trials[0].params, space, experiment)
            console.print("The best trial's parameters are now in params.yaml.")
        else:
            console.print("To write the best trial into params.yaml: unmask sweep --apply")
    error_messages = [trial.error_message for trial in summary.trials if trial.error_message]
    if error_messages:
        raise UnmaskError(
            f"{len(error_messages)} trial(s) failed; the first was {error_messages[0]}"
        )


def _summarize_and_store(
    session: Session,
    space: SearchSpace,
    controller: SweepController,
    test_jobs: list[ModelEvaluationJobs],
) -> tuple[JobResult, SweepSummary]:
    """`test_jobs` evaluate the winner on the test split, per seed. After a tie there are none."""
    ranking = controller.rank_trials()
    best_trial = ranking.ranked_trials[0]
    unranked_trials = [trial for trial in controller.trials if not trial.is_ranked]
    assert best_trial.jobs is not None
    best_experiment = best_trial.jobs.experiment
    evaluations = [read_evaluation(best_experiment, jobs) for jobs in test_jobs]
    dimensions = {}
    for dimension in space.dimensions:
        values = dimension.values
        dimensions[dimension.name] = (
            values.model_dump() if isinstance(values, ValueRange) else values
        )
    trials = [*ranking.ranked_trials, *unranked_trials]
    worst_case = ranking.get_worst_cases(best_trial)[0]
    summary = SweepSummary(
        defense=space.defense,
        objective=space.settings.objective,
        search_method=space.search_method,
        dimensions=dimensions,
        image_count=len(worst_case),
        trials=[summarize_trial(trial, ranking) for trial in trials],
        test_summary=None,
        job_keys=sorted(controller.runner.used_job_keys),
        best_count=len(ranking.best_trials),
        threat_label=format_threat(worst_case.norm, worst_case.eps, worst_case.threat_qualifiers),
    )
    if not test_jobs:
        return store_sweep_summary(summary, None, session.store), summary
    test_summary = summarize_evaluations(evaluations, best_experiment)
    test_metrics = average_metrics([evaluation.worst_case for evaluation in evaluations])
    summary = replace(summary, test_summary=test_summary, test_metrics=test_metrics)
    report = replace(
        build_run_report(best_experiment, test_jobs, evaluations, test_summary),
        heading=f"Sweep of {space.defense}",
        command="unmask init DIR && cd DIR && unmask sweep",
        parameters=format_params(session.experiment.params),
    )
    return store_sweep_summary(summary, report, session.store), summary
