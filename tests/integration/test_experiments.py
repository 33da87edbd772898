"""Sweeps and DVC's experiments, by the real commands. The tests share a workspace, in order."""

import csv
import json
import re
import shutil

import pytest
from conftest import ROOT
from helpers.browser import needs_chromium, open_browser_page, render_page

from benchmarks.commands import (
    BIN_DIRECTORY,
    create_workspace,
    load_mlflow_runs,
    parse_finished_jobs,
    read_metrics,
    set_params,
    start_command,
    wait_for_output,
)
from benchmarks.servers import can_mount, find_free_port, run_ray_cluster, run_server, wait_until

METRIC_NAMES = ("clean_accuracy", "pgd_accuracy", "robust_accuracy", "masking_gap")
AUTHOR = {
    f"GIT_{role}_{field}": "t" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return create_workspace(
        tmp_path_factory.mktemp("experiments") / "work",
        threat__eps=0.1,
        data={"source": "mnist-5k", "train": 2500, "validation": 80, "test": 40},
        outliers={},
        model={"architecture": "mlp", "options": {"width": 32}},
        train__epochs=3,
        surrogate__beta=[],
        defend={"mask-at": {"eta": 4, "delta": 0.5}},
        evaluate={"curve": 0, "evidence": 0, "attacks": {"pgd": {"steps": 5}}},
        sweep={"space": {"eta": [4, 6], "delta": [0, 0.5]}, "finalists": 1},
        run__cpus_per_job=2,
    )


@pytest.fixture(scope="module")
def run_shell(workspace, one_ray):
    def run(command, status=0, directory=workspace):
        return wait_for_output(
            start_command(directory, "sh", "-c", command, **AUTHOR, **one_ray), status
        )

    return run


def read_experiment_accuracies(run_shell):
    rows = csv.DictReader(run_shell("dvc exp show --csv").splitlines())
    return {row["Experiment"]: float(row["mask-at.robust_accuracy"] or "nan") for row in rows}


def test_plan_lists_exactly_the_jobs_that_run(run_shell):
    plan = run_shell("unmask plan")
    assert re.search(r"3 of 4 jobs would run, 1 at a time: about \d+ s", plan)
    planned_jobs = re.findall(r"^(?:defend|evaluate) +(.*?) +\d+ s$", plan, re.MULTILINE)
    assert parse_finished_jobs(run_shell("dvc repro")) == sorted(planned_jobs)
    assert "All 4 jobs are in the store" in run_shell("unmask plan")


def list_trial_runs(runs):
    return [run for run in runs if run.data.tags["kind"] == "trial"]


def read_trial_table(workspace, name):
    return list(csv.DictReader((workspace / f"results/sweep/{name}/table.csv").open()))


def test_sweep_shares_the_store_and_logs_a_run_per_trial(workspace, run_shell):
    output = run_shell("unmask sweep")
    assert len([job for job in parse_finished_jobs(output) if job.startswith("mask-at")]) == 3
    rows = read_trial_table(workspace, "mask-at")
    client, runs = load_mlflow_runs(workspace)
    (sweep,) = (run for run in runs if run.data.tags["kind"] == "sweep")
    trials = list_trial_runs(runs)
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert {
        (float(r.data.params["eta"]), float(r.data.params["delta"])): r.data.metrics[
            "robust_accuracy"
        ]
        for r in trials
    } == {(float(row["eta"]), float(row["delta"])): float(row["robust_accuracy"]) for row in rows}
    assert len(trials) == 4 and float(sweep.data.params["eta"]) == float(rows[0]["eta"])
    assert "report.html" in [item.path for item in client.list_artifacts(sweep.info.run_id)]

    (model,) = (run for run in runs if run.info.run_name == "mask-at seed=0")
    assert all(set(METRIC_NAMES) <= run.data.metrics.keys() for run in (sweep, model, *trials))
    for trial in trials:
        jobs = [r for r in runs if r.data.tags.get("mlflow.parentRunId") == trial.info.run_id]
        is_pipeline_model = trial.info.run_name == "mask-at eta=4 delta=0.5"
        expected_kinds = {"audit", "attack"} | (set() if is_pipeline_model else {"train"})
        assert {job.data.tags["kind"] for job in jobs} == expected_kinds
        history = client.get_metric_history(trial.info.run_id, "validation_accuracy")
        assert sorted(metric.step for metric in history) == ([] if is_pipeline_model else [1, 2, 3])
        assert trial.info.start_time < min(job.info.end_time for job in jobs)


@needs_chromium
def test_ui_link_answers_which_parameters_mask_most(workspace, tmp_path):
    port, log_path = find_free_port(), tmp_path / "ui.log"
    command = ["env", "-C", workspace, BIN_DIRECTORY / "unmask", "ui", "--port", port]
    with run_server(command, port, log_path), open_browser_page() as page:
        page.goto(re.search(r"http://127\S+/#\S+", log_path.read_text())[0])
        # MLflow opens its assistant on the first visit. Closing it is the first of two clicks.
        page.get_by_role("button", name="Close", exact=True).last.click()
        gap_header = page.get_by_role("columnheader").get_by_text("masking_gap")
        gap_header.wait_for()
        page.screenshot(path=tmp_path / "models.png")
        for name in ("delta", "eta", *METRIC_NAMES):
            box = page.get_by_role("columnheader").get_by_text(name, exact=True).bounding_box()
            assert box["x"] + box["width"] < page.viewport_size["width"], name
        assert len(read_column(page, "metrics.`masking_gap`")) == 5  # the trials and the pipeline's

        with page.expect_response(lambda reply: "masking_gap" in (reply.request.post_data or "")):
            gap_header.click()
        models = [run.data for run in load_mlflow_runs(workspace)[1] if run.data.tags.get("split")]
        gaps = {
            (data.params["delta"], data.params["eta"], data.metrics["masking_gap"])
            for data in models
        }
        max_gap = max(gap for *_, gap in gaps)
        assert min(gap for *_, gap in gaps) < max_gap

        def is_largest_gap_first():
            cells = read_column(page, "params.`delta`")[:1] + read_column(page, "params.`eta`")[:1]
            return (*cells, max_gap) in gaps and "masking_gap" in page.url

        wait_until(is_largest_gap_first)
        page.screenshot(path=tmp_path / "sorted.png")


def read_column(page, column_id):
    """Return the texts of a column of MLflow's table, from top to bottom."""
    cells = page.locator(f'[role="gridcell"][col-id="{column_id}"]').evaluate_all(
        "cells => cells.map(cell => [cell.getBoundingClientRect().y, cell.innerText])"
    )
    return [text for _, text in sorted(cells)]


@needs_chromium
def test_sweep_report_renders(workspace, tmp_path):
    page = render_page(
        (workspace / "results/sweep/mask-at/report.html").as_uri(), tmp_path / "sweep.png"
    )
    assert {"Sweep of mask-at", "Trials", "η", "δ"} <= set(page.texts)


def test_added_sweep_value_runs_only_its_jobs_despite_a_kill(workspace, run_shell, one_ray):
    set_params(workspace, sweep__space__delta=[0, 0.5, 0.25])
    with start_command(workspace, "unmask", "sweep", **one_ray) as process:
        jobs = next(filter(None, map(parse_finished_jobs, process.stdout)))
        process.kill()
    jobs += parse_finished_jobs(run_shell("unmask sweep --apply"))
    trials = list_trial_runs(load_mlflow_runs(workspace)[1])
    assert [run.info.status for run in trials] == ["FINISHED"] * 6
    assert len(jobs) == len(set(jobs))
    assert all("delta=0.25" in job for job in jobs)
    assert len([job for job in jobs if job.startswith("mask-at")]) == 2


def test_applied_best_trial_needs_no_jobs(workspace, run_shell):
    summary = json.loads((workspace / "results/sweep/mask-at-2/summary.json").read_text())
    assert not parse_finished_jobs(run_shell("dvc repro"))
    assert read_metrics(workspace)["mask-at"] == summary["test"]["lines"][0]["means"]


def test_dvc_experiment_shows_metrics_and_diff(workspace, run_shell):
    run_shell("git add . && git commit -m winner")
    run_shell("dvc exp run --name direct -S threat.eps=0.02")
    assert (
        read_experiment_accuracies(run_shell)["direct"]
        == read_metrics(workspace)["mask-at"]["robust_accuracy"]
    )
    change = json.loads(run_shell("dvc metrics diff --json"))["results/metrics.json"]
    assert change["mask-at.robust_accuracy"]["diff"] > 0


def test_pushed_outputs_restore_a_clone(workspace, run_shell):
    run_shell(
        "dvc remote add -d storage ../storage && git add . && git commit -m direct && dvc push"
    )
    run_shell("git clone . ../clone")
    clone = workspace.with_name("clone")
    run_shell("dvc pull --allow-missing", directory=clone)
    assert not parse_finished_jobs(run_shell("dvc repro", directory=clone))
    assert read_metrics(clone) == read_metrics(workspace)


def test_queued_experiment_uses_the_workspace_store(workspace, run_shell):
    run_shell("dvc exp run --queue --name queued -S threat.eps=0.03 && dvc queue start")
    assert "eps" not in run_shell("git diff")
    run_shell("until dvc queue status | grep -qE 'Success|Failed'; do sleep 1; done")
    run_shell("dvc queue stop")
    assert not parse_finished_jobs(run_shell("dvc exp run -S threat.eps=0.03"))
    assert (
        read_experiment_accuracies(run_shell)["queued"]
        == read_metrics(workspace)["mask-at"]["robust_accuracy"]
    )


def test_diverged_trial_is_reported_and_others_are_ranked(workspace, run_shell):
    set_params(workspace, sweep={"space": {"train.lr": [1e30, 0.003]}, "finalists": 1})
    output = run_shell("unmask sweep", 1)
    assert re.search(r"error: .*mask-at train.lr=1e\+30 seed=0: training diverged", output)
    assert "Best trial: mask-at train.lr=0.003" in output


def test_own_tuner_example_shares_a_surrogate_and_logs_trials(workspace, run_shell, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example.replace("num_samples=20", "num_samples=2"))
    params_text = (workspace / "params.yaml").read_text()
    set_params(workspace, surrogate={"beta": [1], "steps": 1, "train": {"epochs": 1}})
    earlier_ids = {run.info.run_id for run in load_mlflow_runs(workspace)[1]}
    output = run_shell(f"HOME={tmp_path} python {tmp_path}/example.py")
    (workspace / "params.yaml").write_text(params_text)

    assert len([job for job in parse_finished_jobs(output) if job.startswith("surrogate")]) == 1
    runs = [run for run in load_mlflow_runs(workspace)[1] if run.info.run_id not in earlier_ids]
    assert {run.info.status for run in runs} == {"FINISHED"}
    trials = [run.data for run in list_trial_runs(runs)]
    best = max(trials, key=lambda data: data.metrics["robust_accuracy"])
    assert len(trials) == 2 and f"}} {best.metrics['robust_accuracy']} " in output


@pytest.mark.slow
def test_optuna_sweep_prunes_trials_over_ranges(workspace, run_shell):
    space = {"train.lr": {"min": 1e-5, "max": 0.05, "log": True}, "eta": {"min": 4, "max": 6}}
    settings = {"search": "optuna", "trials": 6, "early_stopping": True, "finalists": 1}
    set_params(workspace, sweep={"space": space, **settings})
    assert "This excludes the finalists' audits" in run_shell("unmask plan --sweep")
    assert "stopped after epoch 1" in run_shell("unmask sweep --name ranges")
    assert (workspace / "results/sweep/ranges/heat-maps.png").stat().st_size > 10_000
    assert not parse_finished_jobs(run_shell("unmask sweep"))


@pytest.mark.slow
@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
def test_sweep_runs_on_nodes_without_the_workspace(workspace, tmp_path):
    cluster_workspace = create_workspace(tmp_path / "work")
    shutil.copy(workspace / "params.yaml", cluster_workspace)
    with run_ray_cluster(cluster_workspace) as cluster:
        cluster.add_node()
        set_params(
            cluster_workspace,
            run={"ray_address": cluster.address, "store": str(tmp_path / "store")},
            sweep={"space": {"delta": [0.5, 0.5001]}, "finalists": 0, "images": 1},
        )
        output = wait_for_output(
            start_command(cluster_workspace, "unmask", "sweep", **cluster.credentials)
        )
    assert len(parse_finished_jobs(output)) == 7 and "No winner" in output
    assert [row["rank"] for row in read_trial_table(cluster_workspace, "mask-at")] == ["1", "1"]
    assert "No winner" in (cluster_workspace / "results/sweep/mask-at/report.html").read_text()


def test_store_free_asks_first_and_keeps_used_results(workspace, run_shell):
    def list_stored_results():
        return set((workspace / ".unmask/store").iterdir())

    before = list_stored_results()
    assert "Remove those permanently?" in run_shell("echo n | unmask store --free")
    assert list_stored_results() == before
    run_shell("echo y | unmask store --free")
    summary = json.loads((workspace / "results/sweep/mask-at/summary.json").read_text())
    assert set(summary["jobs"]) <= {item.name for item in list_stored_results()}
    assert "All 4 jobs" in run_shell("unmask plan")
    shutil.rmtree(workspace / "results/sweep")
    set_params(workspace, sweep={"space": {"eta": [5]}})
    run_shell("unmask store --free --yes")
    assert len(list_stored_results()) == 4 < len(before)
