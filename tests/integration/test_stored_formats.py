"""Files stored by earlier releases load without loss. Never regenerate those in tests/stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.defenses.recipes.madry import madry
from unmask.errors import UnmaskError
from unmask.evaluation.metrics import RobustnessMetrics
from unmask.evaluation.report_samples import ReportSamples
from unmask.evaluation.strategy_names import StrategyName
from unmask.evaluation.verdict_rule import Verdict
from unmask.jobs.store.job_store import JobStore
from unmask.models.checkpoint import ModelConfig, load_checkpoint
from unmask.reporting.summary import Summary
from unmask.reporting.sweep_summary import SweepSummary
from unmask.training.trainer import Training, train_classifier

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FORMAT_1, RELEASE_0_5 = STORED_DIRECTORY / "1", STORED_DIRECTORY / "0.5.0"
VERDICT_RENAMES = {
    "holds": "robust",
    "PGD flatters it": "overestimated by PGD",
    "only seemed to": "gradient masking",
    "broken": "not robust",
}
LABEL_RENAMES = {
    "opening": "initial pgd",
    "rivals": "target screening",
    "polish": "refinement",
    "targeted": "targeted pgd",
    "detour": "reject bypass",
    "relaxed": "constraint relaxation",
    "plain gradient": "standard gradient",
    "last layer": "internal logits",
    "your stand-in": "custom approximation",
    "your loss": "custom loss",
    "your starts": "custom starts",
}
EXPECTED_LOGITS = json.loads((STORED_DIRECTORY / "checkpoints/expected_logits.json").read_text())


@pytest.fixture(scope="module")
def workspace_0_5(tmp_path_factory):
    """A workspace after `unmask run` and `unmask sweep` of 0.5.0, without its git directory."""
    directory = tmp_path_factory.mktemp("workspace")
    shutil.unpack_archive(RELEASE_0_5 / "workspace.tar.xz", directory)
    return directory


def test_store_imports_stage_output_of_format_1(tmp_path):
    store = JobStore(tmp_path)
    store.import_result(store.load_if_valid(FORMAT_1 / "job"))
    record = json.loads((FORMAT_1 / "job/record.json").read_text())
    assert json.loads((tmp_path / "store" / record["key"] / "record.json").read_text()) == record


def test_checkpoint_of_format_1_reproduces_logits():
    model, model_config = load_checkpoint(FORMAT_1 / "job/model.safetensors")
    expected_logits = json.loads((FORMAT_1 / "job/record.json").read_text())["result"]["scores"]
    assert (model_config.classes, model_config.reject_class) == (("ant", "bee"), 2)
    assert model(torch.full((1, 1, 2, 2), 0.5)).flatten().tolist() == pytest.approx(
        expected_logits, abs=1e-5
    )


def migrate_summary_text(path):
    """Return the expected content of a summary of format 1, after it has been opened and saved."""
    text = path.read_text().replace('"format": 1', '"format": 2')
    for old, new in VERDICT_RENAMES.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    summary = json.loads(text)
    summary.get("test", summary).update(format=3, threats={}, qualifiers=[])
    return summary


def test_sweep_summary_keeps_metrics_and_migrates_verdicts(workspace_0_5):
    for path in (FORMAT_1 / "sweep.json", workspace_0_5 / "results/sweep/summary.json"):
        summary = SweepSummary.from_dict(json.loads(path.read_text()))
        assert summary.to_dict() == migrate_summary_text(path) | {"format": 3}


def test_run_summary_migrates_verdicts(workspace_0_5):
    path = workspace_0_5 / "results/summary.json"
    summary = Summary.from_dict(json.loads(path.read_text()))
    assert summary.to_dict() == migrate_summary_text(path)
    assert {"robust", "gradient masking"} <= {row.verdict for row in summary.rows}


def assert_result_migrates(stored):
    """Every stored value survives loading and saving, apart from the renamed strategy labels."""
    loaded = json.loads(json.dumps(RobustnessMetrics.from_dict(stored).to_dict()))
    expected = stored | {
        "format": 5,
        "broken_by": [LABEL_RENAMES.get(label, label) for label in stored["broken_by"]],
        "found_by": {
            LABEL_RENAMES.get(label, label): count for label, count in stored["found_by"].items()
        },
    }
    derived_keys = {"masking_suspected", "masking_evidence", "warnings", "tally"}
    for key in stored.keys() - derived_keys:
        assert loaded[key] == expected[key], key
    assert stored["tally"].items() <= loaded["tally"].items()
    assert loaded["verdict"] in list(Verdict)
    assert json.loads(json.dumps(RobustnessMetrics.from_dict(loaded).to_dict())) == loaded


def test_result_keeps_metrics_and_migrates_labels():
    record = json.loads((FORMAT_1 / "job/record.json").read_text())
    assert_result_migrates(record["result"]["audit"])
    stored = json.loads((RELEASE_0_5 / "result.json").read_text())
    assert_result_migrates(stored)
    expected_counts = {"initial pgd": 10, "refinement": 1, "audit": 1}
    assert RobustnessMetrics.from_dict(stored).found_by == expected_counts


def test_result_of_format_3_opens_without_execution():
    stored = json.loads((STORED_DIRECTORY / "0.7.0/result.json").read_text())
    assert_result_migrates(stored)
    assert RobustnessMetrics.from_dict(stored).execution is None


def test_workspace_audits_migrate_labels(workspace_0_5):
    paths = workspace_0_5.glob("artifacts/evaluate/attack_*/record.json")
    audits = [json.loads(path.read_text())["result"]["audit"] for path in paths]
    assert any(audit["found_by"].keys() & LABEL_RENAMES.keys() for audit in audits)
    for audit in audits:
        assert_result_migrates(audit)
        assert set(RobustnessMetrics.from_dict(audit).found_by) <= {*StrategyName, "audit"}


@pytest.mark.parametrize(
    ("format_version", "attack", "is_migrated"),
    [(1, "audit", True), (2, "audit", True), (3, "audit", False), (2, "polish", False)],
)
def test_from_dict_migrates_labels_only_in_earlier_audits(format_version, attack, is_migrated):
    labels = ["", "clean", "square", *LABEL_RENAMES]
    stored = json.loads((RELEASE_0_5 / "result.json").read_text()) | {
        "format": format_version,
        "attack": attack,
        "broken_by": labels,
        "clean_right": [label != "clean" for label in labels],
    }
    expected = ["", "clean", "square", *LABEL_RENAMES.values()] if is_migrated else labels
    assert RobustnessMetrics.from_dict(stored).broken_by == expected


@pytest.mark.parametrize("stored_type", [RobustnessMetrics, Summary, SweepSummary])
def test_from_dict_rejects_newer_format(stored_type):
    with pytest.raises(UnmaskError, match="newer Unmask"):
        stored_type.from_dict({"format": 99})


@pytest.mark.parametrize("file_name", EXPECTED_LOGITS)
def test_checkpoint_reproduces_logits_with_each_wrapper(file_name):
    model, model_config = load_checkpoint(STORED_DIRECTORY / "checkpoints" / file_name)
    torch.manual_seed(0)
    logits = model(torch.linspace(0, 1, 8).view(2, 1, 2, 2))
    expected = torch.tensor(EXPECTED_LOGITS[file_name])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)
    assert model_config.reject_class == (3 if expected.shape[1] == 4 else None)


def test_training_resumes_from_stored_state(tmp_path):
    images = (np.arange(64 * 4) * 37 % 256).astype(np.uint8).reshape(64, 2, 2, 1)
    dataset = ImageDataset(images, np.arange(64) % 2, ("ant", "bee"))
    progress = []
    model, history = train_classifier(
        ModelConfig("mlp", (1, 2, 2), dataset.classes, options={"width": 6}),
        madry(ThreatModel(0.05), steps=2),
        dataset,
        Training(4, 16, precision="float32"),
        resume_path=Path(shutil.copy(RELEASE_0_5 / "resume_state.pt", tmp_path)),
        on_progress=progress.append,
    )
    assert progress[0] > 0.5 and len(history) == 4
    expected = load_file(RELEASE_0_5 / "resumed_weights.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, atol=1e-4, rtol=0)


def test_workspace_job_results_are_intact(workspace_0_5):
    store = JobStore(workspace_0_5 / ".unmask")
    results = [store.get_by_key(key) for key in store.list_local_keys()]
    assert all(results)
    kinds = {result.record.kind for result in results}
    assert kinds >= {"task", "train", "wrap", "attack", "rejection", "sweep"}


def test_run_summary_keeps_metrics(workspace_0_5):
    summary = Summary.from_dict(json.loads((workspace_0_5 / "results/summary.json").read_text()))
    assert summary.get_metrics() == json.loads((workspace_0_5 / "results/metrics.json").read_text())


def test_report_samples_keep_images(workspace_0_5):
    path = workspace_0_5 / "artifacts/evaluate/attack_madry_seed0_images_0-59/exhibit.npz"
    samples = ReportSamples.load(path)
    with np.load(path) as arrays:
        for name in set(arrays) - {"curve", "curve_images"}:
            assert np.array_equal(getattr(samples, name), arrays[name])
