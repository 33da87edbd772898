"""Unmask, and DVC on its behalf, deletes or overwrites only the files that Unmask wrote."""

import json
import shutil
import subprocess

import pytest

from benchmarks.commands import parse_finished_jobs, read_metrics, set_params
from benchmarks.forked_dvc import commit_all, run_command, run_successfully
from benchmarks.tiny_project import TinyProject
from unmask import InputError
from unmask.jobs.commands.init_workspace import init_workspace
from unmask.jobs.store.manifest import MANIFEST, ManagedDirectory
from unmask.jobs.workspace import Workspace

PLANTED_FILES = (
    "data/raw/a.png",
    "data/.raw/a.png",
    "data/prepared/mine.npz",
    "data/prepared/task/notes.txt",
    "artifacts/notes.txt",
    "artifacts/defend/.hidden",
    "artifacts/defend/natural_seed0/finetuned.pt",
    "artifacts/defend/scaled_seed0/plots/loss.png",
    "artifacts/evaluate/mine/record.json",
    "results/notes.txt",
    "results/diagnostics/mine.csv",
    ".unmask/drafts/mine.txt",
)


def plant_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def list_lost_files(directory, names):
    return [n for n in names if not (directory / n).exists() or (directory / n).read_text() != n]


@pytest.fixture
def workspace(finished_project):
    commit_all(finished_project.workspace)
    return finished_project.workspace


@pytest.mark.parametrize(
    "command",
    [
        "dvc repro",
        "dvc repro --force",
        "dvc repro --single-item --force prepare defend",
        "dvc exp run -S train.epochs=1",
        "dvc exp run --temp -S train.epochs=1",
        "dvc checkout --force",
        "unmask store --free --yes",
    ],
)
def test_command_keeps_planted_files(command, finished_project, workspace):
    plant_files(workspace, PLANTED_FILES)
    defend = workspace / "artifacts/defend"
    copy = shutil.copytree(defend / "natural_seed0", defend / "old_natural_seed0")
    copied_files = sorted(copy.iterdir())
    set_params(workspace, defend={"natural": {}}, data__test=24)
    finished_project.run(*command.split())
    assert not list_lost_files(workspace, PLANTED_FILES)
    assert sorted(copy.iterdir()) == copied_files


def test_stage_removes_its_obsolete_outputs(finished_project, workspace):
    set_params(workspace, defend={"natural": {}})
    finished_project.run("dvc", "repro")
    assert {path.name for path in (workspace / "artifacts/defend").iterdir()} == {
        MANIFEST,
        "natural_seed0",
    }
    assert not list(workspace.glob("artifacts/evaluate/*scaled*"))


def test_edited_output_is_renamed_not_overwritten(finished_project, workspace):
    for name in ("results/table.tex", "artifacts/defend/natural_seed0/model.safetensors"):
        (workspace / name).write_text("edited")
    output = finished_project.run("dvc", "repro")
    backups = [*workspace.glob("results/*.edited-*"), *workspace.glob("artifacts/*/*/*.edited-*")]
    assert [path.read_text() for path in backups] == ["edited"] * 2
    assert "results/table.tex was edited" in output and not parse_finished_jobs(output)
    assert "tabular" in (workspace / "results/table.tex").read_text()


def test_users_directory_with_a_jobs_name_stops_the_run_before_training(
    finished_project, workspace
):
    plant_files(workspace, names := ["artifacts/defend/natural_seed1/model.safetensors"])
    set_params(workspace, seeds=[0, 1])
    status, output = run_command(
        workspace, "dvc", "repro", search_path=finished_project.search_path
    )
    assert status and "artifacts/defend/natural_seed1" in output and not parse_finished_jobs(output)
    assert not list_lost_files(workspace, names)


def test_foreign_result_file_is_refused_by_init_and_by_a_run(tmp_path):
    plant_files(tmp_path / "existing", names := ["results/metrics.json"])
    with pytest.raises(InputError, match=r"results/metrics\.json exists already"):
        init_workspace(tmp_path / "existing")
    workspace = TinyProject(tmp_path).create().workspace
    plant_files(workspace, names)
    for command in ("dvc repro", "unmask run"):
        status, output = run_command(workspace, *command.split())
        assert status and "results/metrics.json" in output and not parse_finished_jobs(output)
    assert not list_lost_files(workspace, names)


def test_init_keeps_existing_files_in_data(tmp_path):
    plant_files(tmp_path, names := ["data/README.md", "data/.dvcignore"])
    init_workspace(tmp_path)
    assert list_lost_files(tmp_path, names) == ["data/.dvcignore"]
    assert (tmp_path / "data/.dvcignore").read_text().startswith("data/.dvcignore\n")


def test_temporary_experiment_reads_untracked_files_and_leaves_the_workspace(finished_project):
    workspace, root = finished_project.workspace, finished_project.root
    shutil.move(workspace / "bias.pt", root / "bias.pt")
    (workspace / "bias.pt").symlink_to(root / "bias.pt")
    shutil.move(workspace / "data/images", root / "images")
    with (workspace / ".gitignore").open("a") as file:
        file.write("*.pt\n*.safetensors\n")
    set_params(workspace, data__source="../images", defend={"natural": {}})
    finished_project.run("dvc", "repro")
    commit_all(workspace)
    before = read_metrics(workspace)
    output = finished_project.run("dvc", "exp", "run", "--temp", "-S", "train.epochs=1")
    assert "natural seed=0" in parse_finished_jobs(output) and read_metrics(workspace) == before
    assert not parse_finished_jobs(
        finished_project.run("dvc", "exp", "run", "-S", "train.epochs=1")
    )


def test_pull_gives_a_clone_the_models_and_no_planted_file(finished_project, workspace):
    plant_files(workspace, ["artifacts/defend/natural_seed0/finetuned.pt"])
    finished_project.run("dvc", "remote", "add", "--default", "shared", "../remote")
    finished_project.run("dvc", "repro", "--force")
    commit_all(workspace)
    finished_project.run("dvc", "push")
    subprocess.run(
        ["git", "clone", "--quiet", workspace, clone := workspace.with_name("clone")], check=True
    )
    run_successfully(clone, "dvc", "pull", "--allow-missing")
    assert (clone / "artifacts/defend/natural_seed0/model.safetensors").exists()
    assert not (clone / "artifacts/defend/natural_seed0/finetuned.pt").exists()
    output = run_successfully(clone, "dvc", "repro", search_path=finished_project.search_path)
    assert not parse_finished_jobs(output) and read_metrics(clone) == read_metrics(workspace)


def test_free_offers_only_unmasks_files_of_a_shared_store(finished_project, workspace):
    shared = finished_project.root / "shared"
    set_params(workspace, run__store=str(shared), train__epochs=1)
    finished_project.run("dvc", "repro")
    key = json.loads((workspace / "artifacts/defend/natural_seed0/record.json").read_text())["key"]
    names = ["unfinished/thesis.tex", f"store/{key}/notes.txt", f"store/{'0' * 32}/a", "store/b"]
    plant_files(shared, names)
    set_params(workspace, train__epochs=2)
    finished_project.run("dvc", "repro")
    finished_project.run("unmask", "store", "--shared", "--free", "--yes")
    assert not list_lost_files(shared, names)
    assert not (shared / f"store/{key}/model.safetensors").exists()


def test_second_sweep_keeps_the_first_ones_report(finished_project, workspace):
    sweep = {"defence": "natural", "finalists": 1, "images": 2}
    for delta, options in ((0.1, []), (0.2, []), (0.2, []), (0.2, ["--name", "final"])):
        set_params(workspace, sweep=sweep | {"space": {"delta": [delta]}}, threat__eps=0.5)
        finished_project.run("unmask", "sweep", *options)
    reports = {p.parent.name: p.read_text() for p in workspace.glob("results/sweep/*/report.html")}
    assert reports.keys() == {"natural", "natural-2", "final"}
    assert reports["natural"] != reports["natural-2"] == reports["final"]
    status, output = run_command(workspace, "unmask", "sweep", "--name", "../elsewhere")
    assert status == 2 and "--name" in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__source": "data"}, "contains the output data/prepared"),
        ({"evaluate__imported__own": {"model": "artifacts/defend/natural_seed0"}}, "name a copy"),
    ],
)
def test_input_that_a_run_would_change_is_refused(changes, message, workspace):
    set_params(workspace, **changes)
    status, output = run_command(workspace, "dvc", "repro")
    assert status and message in output


def test_manifest_cannot_claim_files_outside_its_directory(tmp_path):
    plant_files(tmp_path, names := ["thesis.tex"])
    directory = ManagedDirectory(Workspace(tmp_path, tmp_path / ".unmask"), tmp_path / "results")
    directory.save_manifest({"../thesis.tex": "0" * 64, str(tmp_path / "thesis.tex"): "0" * 64})
    directory.write({}, print)
    assert not list_lost_files(tmp_path, names)
