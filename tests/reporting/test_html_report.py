"""The HTML report: embedded resources, escaping, robustness curves and published results."""

import base64
import csv
import sys

import numpy as np
import pytest
import torch
from conftest import Linear
from helpers.browser import Page, needs_chromium, render_page
from PIL import Image

import unmask
from benchmarks.commands import create_workspace
from benchmarks.in_process import compute_stages
from unmask.cli import main
from unmask.data.sources.bundled import font_letters
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.report_sampling import collect_report_samples
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.report_builder import build_run_report
from unmask.jobs.results import read_evaluation, summarize_evaluations
from unmask.jobs.workspace import Workspace
from unmask.reporting.published_results import compare_with_published

MODEL_NAME = "=<b>&$x_1$"
CLASS_NAMES = ["<script>document.title='run'</script>", "=1+1", '"><img src=x>']
ROBUST_BAR_COLOR, CURVE_COLOR = (0x1F, 0x5F, 0xA8), (0x1F, 0x77, 0xB4)


@pytest.fixture(scope="module")
def report_and_model(tmp_path_factory):
    """The path of the report that `unmask audit` writes for a linear model, and that model."""
    directory, model = tmp_path_factory.mktemp("report"), Linear(classes=3, count=90)
    torch.save({"weight": model.weight.detach()}, directory / "net.pt")
    source = "from conftest import Linear\nnet = Linear(classes=3)\n"
    (directory / f"{MODEL_NAME}.py").write_text(source)
    np.savez(directory / "test.npz", images=model.images, labels=model.labels, classes=CLASS_NAMES)
    arguments = (
        f"--model {MODEL_NAME}.py:net --weights net.pt --data test.npz --eps 8/255 "
        "--report out.html"
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.chdir(directory)
        patch.setattr(sys, "argv", ["unmask", "audit", *arguments.split()])
        main()
    return directory / "out.html", model


def read_downloads(path):
    return {
        attributes["download"]: base64.b64decode(attributes["href"].partition(",")[2])
        for _, attributes in Page(path.read_text()).tags
        if "download" in attributes
    }


def test_report_curve_matches_closed_form(report_and_model):
    path, model = report_and_model
    downloads = read_downloads(path)
    assert downloads["curves.pdf"].startswith(b"%PDF")
    rows = list(csv.DictReader(downloads["curves.csv"].decode().splitlines()))[::25]
    accuracies = [float(row["robust_accuracy"]) for row in rows]
    expected = [model.compute_robust_mask(float(row["eps"])).numpy().mean() for row in rows]
    assert len(set(accuracies)) > 5 and accuracies == pytest.approx(expected, abs=1.1 / 90)


def test_report_has_accuracy_per_class(report_and_model):
    path, model = report_and_model
    rows = csv.DictReader(read_downloads(path)["classes.csv"].decode().splitlines())
    is_robust = model.compute_robust_mask(8 / 255).numpy()
    expected = [is_robust[model.labels.numpy() == label].mean() for label in range(3)]
    assert [float(row["robust_accuracy"]) for row in rows] == pytest.approx(expected, abs=1e-6)


def test_report_embeds_all_resources_and_escapes_exported_names(report_and_model):
    path, model = report_and_model
    tags = [attributes for _, attributes in Page(path.read_text()).tags]
    uris = [tag[name] for tag in tags for name in ("src", "href") if name in tag]
    assert len(uris) >= 15 and all(uri.startswith("data:") for uri in uris)
    downloads = read_downloads(path)
    csv_text, latex = downloads["table.csv"].decode(), downloads["table.tex"].decode()
    (row,) = csv.DictReader(csv_text.splitlines())
    assert row["defence"].startswith(f"'{MODEL_NAME}")
    expected_accuracy = int(model.compute_robust_mask(8 / 255).sum()) / 90
    assert float(row["robust_accuracy"]) == pytest.approx(expected_accuracy, abs=1e-5)
    assert r"=\textless{}b\textgreater{}\&\$x\_1\$.py" in latex


@needs_chromium
def test_report_renders_robust_accuracy_first_and_markup_as_text(report_and_model, tmp_path):
    path, model = report_and_model
    page = render_page(path.as_uri(), tmp_path / "page.png")
    assert f"Audit of {MODEL_NAME}.py:net with net.pt" in page.texts
    assert set(CLASS_NAMES) <= set(page.texts) and "script" not in dict(page.tags)
    accuracy_text = f"{100 * model.compute_robust_mask(8 / 255).float().mean():.1f}"
    assert page.texts.index(accuracy_text) < page.texts.index("Robust accuracy versus ε")
    histogram = Image.open(tmp_path / "page.png").convert("RGB").getcolors(2**24)
    assert {ROBUST_BAR_COLOR, CURVE_COLOR} <= {color for _, color in histogram}


def test_collect_report_samples_selects_adversarial_examples():
    model = Linear(count=100, spread=0.4)
    result = unmask.audit(model, model.images, model.labels, 0.02)
    evaluator = Evaluator(model=model, eps=0.02)
    samples = collect_report_samples(evaluator, model.images, model.labels, result.adversarial)
    predictions = model(torch.tensor(samples.attacked).permute(0, 3, 1, 2)).argmax(1).tolist()
    assert samples.answers == predictions and all(np.not_equal(predictions, samples.labels))


def test_compare_with_published_requires_matching_configuration():
    options = {"eta": 6.0, "delta": 0.75, "steps": 1}
    spec = {"recipe": "mask-at", "architecture": "wide-resnet", "options": options}
    spec["threat"] = {"norm": "linf", "eps": 8 / 255}
    measured = {"Clean": 0.9, "PGD-20": 0.7, "FAB": 0}

    def compare_spec(dataset="cifar10", **overrides):
        return [
            (result.metric, result.published_percentage, result.measured_percentage)
            for result in compare_with_published("m", dataset, spec | overrides, measured)
        ]

    assert compare_spec() == [("Clean", 93.4, 90), ("PGD-20", 74.5, 70)]
    assert not compare_spec("mnist")
    assert not compare_spec(architecture="small-cnn")
    assert not compare_spec(options=options | {"eta": 2})
    assert not compare_spec(threat={"norm": "l2", "eps": 1})
    assert compare_spec("mnist", recipe="dustbin", architecture="lenet") == [("Clean", 99.48, 90)]


def test_build_run_report_includes_published_dustbin_results(tmp_path, monkeypatch, digits):
    digits["train"][:700].save(tmp_path / "mnist.npz")
    font_letters("train").take_first(60).load().save(tmp_path / "notMNIST_small.npz")
    overrides = {
        "data": {"source": "mnist.npz", "validation": 10, "test": 12},
        "threat__eps": 0.2,
        "model__architecture": "lenet",
        "train__epochs": 2,
        "interpolate__count": 20,
        "surrogate__beta": [],
        "defend": {"dustbin": {}},
        "outliers": {"letters": {"source": "notMNIST_small.npz", "train": 30, "test": 20}},
        "evaluate": {"curve": 0, "diagnostics": {"black-box": {"cw_images": 0}}},
    }
    monkeypatch.chdir(create_workspace(tmp_path, **overrides))
    experiment = Experiment(Workspace.from_cwd())
    evaluation_jobs = compute_stages(experiment)
    evaluations = [read_evaluation(experiment, jobs) for jobs in evaluation_jobs]
    summary = summarize_evaluations(evaluations, experiment)
    report = build_run_report(experiment, evaluation_jobs, evaluations, summary)

    results = {result.metric: result for result in report.published_metrics}
    assert len(results) == 7
    assert results["Black-box DeepFool error"].published_percentage == 4.8
    rejection = results["Rejection rate on notmnist"]
    assert rejection.published_percentage == 99.98
    assert rejection.measured_percentage == 100 * evaluations[0].rejection_rates["letters"]

    arguments = "m", "mnist", evaluation_jobs[0].model_job.spec, dict.fromkeys(results, 0.5)
    assert not list(compare_with_published(*arguments, ["omniglot"]))
    assert len(list(compare_with_published(*arguments, ["notmnist"], {"eps": 0.3}))) == 3
