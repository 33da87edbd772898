"""The real pipeline, shrunk: DVC, Ray Tune and MLflow. The tests share a workspace, in order."""

import re
import shutil
import subprocess
import time

import psutil
import pytest
import torch

from benchmarks.commands import (
    create_workspace,
    load_mlflow_runs,
    parse_finished_jobs,
    read_metrics,
    set_params,
    start_command,
    wait_for_output,
)

RECIPE = """
from unmask.defenses.recipes.natural import natural

def mine(*, mode: str = "none"):
    if mode == "raise":
        raise ArithmeticError("injected failure")
    return natural(delta=0.1)
"""
READING_RECIPE = """
from unmask.defenses.recipes.natural import natural

def read_delta():
    return natural(delta=float(open("delta.txt").read()))
"""
NETWORK = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
"""
DEFENSES = {
    "natural": {},
    "madry": {"steps": 2},
    "trades": {"beta": [1], "steps": 2},
    "mask-at": {"eta": 2, "delta": [0.5]},
    "dustbin": {},
    "mine": {"recipe": "recipe.py:mine"},
}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    workspace = create_workspace(
        tmp_path_factory.mktemp("with space") / "work",
        threat__eps="13/255",
        data__train=1500,
        data__validation=100,
        data__test=100,
        outliers={"letters": {"source": "font-letters", "train": 300, "test": 100}},
        model={"architecture": "mlp", "options": {"width": 32}},
        train__epochs=4,
        interpolate__count=100,
        surrogate={"beta": [1], "steps": 2},
        evaluate__curve=20,
        evaluate__threats={"l2": {"norm": "l2", "eps": 1, "attacks": "pgd", "models": "madry"}},
        defend=DEFENSES,
    )
    (workspace / "recipe.py").write_text(RECIPE)
    for step in ("init", "add .", "-c user.name=t -c user.email=t@localhost commit -m start"):
        subprocess.run(["git", *step.split()], cwd=workspace, check=True, capture_output=True)
    process, addresses = start_command(workspace, "unmask", "run"), set()
    while process.poll() is None:
        descendant_pids = {
            item.pid for item in psutil.Process(process.pid).children(recursive=True)
        }
        connections = (item for item in psutil.net_connections() if item.pid in descendant_pids)
        addresses |= {end.ip for item in connections for end in (item.laddr, item.raddr) if end}
        time.sleep(0.5)
    output = wait_for_output(process)
    shutil.copytree(workspace / "artifacts/defend/madry_seed0", workspace.parent / "saved")
    return workspace, output, addresses


@pytest.fixture(scope="module")
def workspace(first_run):
    return first_run[0]


@pytest.fixture(scope="module")
def repro(workspace, one_ray):
    return lambda: start_command(workspace, "dvc", "repro", **one_ray)


def test_run_prints_the_table(first_run):
    workspace, output, _ = first_run
    assert re.search(
        r"Defense +Clean +PGD-20 +CW-20 +Transfer +G-PGA-20 +Robust accuracy +ℓ2 ε = 1 +Verdict",
        output,
    )
    assert "Traceback" not in output and "WARNING" not in output and "INFO" not in output
    results = read_metrics(workspace)
    assert len(results) == 6
    for metrics in results.values():
        assert metrics["clean_accuracy"] > 0.6
        attacks = [metrics[name] for name in ("pgd", "cw", "transfer", "g-pga", "audit")]
        assert metrics["robust_accuracy"] <= metrics["audit"] == min(attacks)
    assert results["dustbin"]["rejected_letters"] > 0.5
    assert "robust_accuracy_l2" not in results["natural"]
    assert 0 < results["madry"]["robust_accuracy_l2"] < results["madry"]["clean_accuracy"]


@pytest.mark.parametrize(
    ("job", "model", "metric"),
    [
        ("madry_under_l2", "madry", "robust_accuracy_l2"),
        ("trades_beta1", "trades beta=1", "robust_accuracy"),
    ],
)
def test_evidence_proves_the_table(job, model, metric, workspace):
    command = (
        f"unmask verify artifacts/evaluate/evidence_{job}_seed0/evidence.npz --model "
        f"artifacts/defend/{job.removesuffix('_under_l2')}_seed0 --data data/prepared/task/test.npz"
    )
    output = wait_for_output(start_command(workspace, *command.split()))
    assert f"at most {read_metrics(workspace)[model][metric]:.2%}" in output


def test_defenses_train_concurrently_with_surrogates(first_run):
    before, after = first_run[1].split("Running stage 'surrogate'")
    assert {"surrogate beta=1 seed=0", "madry seed=0", "dustbin seed=0"} <= set(
        parse_finished_jobs(before)
    )
    assert {job.split()[0] for job in parse_finished_jobs(after)} == {
        "attack",
        "audit",
        "distances",
        "evidence",
        "outliers",
    }


def test_stages_share_one_tune_run(first_run):
    log = (first_run[0] / ".unmask/logs/ray.log").read_text()
    assert log.count("Configuration for experiment") == 1


def test_run_contacts_only_loopback(first_run):
    assert first_run[2]
    assert first_run[2] <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_second_run_computes_nothing_and_git_sees_only_results(workspace):
    (ray_log := workspace / ".unmask/logs/ray.log").unlink()
    output = wait_for_output(start_command(workspace, "unmask", "run"))
    assert not ray_log.exists() and "job(s)" not in output
    assert "Verdict" in output
    status = subprocess.check_output(["git", "status", "--short"], cwd=workspace, text=True)
    assert status.split()[1::2] == [
        "artifacts/.dvcignore",
        "data/.dvcignore",
        "dvc.lock",
        "results/",
    ]


def test_dvc_shows_metrics_and_plots(workspace):
    assert "madry.robust_accuracy_l2" in wait_for_output(
        start_command(workspace, "dvc", "metrics", "show", "--md")
    )
    wait_for_output(start_command(workspace, "dvc", "plots", "show"))
    assert "Robust accuracy" in (workspace / "dvc_plots/index.html").read_text()


def test_training_and_evaluation_share_a_row_in_mlflow(workspace):
    client, results = load_mlflow_runs(workspace)
    assert {run.info.status for run in results} == {"FINISHED"}
    assert len(results) == len(list((workspace / ".unmask/store").iterdir())) + 1
    (report,) = (item.info.run_id for item in results if item.info.run_name == "report")
    assert "report.html" in [item.path for item in client.list_artifacts(report)]
    (run,) = (item for item in results if item.info.run_name == "mask-at delta=0.5 seed=0")
    assert (run.data.params["delta"], run.data.params["eta"]) == ("0.5", "2.0")
    assert (
        run.data.metrics["robust_accuracy"]
        == read_metrics(workspace)["mask-at delta=0.5"]["robust_accuracy"]
    )
    assert len(client.get_metric_history(run.info.run_id, "validation_accuracy")) == 4
    (madry_run,) = (item for item in results if item.info.run_name == "madry seed=0")
    expected = read_metrics(workspace)["madry"]["robust_accuracy_l2"]
    assert madry_run.data.metrics["robust_accuracy_l2"] == expected
    files = {item.path for item in client.list_artifacts(run.info.run_id)}
    assert {"model.safetensors", "examples.png"} <= files


def test_invalid_parameter_stops_the_run_and_keeps_results(workspace):
    before = read_metrics(workspace)
    set_params(workspace, threat__eps=8)
    assert wait_for_output(start_command(workspace, "unmask", "run"), 1).count("\n") == 1
    assert "error: threat.eps: " in wait_for_output(start_command(workspace, "dvc", "repro"), 1)
    assert read_metrics(workspace) == before
    set_params(workspace, threat__eps="13/255")


def test_replaced_data_file_retrains_and_gets_its_own_mlflow_run(workspace, repro):
    (workspace / "reader.py").write_text(READING_RECIPE)
    set_params(workspace, defend__reader={"recipe": "reader.py:read_delta"})
    for delta in ("0.1", "0.3"):
        (workspace / "delta.txt").write_text(delta)
        assert "reader seed=0" in parse_finished_jobs(wait_for_output(repro()))
    logged = [run for run in load_mlflow_runs(workspace)[1] if run.info.run_name == "reader seed=0"]
    assert len({run.data.metrics["loss"] for run in logged}) == 2
    set_params(workspace, defend=DEFENSES)
    assert not parse_finished_jobs(wait_for_output(repro()))


def test_outputs_restore_the_store_so_only_changed_models_train(workspace, repro):
    shutil.rmtree(workspace / ".unmask/store")  # as after `dvc pull` into a fresh clone
    before = {name: metrics for name, metrics in read_metrics(workspace).items() if name != "mine"}
    (workspace / "recipe.py").write_text(RECIPE.replace("0.1", "0.2"))
    set_params(workspace, **{"defend__mask-at__delta": [0.5, 0.25]})
    output = wait_for_output(repro())
    attacks = [job for job in parse_finished_jobs(output) if job.startswith("attack")]
    assert len(attacks) == 8 and all(" on mine " in job or "delta=0.25" in job for job in attacks)
    assert parse_finished_jobs(output)[len(attacks) :] == [
        "audit mask-at delta=0.25 seed=0 images 0-99",
        "audit mine seed=0 images 0-99",
        "distances mask-at delta=0.25 seed=0 images 0-19",
        "distances mine seed=0 images 0-19",
        "evidence mask-at delta=0.25 seed=0",
        "evidence mine seed=0",
        "mask-at delta=0.25 seed=0",
        "mine seed=0",
    ]
    assert "Verdict" in output
    assert before.items() < read_metrics(workspace).items()


def test_failed_job_fails_the_stage_after_other_jobs_finish(workspace, repro):
    set_params(workspace, defend__mine__mode=["raise", "pass"])
    output = wait_for_output(repro(), 1)
    assert "error: mine mode=raise seed=0: ArithmeticError: injected failure" in output
    assert parse_finished_jobs(output) == ["mine mode=pass seed=0"]
    (failed,) = (run for run in load_mlflow_runs(workspace)[1] if run.info.status != "FINISHED")
    assert "injected failure" in failed.data.tags["cause"]


def test_run_supports_seeds_and_imported_models(workspace, repro):
    (workspace / "network.py").write_text(NETWORK)
    torch.save({"1.weight": torch.eye(10, 784), "1.bias": torch.zeros(10)}, workspace / "net.pt")
    before = read_metrics(workspace)
    set_params(
        workspace,
        seeds=[0, 1],
        defend={"natural": {}},
        evaluate__threats={},
        surrogate={"beta": [], "imported": {"guide": {"model": "../saved"}}},
        evaluate__imported={
            "old": {"model": "../saved"},
            "untrained": {"model": "network.py:build", "weights": "net.pt"},
        },
    )
    output, results = wait_for_output(repro()), read_metrics(workspace)
    jobs = parse_finished_jobs(output)
    assert "natural seed=1" in jobs and "natural seed=0" not in jobs
    assert "±" in output and re.search("Warning: imported untrained: .*near chance", output)
    assert results["old"]["robust_accuracy"] == before["madry"]["robust_accuracy"]
    assert results["old"]["clean_accuracy_std"] == 0
