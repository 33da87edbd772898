"""The wheel, in environments that hold only what it declares, outside the checkout."""

import shutil
import subprocess
import sys
import venv
from importlib.metadata import PathDistribution, distribution

import numpy as np
import pytest
from conftest import ROOT
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from benchmarks.commands import read_metrics, set_params, start_command, wait_for_output


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("wheel"))))


def collect_requirements(package, extras, distributions):
    """Return the installed distributions that it requires, and that those require."""
    for requirement in map(Requirement, package.requires or ()):
        applies = any(
            not requirement.marker or requirement.marker.evaluate({"extra": extra})
            for extra in ("", *extras)
        )
        if (
            applies
            and (key := (requirement.name.lower(), frozenset(requirement.extras)))
            not in distributions
        ):
            distributions[key] = distribution(requirement.name)
            collect_requirements(distributions[key], requirement.extras, distributions)
    return distributions.values()


def install_wheel(wheel, directory, *extras):
    """Dependencies are linked from this environment, since the tests download nothing. The PATH
    has no git."""
    venv.create(directory, symlinks=True)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        directory / "bin/python",
        "install",
        "--no-deps",
    ]
    subprocess.run([*pip, "--no-index", "--no-compile", wheel], check=True, capture_output=True)
    (directory / "bin/bash").symlink_to(shutil.which("bash"))  # Ray starts its workers with it
    (dist_info,) = directory.glob("lib/*/site-packages/unmask-*.dist-info")
    for package in collect_requirements(PathDistribution(dist_info), extras, {}):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (dist_info.parent / name).is_symlink():
                (dist_info.parent / name).symlink_to(package.locate_file(name))

    def run(working_directory, *command, status=0):
        command = (directory / "bin/python", "-m", *command)
        return wait_for_output(
            start_command(
                working_directory, *command, PATH=str(directory / "bin"), SHELL="/bin/sh"
            ),
            status,
        )

    return run


def test_wheel_without_extra_audits_and_names_the_extra(wheel, tmp_path):
    run = install_wheel(wheel, tmp_path / "bare")
    (tmp_path / "net.py").write_text("def net(images):\n    return images.flatten(1)\n")
    np.savez(tmp_path / "test.npz", images=np.eye(4, dtype="f").reshape(4, 2, 2), labels=range(4))
    command = "unmask audit --model net.py:net --data test.npz --eps 0.4 --report out.html"
    assert "Robust accuracy     100.0%" in run(tmp_path, *command.split())
    assert "Audit of net.py:net" in (tmp_path / "out.html").read_text()
    for command in ("init here", "run", "sweep", "plan", "store", "upgrade", "track", "ui"):
        assert "unmask[pipeline]" in run(tmp_path, "unmask", *command.split(), status=2)


def test_wheel_workspace_runs_without_git_in_a_path_with_spaces(wheel, tmp_path):
    run, workspace = install_wheel(wheel, tmp_path / "full one", "pipeline"), tmp_path / "my work"
    run(tmp_path, "unmask", "init", "my work")
    set_params(
        workspace,
        data={"source": "mnist-5k", "train": 600, "validation": 50, "test": 50},
        outliers={},
        train__epochs=3,
        surrogate__beta=[],
        defend={"natural": {"checkpoint": "best"}},
        evaluate={"curve": 0},
    )
    assert "Verdict" in run(workspace, "dvc", "repro")
    assert read_metrics(workspace)["natural"]["clean_accuracy"] > 0.6
    assert "Robustness evaluation" in (workspace / "results/report.html").read_text()
