"""`dvc repro` redoes exactly the jobs that an edit affects."""

import json
import shutil

import pytest

from benchmarks.commands import parse_finished_jobs, read_metrics, set_params
from benchmarks.edit_sequences import EditSequence
from benchmarks.forked_dvc import run_command
from benchmarks.tiny_project import TEXT_FILES, WEIGHT_FILES

SCALED_JOBS = [
    "attack pgd on scaled seed=0 images 0-29",
    "audit scaled seed=0 images 0-29",
    "scaled seed=0",
]
IMPORTED_JOBS = [
    "attack pgd on own seed=0 images 0-29",
    "audit own seed=0 images 0-29",
    "imported own",
]


def list_rerun_jobs(project):
    return parse_finished_jobs(project.run("dvc", "repro"))


@pytest.mark.parametrize("name", [*TEXT_FILES, *WEIGHT_FILES])
def test_edit_reruns_only_its_jobs_and_undoing_it_reruns_none(name, finished_project):
    before = read_metrics(finished_project.workspace)
    finished_project.write_file(name, 3)
    is_imported = name in (*WEIGHT_FILES, "work/model.py")
    assert list_rerun_jobs(finished_project) == (IMPORTED_JOBS if is_imported else SCALED_JOBS)
    finished_project.write_file(name, 1)
    assert not list_rerun_jobs(finished_project)
    assert read_metrics(finished_project.workspace) == before


def test_comments_docstrings_and_formatting_rerun_no_stage(finished_project):
    finished_project.run("dvc", "repro")
    lock = (finished_project.workspace / "dvc.lock").read_text()
    for name in filter(lambda name: name.endswith(".py"), TEXT_FILES):
        text = (path := finished_project.root / name).read_text().replace('"', "'")
        path.write_text(f'"""A docstring."""\n\n\n{text}# a comment\n', newline="\r\n")
    assert "job(s)" not in finished_project.run("dvc", "repro")
    assert (finished_project.workspace / "dvc.lock").read_text() == lock


def test_search_path_that_names_another_helper_retrains(finished_project):
    other = shutil.copytree(finished_project.root / "site", finished_project.root / "other")
    finished_project.search_path = [other]
    assert not list_rerun_jobs(finished_project)
    (other / "installed.py").write_text("VALUE = 2\n")
    assert list_rerun_jobs(finished_project) == SCALED_JOBS


def test_added_attack_repeats_neither_the_audit_nor_other_attacks(finished_project):
    set_params(finished_project.workspace, evaluate__attacks__fgs={})
    assert {job.split()[1] for job in list_rerun_jobs(finished_project)} == {"fgs"}


def test_normalization_of_an_imported_model_is_part_of_its_key(finished_project):
    before = read_metrics(finished_project.workspace)["own"]["clean_accuracy"]
    changed = {"model": "model.py:build", "mean": 0.9, "std": 1}
    set_params(finished_project.workspace, evaluate__imported__own=changed)
    assert list_rerun_jobs(finished_project) == IMPORTED_JOBS
    assert read_metrics(finished_project.workspace)["own"]["clean_accuracy"] < before


def test_normalization_of_an_imported_surrogate_is_part_of_its_key(finished_project):
    workspace = finished_project.workspace
    set_params(workspace, evaluate__attacks__transfer={"steps": 1}, defend={})
    for mean in (0.0, 0.5):
        surrogate = {"model": "model.py:build", "mean": mean, "std": 1}
        set_params(workspace, surrogate__imported={"guide": surrogate})
        jobs = list_rerun_jobs(finished_project)
    assert [job.split(" seed")[0] for job in jobs] == [
        "attack transfer on own",
        "audit own",
        "imported surrogate guide",
    ]


def test_added_empty_class_directory_is_read(finished_project):
    (finished_project.workspace / "data/images/class-00").mkdir()
    status, output = run_command(
        finished_project.workspace, "dvc", "repro", search_path=finished_project.search_path
    )
    assert "class-00" in output or (not status and "task" in parse_finished_jobs(output))


def test_weights_replaced_by_an_unobserved_route_are_never_mixed(finished_project):
    workspace = finished_project.workspace
    (workspace / "model.py").write_text(
        "import os, torch\n\n"
        "def build():\n"
        "    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))\n"
        "    model[1].bias.data += float(os.popen('cat offset.txt').read())\n"
        "    return model\n"
    )
    set_params(workspace, defend={})
    finished_project.run("dvc", "repro")
    finished_project.write_file("work/offset.txt", 2)
    set_params(workspace, evaluate__attacks__fgs={})
    status, output = run_command(workspace, "dvc", "repro")
    assert status and "other weights" in output
    assert set(IMPORTED_JOBS) < set(list_rerun_jobs(finished_project))


def test_record_names_dependencies_without_the_workspaces_location(finished_project):
    path = finished_project.workspace / "artifacts/defend/scaled_seed0/record.json"
    dependencies = json.loads(path.read_text())["dependencies"]
    assert {(entry["kind"], entry["relative_name"] or entry["name"]) for entry in dependencies} == {
        ("file", "../library/inserted.py"),
        ("file", "offset.txt"),
        ("file", "plugin.py"),
        ("module", "installed"),
    }


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_give_the_results_of_a_fresh_workspace(seed, tmp_path):
    sequence = EditSequence(tmp_path, 1000 + seed)
    sequence.run()
    assert len(sequence.log) == 16
