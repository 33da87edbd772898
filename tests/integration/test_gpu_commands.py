"""The commands in benchmarks/gpu, on tiny inputs. They use a GPU if there is one."""

import importlib
import re
import sys

import numpy as np
import pytest

from benchmarks.gpu.resumable_run import EXIT_INCOMPLETE

pytestmark = pytest.mark.filterwarnings("ignore:clean accuracy")


@pytest.fixture(scope="module")
def run_command(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpu")
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 10
    for dataset_name in ("cifar10", "cifar100"):
        (directory / dataset_name).mkdir()
        class_colors = rng.integers(0, 250, (10, 1, 1, 3))
        for split in ("train", "test"):
            images = class_colors[labels] + rng.integers(0, 3, (400, 32, 32, 3))
            np.savez(
                directory / dataset_name / split,
                images=images.astype(np.uint8),
                labels=labels,
                coarse_labels=labels % 6,
                coarse_classes=["vehicles_1", *"abcde"],
            )
    default_arguments = [
        *("--architecture", "small-cnn", "--epochs", "5", "--train", "400", "--images", "2"),
        *("--data", str(directory), "--folder", str(directory)),
    ]

    def run_main(name, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [name, *default_arguments, *arguments])
            importlib.import_module(f"benchmarks.gpu.{name}").main()

    return run_main


def test_claim_resumes_after_time_limit(run_command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command("claim", "--minutes", "0")
    assert exit_info.value.code == EXIT_INCOMPLETE
    run_command("claim")
    output = capsys.readouterr().out
    assert re.search(r"delta 0.75: clean [\d.]+%, pgd-20 .* g-pga-50 .* audit ", output)
    run_command("claim", "--minutes", "0")  # every result is cached by now
    assert output.endswith(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "arguments", "expected_pattern"),
    [
        ("against_autoattack", [], r"delta 0.0: audit (\d+) robust in .* AutoAttack \1 robust"),
        (
            "fastest",
            ["--epochs", "1", "--train", "32"],
            r"nuat, SGD, 1 epochs: \d+ s, clean .* audit [\d.]+%\nFastest to 50%: ",
        ),
        ("throughput", [], r"the default: [\d,]+ images/s"),
        (
            "dustbin",
            ["--images", "20"],
            r"outliers: cifar100 rejection: [\d.]+% \(published 96.21%\)",
        ),
    ],
)
def test_command_prints_its_measurement(name, arguments, expected_pattern, run_command, capsys):
    run_command(name, *arguments)
    assert re.search(expected_pattern, capsys.readouterr().out)


@pytest.mark.slow
def test_devices_command_agrees_with_cpu(run_command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command("devices", "--epochs", "1", "--images", "4")
    assert not exit_info.value.code
    assert "guided-square: " in capsys.readouterr().out
