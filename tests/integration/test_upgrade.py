"""An upgrade loses no file, and retrains no model without the user's decision."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.commands import parse_finished_jobs, read_metrics, set_params
from benchmarks.forked_dvc import run_command, run_successfully
from unmask.jobs.hashing.digests import compute_file_digest, compute_value_digest
from unmask.jobs.migration.config_files import upgrade_dvc_yaml, upgrade_params
from unmask.jobs.template import TEMPLATE

ARCHIVE = Path(__file__).parents[1] / "stored/0.5.0/workspace.tar.xz"
USER_FILES = (
    "data/raw/a.png",
    "artifacts/defend/madry_seed0/tuned.pt",
    "results/diagnostics/a.csv",
)


def list_digests(directory, pattern="**/*"):
    return {compute_file_digest(path) for path in directory.glob(pattern) if path.is_file()}


def list_trainings(output):
    return [
        job
        for job in parse_finished_jobs(output)
        if job.endswith("seed=0") and not job.startswith(("outliers", "evidence"))
    ]


def read_record(workspace, name):
    return json.loads((workspace / f"artifacts/defend/{name}/record.json").read_text())


def simulate_older_unmask(workspace, edit_record=lambda record: None):
    """Give every stored result the key that other code of Unmask's would have given it."""
    for path in [*workspace.glob(".unmask/store/*/record.json")]:
        record = json.loads(path.read_text())
        record["code"]["unmask"] = "older"
        record |= {name: compute_value_digest(record[name])[:32] for name in ("key", "job_key")}
        edit_record(record)
        path.write_text(json.dumps(record))
        path.parent.rename(path.parent.with_name(record["key"]))
    for name in ("artifacts", "data/prepared", ".unmask/dependencies"):
        shutil.rmtree(workspace / name)


@pytest.fixture
def old_workspace(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    run_successfully(tmp_path, "dvc", "config", "core.no_scm", "true")
    return tmp_path


def test_old_workspace_is_refused_unchanged_until_it_is_upgraded(old_workspace):
    before = list_digests(old_workspace, "[adr]*/**/*")
    for command in ("dvc repro", "unmask run", "unmask sweep", "unmask store --free --yes"):
        status, output = run_command(old_workspace, *command.split())
        assert status and "unmask upgrade --adopt" in output
    assert list_digests(old_workspace, "[adr]*/**/*") == before


def test_old_workspace_upgrades_with_one_command_and_retrains_nothing(old_workspace):
    workspace, defend = old_workspace, old_workspace / "artifacts/defend"
    for name in USER_FILES:
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text(name)
    shutil.copytree(defend / "natural_seed0", defend / "backup")
    before, old_metrics = list_digests(workspace), read_metrics(workspace)
    weights = list_digests(defend, "*/model.safetensors")
    output = run_successfully(workspace, "unmask", "upgrade", "--adopt")
    assert "Adopted dustbin seed=0" in output and "Adopted madry delta=0.25 seed=0" in output
    assert before <= list_digests(workspace)
    set_params(workspace, evaluate__images=8, evaluate__curve=0)
    assert list_trainings(run_successfully(workspace, "dvc", "repro")) == ["noisy seed=0"]  # a wrap
    assert weights == list_digests(defend, "*/model.safetensors")
    assert read_metrics(workspace).keys() == old_metrics.keys()
    assert all((workspace / name).read_text() == name for name in USER_FILES)
    assert (defend / "backup/record.json").exists() and not (workspace / "data/task").exists()
    assert (workspace / "results/sweep/madry/report.html").exists()
    record = read_record(workspace, "madry_seed0")
    assert record["environment"]["unmask"] == "0.5.0" and record["adopted"]["from"] != record["key"]
    assert run_successfully(workspace, "unmask", "upgrade").count("\n") == 1


@pytest.mark.parametrize(
    ("flag", "expected"), [("--adopt", []), ("--retrain", ["natural seed=0", "scaled seed=0"])]
)
def test_run_stops_before_training_until_the_user_decides(flag, expected, finished_project):
    workspace = finished_project.workspace
    before = read_metrics(workspace)
    simulate_older_unmask(workspace)
    finished_project.run("unmask", "store", "--free", "--yes")
    status, output = run_command(
        workspace, "dvc", "repro", search_path=finished_project.search_path
    )
    assert status and "natural seed=0, scaled seed=0" in output and not list_trainings(output)
    finished_project.run("unmask", "store", flag)
    assert list_trainings(finished_project.run("dvc", "repro")) == expected
    assert read_metrics(workspace) == before
    assert ("adopted" in read_record(workspace, "scaled_seed0")) == (flag == "--adopt")


@pytest.mark.parametrize("name", ["work/recipe.py", "work/offset.txt"])
def test_model_whose_user_files_changed_is_not_adopted(name, finished_project):
    simulate_older_unmask(finished_project.workspace)
    finished_project.write_file(name, 2)
    finished_project.run("unmask", "store", "--adopt")
    assert list_trainings(finished_project.run("dvc", "repro")) == ["scaled seed=0"]


def test_adopted_model_keeps_its_dependencies(finished_project):
    simulate_older_unmask(finished_project.workspace)
    finished_project.run("unmask", "store", "--adopt")
    finished_project.write_file("work/offset.txt", 2)
    assert list_trainings(finished_project.run("dvc", "repro")) == ["scaled seed=0"]


def test_data_that_the_older_unmask_read_differently_is_not_adopted(finished_project):
    workspace = finished_project.workspace
    task = json.loads((workspace / "data/prepared/task/record.json").read_text())
    np.savez(path := workspace / f".unmask/store/{task['key']}/train.npz", misread=1)
    digest = compute_file_digest(path)

    def replace_digest(record):
        if record["kind"] == "task":
            record["files"]["train.npz"] = digest
        elif record["kind"] == "train":
            record["inputs"]["train"] = digest

    simulate_older_unmask(workspace, replace_digest)
    for command in ("dvc repro", "unmask store --adopt"):
        status, output = run_command(
            workspace, *command.split(), search_path=finished_project.search_path
        )
        assert status and "prepares different images" in output and not list_trainings(output)


def test_dvc_yaml_upgrade_keeps_the_users_stages_and_outputs(old_workspace):
    text = (old_workspace / "dvc.yaml").read_text().replace("outs: [data]", "outs: [data, a.txt]")
    text = text.replace("stages:\n", "stages:\n  mine:  # a comment\n    cmd: echo\n")
    upgraded = upgrade_dvc_yaml(text)
    assert "mine:  # a comment" in upgraded and "- a.txt" in upgraded
    assert upgraded.count("persist: true") == (TEMPLATE / "dvc.yaml").read_text().count(
        "persist: true"
    )


def test_params_upgrade_renames_only_built_in_step_sizes():
    template = (
        "interpolate: {{i_fgs: {{{0}: 0.1}}}}  # step_size\r\n"
        "defend: {{mine: {{recipe: a.py:b, step_size: 1}}}}\r\n"
        "evaluate:\r\n  attacks: {{pgd: {{{0}: 1}}, cw: {{'{0}': 1}}, "
        "own: {{attack: a.py:c, step_size: 1}}}}\r\n"
        "sweep: {{space: {{evaluate.attacks.pgd.{0}: [1]}}}}\r\n"
    )
    assert upgrade_params(template.format("step_size")) == template.format("relative_step_size")


def test_params_upgrade_expands_anchors():
    text = "\ufefftrain: &train {epochs: 2}  # shared\nsurrogate: {train: *train}\n"
    assert upgrade_params(text) == text.replace("&train ", "").replace("*train", "{epochs: 2}")
