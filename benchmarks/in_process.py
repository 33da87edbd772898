"""Compute jobs in this process, one after another, with neither Ray nor MLflow."""

import json

from unmask.jobs.execution.compute import compute_job
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.stages import STAGES
from unmask.jobs.results import read_evaluation, summarize_evaluations
from unmask.jobs.workspace import Workspace


def compute_missing_jobs(jobs, store):
    for job in jobs:
        if store.get(job) is None:
            compute_job(job, store, "cpu", lambda _: None)


def compute_stages(experiment):
    """Compute all stages, and return each model's evaluation jobs."""
    for stage in STAGES:
        for jobs in experiment.iter_job_batches(stage):
            compute_missing_jobs(jobs, experiment.store)
    return experiment.evaluation_jobs.list_model_evaluations()


def compute_metrics(experiment):
    evaluations = compute_stages(experiment)
    return summarize_evaluations(
        [read_evaluation(experiment, jobs) for jobs in evaluations], experiment
    ).get_metrics()


def print_metrics():
    print(json.dumps(compute_metrics(Experiment(Workspace.from_cwd()))))


def create_inline_job_runner(store):
    """Return a replacement for `Session.run_jobs`."""

    async def run_jobs(jobs):
        compute_missing_jobs(jobs, store)

    return run_jobs
