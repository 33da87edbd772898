"""Honest evidence verifies, forged evidence does not, and results describe themselves."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import ROOT, Linear
from PIL import Image

import unmask
from unmask import InputError, VerificationError, verify_evidence
from unmask.data.sources.npz import open_npz
from unmask.evaluation.evidence.export import save_evidence
from unmask.evaluation.metrics import RobustnessMetrics, concatenate_metrics, merge_worst_case
from unmask.evaluation.runner import AttackRunner

EPS = 4 / 255
MODEL = Linear(count=60)
IMAGES = (MODEL.images * 255).round() / 255
LABELS = MODEL(IMAGES).argmax(1)
LABELS[:2] = (LABELS[:2] + 1) % 10
MASK = torch.arange(36).view(6, 6) >= 6


def run_attack(model=MODEL, images=IMAGES, eps=EPS, **options):
    return unmask.attack("pgd", model, images, LABELS, eps, **options)


def forge(path, modify):
    """Rewrite the file after `modify` has changed its arrays and its parsed `metadata`."""
    file = SimpleNamespace(**np.load(path))
    file.metadata = json.loads(file.metadata.item())
    modify(file)
    np.savez(path, **vars(file) | {"metadata": json.dumps(file.metadata)})


def claim_success(file, name="pgd", **overrides):
    """Mark a robust image as not robust, with consistent figures."""
    index = file.metadata["robust"].index(True)
    file.metadata["broken_by"][index] = name
    for key, value in overrides.items():
        file.metadata[key][index] = value
    file.metadata |= RobustnessMetrics.from_dict(file.metadata).to_dict()


@pytest.fixture(scope="module")
def result():
    return unmask.audit(MODEL, IMAGES, LABELS, EPS)


@pytest.mark.parametrize("attacked_only", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": "l2", "eps": 0.15},
        {"norm": "l1", "eps": 0.6},
        {"targets": "random", "eps": 0.05},
        {"mask": torch.stack([MASK, MASK.T] * 30), "quantize": True},
        {"model": unmask.Thresholded(MODEL, 0.4)},
    ],
)
def test_evidence_proves_reported_accuracy(options, attacked_only, tmp_path, monkeypatch):
    monkeypatch.setattr("unmask.evaluation.runner.MAX_CHUNK_VALUES", 108 * 8)
    result = run_attack(**options)
    path = result.save_adversarial(tmp_path / "a.npz", attacked_only=attacked_only)
    model = copy.deepcopy(options.get("model", MODEL))
    verification = verify_evidence(path, model, IMAGES, LABELS, batch_size=7)
    assert verification.robust_accuracy == result.robust_accuracy
    assert verification.verified_count == sum(result.found_by.values()) > 0
    assert f"at most {result.robust_accuracy:.2%}" in str(verification)
    assert len(open_npz(path)) == (verification.verified_count if attacked_only else 60)


def test_verification_takes_one_pass_per_image_and_example(result, tmp_path):
    image_counts = []

    def model(images):
        image_counts.append(len(images))
        return MODEL(images)

    verification = verify_evidence(
        result.save_adversarial(tmp_path / "a.npz"), model, IMAGES, LABELS
    )
    assert [count for count in image_counts if count > 16] == [60, verification.verified_count]


FORGERIES = {
    "outside the linf ball": lambda file: np.put(file.images, 0, 1 - file.images.flat[0].round()),
    "NaN": lambda file: np.put(file.images, 0, np.nan),
    r"outside \[0, 1\]": lambda file: np.put(file.images, 0, -1e-7),
    "outside the linf ball with eps 0.0156": lambda file: file.metadata.update(eps=0.0156),
    "outside the l2 ball": lambda file: file.metadata.update(norm="l2"),
    "indices must be distinct": lambda file: np.put(file.indices, 1, 0),
    r"in \[0, 60\)": lambda file: np.put(file.indices, -1, 60),
    "increasing integers": lambda file: np.put(file.indices, 0, -1),
    "labels differs": lambda file: np.put(file.labels, 0, file.labels[0] + 1),
    "claims robust_accuracy": lambda file: file.metadata.update(robust_accuracy=0.01),
    "claims images": lambda file: file.metadata.update(images=10_000),
    "claims example_count": lambda file: file.metadata.update(example_count=1),
    "omitted_count is 5": lambda file: file.metadata.update(omitted_count=5),
    "not adversarial": claim_success,
    "example that is not adversarial": lambda file: claim_success(file, "clean"),
    "another clean prediction": lambda file: claim_success(file, "clean", clean_right=False),
    "adversarial for this model": lambda file: file.metadata.update(targets=[3] * 60),
    "mask does not match": lambda file: vars(file).update(mask=MASK[None, None].numpy()),
    "parameters differ": lambda file: file.metadata["model"].update(digest="0"),
    "digests differ": lambda file: file.metadata["data"].update(digest="0"),
    "refers to image 60": lambda file: file.metadata["data"].update(indices=[*range(1, 61)]),
    "data indices must be": lambda file: file.metadata["data"].update(indices=[0] * 60),
    "expected 60 H×W×C": lambda file: vars(file).update(images=file.images[1:]),
    "has shape": lambda file: vars(file).update(images=file.images[:, :1]),
    "clean_right must be": lambda file: file.metadata["clean_right"].pop(),
    "malformed": lambda file: file.metadata.pop("eps"),
}


@pytest.mark.parametrize("message", FORGERIES)
def test_forged_evidence_fails(message, result, tmp_path):
    path = result.save_adversarial(tmp_path / "a.npz")
    forge(path, lambda _: None)
    verify_evidence(path, MODEL, IMAGES, LABELS)
    forge(path, FORGERIES[message])
    with pytest.raises(VerificationError, match=message):
        verify_evidence(path, MODEL, IMAGES, LABELS)


def test_violation_of_mask_quantization_or_reject_class_fails(tmp_path):
    model = unmask.Thresholded(MODEL, 0.4)
    result, path = run_attack(model, mask=MASK, quantize=True), tmp_path / "a.npz"

    def change_pixel(file, index, change):
        file.images = file.images / np.float32(255)
        file.images.flat[index] += change

    for modify, message in (
        (lambda file: change_pixel(file, 0, 1 / 255), "outside the mask"),
        (lambda file: change_pixel(file, 50, 1e-3), "not an 8-bit image"),
        (lambda file: file.metadata.update(reject_class=None), "reject_class is 10"),
    ):
        forge(result.save_adversarial(path), modify)
        with pytest.raises(VerificationError, match=message):
            verify_evidence(path, model, IMAGES, LABELS)


def test_other_model_or_data_fails(result, tmp_path):
    path, other_model = result.save_adversarial(tmp_path / "a.npz"), copy.deepcopy(MODEL)
    other_model.weight.data[0, 0] += 1e-4
    other_images = IMAGES.clone()
    other_images[59, 0, 0, 0] += 1 / 255
    for model, images, labels, message in (
        (other_model, IMAGES, LABELS, "parameters differ"),
        (unmask.Normalized(MODEL, [0.0], [0.8]), IMAGES, LABELS, "scores on the clean images"),
        (lambda x: MODEL.forward(x) * 1.01, IMAGES, LABELS, "scores on the clean images"),
        (MODEL, other_images, LABELS, "first at index 59"),
        (MODEL, IMAGES, LABELS.roll(1), "labels differ"),
        (MODEL, IMAGES[:59], LABELS[:59], "there are 59 images"),
    ):
        with pytest.raises(VerificationError, match=message):
            verify_evidence(path, model, images, labels)


@pytest.mark.parametrize("options", [{"mask": MASK}, {"norm": "l1", "eps": 0.6}])
def test_rounding_of_another_processor_passes(options, tmp_path):
    images = IMAGES + 0.5 / 255 * (IMAGES < 1)  # the worst case for a digest of rounded pixels
    result = run_attack(images=images, **options)
    path = result.save_adversarial(tmp_path / "a.npz").rename(tmp_path / "renamed")
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    other_images = (images + 2e-7 * noise).clamp(0, 1)
    verification = verify_evidence(path, lambda x: MODEL(x) * (1 + 1e-6), other_images, LABELS)
    assert verification.robust_accuracy == result.robust_accuracy


def test_curve_evidence_proves_distances(tmp_path):
    curve = unmask.find_min_distances(MODEL, IMAGES, LABELS, norm="l2")
    path = curve.result.save_adversarial(tmp_path / "a.npz")
    verification = verify_evidence(path, MODEL, IMAGES, LABELS)
    assert verification.distances == pytest.approx(curve.distances.tolist())
    assert verification.get_robust_accuracy(0.1) == curve.get_robust_accuracy(0.1)
    # A bias as small as rounding error leaves some examples unproven, and refutes none.
    biased = verify_evidence(path, lambda x: MODEL(x) + 1e-4 * torch.arange(10), IMAGES, LABELS)
    assert biased.verified_count + biased.borderline_count == 58 > biased.verified_count
    forge(path, lambda file: file.metadata["distances"].__setitem__(5, 1e-4))
    with pytest.raises(VerificationError, match="image 5 has another distance"):
        verify_evidence(path, MODEL, IMAGES, LABELS)


@pytest.mark.parametrize(
    ("model", "protocol"),
    [
        (unmask.logit_noise(MODEL, std=0.3), "majority"),
        (lambda images: MODEL(images - images.mean(0) + 0.5), "batch_context"),
    ],
)
def test_verification_follows_protocol(model, protocol, tmp_path):
    result = run_attack(model)
    path = result.save_adversarial(tmp_path / "a.npz")
    forge(path, lambda file: file.metadata.update(seed=1))  # other noise, as on another device
    verification = verify_evidence(path, model, IMAGES, LABELS)
    assert protocol in verification.protocol
    assert verification.robust_accuracy == pytest.approx(result.robust_accuracy, abs=0.06)
    forge(path, lambda file: vars(file).update(images=IMAGES.permute(0, 2, 3, 1).numpy().copy()))
    with pytest.raises(VerificationError, match="not adversarial"):
        verify_evidence(path, model, IMAGES, LABELS)


def test_truncated_evidence_proves_only_its_examples(result, tmp_path):
    runner, indices = AttackRunner(model=MODEL, eps=EPS), list(range(59, 9, -1))
    subset = runner.verify(IMAGES[indices], LABELS[indices], result.adversarial[indices])
    options = {"model_name": "m", "data_name": "d", "data_indices": indices, "max_example_count": 3}
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for path in paths:
        omitted_count = save_evidence(path, runner, IMAGES[indices], subset, **options)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    verification = verify_evidence(paths[0], MODEL, IMAGES, LABELS)
    assert verification.omitted_count == omitted_count == sum(subset.found_by.values()) - 3
    assert verification.robust_accuracy == 47 / 50 and "NOT proven" in str(verification)


@pytest.mark.parametrize("quantize", [True, False])
def test_png_files_are_adversarial_and_inside_ball(quantize, tmp_path):
    eps = 3.9 / 255  # rounding to the nearest level would leave the ball
    result = run_attack(eps=eps, quantize=quantize)
    if quantize:
        directory = result.save_adversarial(tmp_path / "adv.png")
    else:
        with pytest.raises(InputError, match="quantize=True"):
            result.save_adversarial(tmp_path / "adv.png")
        with pytest.raises(InputError, match="model is not that of the result"):
            result.save_adversarial(tmp_path / "adv.png", model=Linear(seed=1), images=IMAGES)
        with pytest.warns(UserWarning, match="not adversarial after rounding"):
            directory = result.save_adversarial(tmp_path / "adv.png", model=MODEL, images=IMAGES)
    assert list(tmp_path.iterdir()) == [directory] == [tmp_path / "adv"]
    paths = list(directory.glob("*/*.png"))
    for path in paths:
        image = torch.tensor(np.array(Image.open(path))).permute(2, 0, 1) / 255
        assert (image - IMAGES[int(path.stem)]).abs().max() <= eps
        assert MODEL(image[None]).argmax() != LABELS[int(path.stem)] == int(path.parent.name)
    assert verify_evidence(directory, MODEL, IMAGES, LABELS).verified_count == len(paths) > 5


def test_png_export_replaces_only_earlier_export(tmp_path):
    result = run_attack(quantize=True, mask=MASK)
    for _ in range(2):
        directory = result.save_adversarial(f"{tmp_path}/adv/")
    (directory / "notes.txt").touch()
    with pytest.raises(InputError, match="earlier export"):
        result.save_adversarial(directory)
    with pytest.raises(InputError, match=r"only as \.npz or \.png"):
        result.save_adversarial(tmp_path / "adv.jpg")


def test_files_of_release_0_8_open():
    directory = ROOT / "tests/stored/0.8.0"
    stored = json.loads((directory / "result.json").read_text())
    metrics = RobustnessMetrics.from_dict(stored)
    loaded = json.loads(json.dumps(metrics.to_dict()))
    assert all(loaded[key] == stored[key] for key in stored.keys() - {"format", "tally"})
    assert (metrics.true_labels, metrics.per_class, metrics.threat_qualifiers) == (None, None, ())
    assert open_npz(directory / "adversarial.npz").load().images.shape == (12, 4, 4, 3)
    with pytest.raises(InputError, match=r"Unmask 0\.8"):
        verify_evidence(directory / "adversarial.npz", MODEL, IMAGES, LABELS)


def test_json_names_inputs_and_has_per_class_figures(result):
    stored = json.loads(result.to_json())
    assert (stored["model"]["name"], stored["labels"]) == ("Linear", LABELS.tolist())
    assert len(stored["model"]["digest"]) == len(stored["data"]["digest"]) == 64
    assert stored["versions"]["torch"] in torch.__version__
    for row in stored["per_class"]:
        is_robust = result.robust[row["label"] == LABELS]
        assert row["robust_accuracy"] == int(is_robust.sum()) / row["images"]
    assert RobustnessMetrics.from_dict(stored).true_labels == LABELS.tolist()


def test_robustbench_entry_reports_no_autoattack_figure(result):
    entry = result.to_robustbench(dataset="cifar10")
    assert (entry["eps"], entry["clean_acc"], entry["dataset"]) == ("4/255", "96.67", "cifar10")
    assert float(entry["reported"]) == pytest.approx(100 * result.robust_accuracy, abs=0.005)
    assert entry["autoattack_acc"] is None and "Unmask" in entry["footnote"]
    with pytest.raises(InputError, match="cannot be set"):
        result.to_robustbench(autoattack_acc="1")
    with pytest.raises(InputError, match="without targets"):
        replace(result, targets=[0] * 60).to_robustbench()


@pytest.mark.parametrize(
    "change",
    [
        {"eps": 0.1},
        {"norm": "l2"},
        {"targets": [1] * 60},
        {"mask_digest": "0"},
        {"quantize": True},
        {"true_labels": [0] * 60},
    ],
)
def test_merge_refuses_other_threat_model_or_data(change, result):
    with pytest.raises(InputError, match="cannot be merged"):
        merge_worst_case(result, {"other": replace(result, **change)})


def test_concatenation_with_earlier_format_has_no_labels(result):
    assert concatenate_metrics([result, result]).true_labels == 2 * LABELS.tolist()
    assert concatenate_metrics([result, replace(result, true_labels=None)]).true_labels is None
