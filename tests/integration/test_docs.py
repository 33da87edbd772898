"""The manual's examples run, and its links resolve."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, Linear
from ruamel.yaml import YAML
from typer.main import get_command

import unmask
from benchmarks.commands import create_workspace
from benchmarks.in_process import compute_stages
from unmask.cli import app
from unmask.data.tensors import to_tensors
from unmask.evaluation.audit.config import AuditConfig
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.results import read_evaluation
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.workspace import Workspace

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_yaml_example(page, index=0):
    return YAML().load(read_code_blocks(page, "yaml")[index])


def read_python_example(page):
    return "\n\n".join(read_code_blocks(page, "python"))


def read_commands(page):
    """Return the argument lists of the page's `unmask` commands."""
    lines = re.split(r"\n|&&|;", "\n".join(read_code_blocks(page, "sh")))
    return [shlex.split(line, comments=True) for line in lines if line.strip().startswith("unmask")]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.fixture
def enter_workspace(tmp_path, monkeypatch):
    """Create a workspace with the given sections of params.yaml, and change into it."""

    def create_and_enter(sections):
        monkeypatch.chdir(create_workspace(tmp_path, **sections))
        return tmp_path / "params.yaml"

    return create_and_enter


@pytest.mark.filterwarnings("ignore:clean accuracy")  # the threshold rejects most samples
def test_audit_examples_keep_provably_robust_samples():
    model = Linear()
    namespace = {"torch": torch, "labels": model.labels}
    namespace |= dict.fromkeys(("images", "earlier_examples"), model.images)
    namespace |= dict.fromkeys(("model", "other", "smooth_model"), model)
    expected_robust = model.compute_robust_mask(8 / 255)
    for page in ("README.md", "docs/audit.md"):
        for block in read_code_blocks(page, "python"):
            exec(block, namespace)
            if "guarded" not in block:
                assert namespace["result"].robust[expected_robust].all()


def test_diagnostics_examples_run(tmp_path, enter_workspace):
    params_path = enter_workspace(read_yaml_example("docs/diagnostics.md"))
    diagnostic = ExperimentSpec(read_params(params_path)).diagnostics[-1]
    assert len(diagnostic.models) == 2
    assert diagnostic.surrogates == ["surrogate beta=1", "natural", "pooled"]

    model = Linear()
    namespace = {"model": model, "other": model, "images": model.images, "labels": model.labels}
    exec(read_python_example("docs/diagnostics.md"), namespace)
    assert len(list(tmp_path.glob("diagnostics/*"))) == 6  # CSV, PNG and PDF of each


def test_dustbin_examples_run(tmp_path, enter_workspace, digits, digit_tensors):
    spec = ExperimentSpec(read_params(enter_workspace(read_yaml_example("docs/dustbin.md"))))
    assert spec.needs_outlier_ranking
    assert spec.trained_surrogates[-1].name == "naive"

    namespace = {"images": digit_tensors[0][:50], "labels": digit_tensors[1][:50]}
    namespace["train_images"], namespace["train_labels"] = to_tensors(digits["train"][:1000])
    namespace["validation_images"] = to_tensors(digits["train"][-200:])[0]
    exec(read_python_example("docs/dustbin.md"), namespace)
    _, letters_row, audit_row = namespace["outliers"].rows
    assert letters_row["rejection"] > 0.9
    assert audit_row["error"] > 0.8
    suffixes = [path.suffix for path in tmp_path.glob("diagnostics/*")]
    assert [suffixes.count(suffix) for suffix in (".csv", ".png", ".pdf")] == [4, 6, 6]


def test_training_example_returns_model_in_evaluation_mode(digit_tensors):
    images, labels = digit_tensors
    namespace = {"images": images, "labels": labels}
    exec(read_python_example("docs/parameters.md"), namespace)
    assert namespace["model"](images).shape == (200, 10)
    assert not namespace["model"].training


def test_defenses_example_expands_to_eight_models(enter_workspace):
    params_path = enter_workspace(read_yaml_example("docs/parameters.md", 1))
    assert len(ExperimentSpec(read_params(params_path)).defenses) == 8


def test_threats_example_validates(enter_workspace):
    example = read_yaml_example("docs/parameters.md")
    example["evaluate"]["attacks"] = {"pgd": {}}
    ExperimentSpec(params := read_params(enter_workspace(example)))
    assert list(params.evaluate.threats) == ["l2", "sparse", "targeted", "png"]


def test_sweep_and_cluster_examples_validate(enter_workspace):
    enter_workspace(read_yaml_example("docs/sweeps.md") | read_yaml_example("docs/clusters.md"))
    space = SearchSpace(Experiment(Workspace.from_cwd()))
    assert space.validate_and_get_max_workers() == 1
    assert space.trial_count == 30
    assert len(space.dimensions) == 3


def test_cli_parses_every_documented_command():
    """Other tests run each of these commands in a workspace."""
    commands = [command for page in PAGES for command in read_commands(page)]
    assert len(commands) > 15
    for _, name, *arguments in commands:
        unbracketed_arguments = [argument.strip("[]") for argument in arguments]
        get_command(app).commands[name].make_context(name, unbracketed_arguments)


def test_audit_commands_write_json_and_report(tmp_path, monkeypatch):
    model = Linear()
    torch.save({"weight": model.weight.detach()}, tmp_path / "net.pt")
    (tmp_path / "my_net.py").write_text("from conftest import Linear as build\n")
    np.savez(tmp_path / "test.npz", images=model.images, labels=model.labels)
    monkeypatch.chdir(tmp_path)
    for command in read_commands("README.md") + read_commands("docs/audit.md"):
        if "my_net.py:build" in command:
            app(command[1:], standalone_mode=False)
    expected_robust = model.compute_robust_mask(8 / 255).tolist()
    assert json.loads(Path("out.json").read_text())["robust"] == expected_robust
    assert "Audit of my_net.py:build" in Path("out.html").read_text()


def test_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
            relative_path, _, anchor = target.partition("#")
            linked_path = page.parent / relative_path if relative_path else page
            assert linked_path.exists(), (page, target)
            if anchor:
                assert anchor in list_anchors(linked_path), (page, target)


def test_pages_named_in_source_exist():
    for path in [ROOT / "params.yaml", *ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.yaml")]:
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text()):
            assert (ROOT / page).exists(), (path, page)


def test_documented_benchmark_modules_exist():
    for page in PAGES:
        for module in re.findall(r"python -m (benchmarks(?:\.\w+)+)", page.read_text()):
            assert find_spec(module), (page, module)


def test_method_constants_match_audit_config():
    table_rows = re.findall(r"\| `(\w+)` \| ([\d.]+) \|", (ROOT / "docs/method.md").read_text())
    assert len(table_rows) == 10
    for field_name, value in table_rows:
        assert getattr(AuditConfig(), field_name) == float(value), field_name


def test_api_overview_lists_every_export():
    overview = (ROOT / "docs/api.md").read_text()
    assert [name for name in unmask.__all__ if f"`{name}`" not in overview] == []


def test_extension_examples_run_in_pipeline(enter_workspace):
    enter_workspace(read_yaml_example("docs/extending.md"))
    Path("mine.py").write_text(read_python_example("docs/extending.md"))
    experiment = Experiment(Workspace.from_cwd())
    for row in compute_stages(experiment):
        evaluation = read_evaluation(experiment, row)
        custom_attack, audit = evaluation.attacks["corners"], evaluation.audit
        assert custom_attack.clean_accuracy > 0.9
        assert evaluation.attacks["momentum"].tally.backward_passes > 0
        assert evaluation.attacks["transferred"].tally.surrogate_passes > 0
        if row.name == "coarse":  # rounding blocks the custom attack's gradients
            assert audit.robust_accuracy < custom_attack.robust_accuracy
        elif row.name == "adversarial":
            assert 0.8 < audit.robust_accuracy <= custom_attack.robust_accuracy
        else:
            assert audit.is_robust == custom_attack.is_robust


def test_extension_recipe_trains_robust_model(tmp_path, monkeypatch, digits, digit_tensors):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(read_python_example("docs/extending.md"))
    train_images, train_labels = to_tensors(digits["train"][:2000])
    training = unmask.Training(epochs=4, precision="float32")

    def measure_robust_accuracy(recipe):
        model = unmask.train(recipe, train_images, train_labels, eps=0.15, training=training)
        return unmask.attack("mine.py:corners", model, *digit_tensors, eps=0.15).robust_accuracy

    natural_accuracy = measure_robust_accuracy("natural")
    assert measure_robust_accuracy("mine.py:pgd_training") > natural_accuracy + 0.15
