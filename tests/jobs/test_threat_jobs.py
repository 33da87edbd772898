"""Further threat models, minimum distances and evidence, on a linear model with exact solutions."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unmask
from benchmarks.commands import create_workspace, set_params
from benchmarks.in_process import compute_metrics, compute_missing_jobs, compute_stages
from unmask import InputError
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.evaluation.attack_spec import AttackSpec
from unmask.evaluation.metrics import AUDIT_NAME
from unmask.evaluation.robustness_curve import RobustnessCurve
from unmask.jobs.graph.dry_run import iter_planned_jobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.results import read_evaluation
from unmask.jobs.tasks import audit_model
from unmask.jobs.workspace import Workspace
from unmask.models.loading import load_model

CLASSES, SIDE, IMAGE_COUNT, EPS = ("ant", "bee", "cat"), 4, 30, 0.07
# Pixels stay in [0.25, 0.75], so that no ball of these tests reaches the bounds of [0, 1].
PROTOTYPES = np.random.default_rng(0).uniform(0.35, 0.65, (len(CLASSES), SIDE * SIDE))
WEIGHTS, BIASES = 20 * PROTOTYPES, -10 * (PROTOTYPES**2).sum(1)
MASK = np.arange(SIDE * SIDE).reshape(SIDE, SIDE) < 6
MODEL = f"""
import torch

def classify(images):
    return images.flatten(1) @ torch.tensor({WEIGHTS.tolist()}).T + torch.tensor({BIASES.tolist()})
"""
THREATS = {
    "l2": {"norm": "l2", "eps": 0.23, "attacks": ["pgd"]},
    "targeted": {"targets": "bee"},
    "random": {"targets": "random"},
    "patch": {"eps": 0.15, "mask": "mask.png"},
    "png": {"eps": "35/510", "quantize": True},
}


@pytest.fixture
def create_experiment(tmp_path, monkeypatch):
    """The test images are sorted by class."""
    evaluate = {
        "shard": 20,
        "curve": None,
        "attacks": {"pgd": {"steps": 5}},
        "imported": {"linear": {"model": "linear.py:classify"}},
    }
    changes = {"outliers": {}, "defend": {}, "surrogate__beta": [], "threat__eps": EPS}
    data = {"source": "images", "train": 0, "test_list": "test.txt"}
    monkeypatch.chdir(create_workspace(tmp_path, data=data, evaluate=evaluate, **changes))
    Path("linear.py").write_text(MODEL)
    Image.fromarray(MASK).save("mask.png")
    generator, names = np.random.default_rng(1), []
    for index in range(IMAGE_COUNT):
        label = index * len(CLASSES) // IMAGE_COUNT
        pixels = PROTOTYPES[label] + generator.uniform(-0.1, 0.1, SIDE * SIDE)
        names.append(f"{CLASSES[label]}/{index:02}.png")
        (path := Path("images", names[-1])).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * pixels).astype(np.uint8).reshape(SIDE, SIDE)).save(path)
    Path("test.txt").write_text("\n".join(names))

    def create(**overrides):
        set_params(tmp_path, **overrides)
        return Experiment(Workspace.from_cwd())

    return create


def compute_exact_distances(dual_order, mask=1):
    """Return each image's distance to each class, which is infinite for its label."""
    paths = sorted(Path("images").glob("*/*.png"))
    labels = [CLASSES.index(path.parent.name) for path in paths]
    logits = np.stack([np.ravel(Image.open(path)) / 255 for path in paths]) @ WEIGHTS.T + BIASES
    margins = logits[range(len(paths)), labels, None] - logits
    gradients = (WEIGHTS[labels, None] - WEIGHTS) * np.ravel(mask)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(margins / np.linalg.norm(gradients, dual_order, 2), nan=np.inf)


def evaluate_model(experiment):
    (jobs,) = compute_stages(experiment)
    return jobs, read_evaluation(experiment, jobs)


def verify_evidence(experiment, job, file_name="evidence.npz"):
    """Return the robust accuracy that the file proves on the prepared test set."""
    path = experiment.store.require_result(job).directory / file_name
    images, labels = to_tensors(ImageDataset.load(job.inputs["test"].path))
    model = load_model("linear.py:classify").model
    return unmask.verify_evidence(path, model, images, labels).robust_accuracy


def list_missing_jobs(experiment):
    return [planned.job.name for planned in iter_planned_jobs(experiment) if not planned.is_stored]


def test_each_threat_model_gets_its_exact_robust_accuracy(create_experiment):
    experiment = create_experiment(evaluate__threats=THREATS)
    metrics, distances = compute_metrics(experiment)["linear"], compute_exact_distances(1)
    is_robust_by_metric = {
        "robust_accuracy": distances.min(1) > EPS,
        "robust_accuracy_l2": compute_exact_distances(2).min(1) > 0.23,
        "robust_accuracy_targeted": distances[:, 1] > EPS,
        "robust_accuracy_patch": compute_exact_distances(1, MASK).min(1) > 0.15,
        "robust_accuracy_png": distances.min(1) > 17 / 255,
    }
    expected = {name: values.mean() for name, values in is_robust_by_metric.items()}
    assert all(0 < value < 1 for value in expected.values()), expected
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert metrics["robust_accuracy"] < metrics["robust_accuracy_random"] < 1

    jobs, evaluation = evaluate_model(experiment)
    for name, threat_jobs in jobs.threat_jobs.items():
        assert verify_evidence(experiment, threat_jobs.evidence_job) == pytest.approx(
            evaluation.threats[name].robust_accuracy
        )


def test_new_threat_model_or_mask_reruns_only_its_own_jobs(create_experiment):
    compute_stages(create_experiment(evaluate__threats={"l2": THREATS["l2"]}))
    threats = {name: THREATS[name] for name in ("l2", "patch")}
    for mask in (MASK, ~MASK):
        Image.fromarray(mask).save("mask.png")
        experiment = create_experiment(evaluate__threats=threats)
        assert list_missing_jobs(experiment) == [
            "evaluate.threats.patch for linear",
            "audit linear under patch seed=0 images 0-19",
            "audit linear under patch seed=0 images 20-29",
            "evidence linear under patch seed=0",
        ]
        compute_stages(experiment)
    missing_jobs = list_missing_jobs(create_experiment(evaluate__curve=25))
    assert missing_jobs == ["distances linear seed=0 images 20-24", "evidence linear seed=0"]


def test_random_targets_and_per_image_masks_do_not_depend_on_the_shards(create_experiment):
    masks = np.zeros((IMAGE_COUNT, SIDE, SIDE), bool)
    masks[:, 0, 0] = True
    masks[:10] = True  # the images of the first class
    np.save("masks.npy", masks)
    threats = {"random": THREATS["random"], "own": {"eps": 0.2, "mask": "masks.npy"}}
    targets = []
    for shard in (17, 30):
        experiment = create_experiment(
            evaluate__threats=threats, evaluate__shard=shard, evaluate__curve=0
        )
        results = evaluate_model(experiment)[1].threats
        assert results["own"].is_robust == [label != 0 for label in results["own"].true_labels]
        targets.append(results["random"].targets)
    assert targets[0] == targets[1] and len(set(targets[0])) == len(CLASSES)


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        ({"mask": "wide.npy"}, r"mask has shape \(4, 5\)"),
        ({"mask": "linear.py"}, "cannot read the mask"),
        ({"targets": "bea"}, "threats.bad.targets: .*did you mean 'bee'"),
    ],
)
def test_prepare_stage_rejects_a_threat_model_that_does_not_fit_the_data(
    threat, message, create_experiment
):
    np.save("wide.npy", np.ones((4, 5), bool))
    experiment = create_experiment(evaluate__threats={"bad": threat})
    with pytest.raises(InputError, match=message):
        for jobs in experiment.iter_job_batches("prepare"):
            compute_missing_jobs(jobs, experiment.store)


def test_leading_images_of_a_sorted_test_set_span_the_classes(create_experiment):
    _, evaluation = evaluate_model(create_experiment(evaluate__curve=0))
    assert np.bincount(evaluation.audit.true_labels[:9]).min() >= 2


@pytest.mark.parametrize(
    ("overrides", "expected_label"),
    [
        ({"evaluate__attacks": {}}, "min-distance"),
        ({"evaluate__curve": 3}, "pgd"),
        (
            {
                "evaluate__attacks": {},
                "evaluate__curve": 3,
                "evaluate__diagnostics": {"timing": {"attacks": ["pgd"]}},
                "surrogate__imported": {"guide": {"model": "linear.py:classify"}},
            },
            "timing",
        ),
    ],
)
def test_table_curve_and_evidence_include_examples_that_the_audit_missed(
    overrides, expected_label, create_experiment, monkeypatch
):
    monkeypatch.setattr(audit_model, "make_audit_spec", lambda _: AttackSpec(AUDIT_NAME))
    experiment = create_experiment(**overrides)
    jobs, evaluation = evaluate_model(experiment)
    worst_case = evaluation.worst_case
    assert expected_label in worst_case.found_by and not evaluation.audit.found_by
    curve = RobustnessCurve.from_distances([worst_case], [evaluation.min_distances])
    assert curve.accuracies[curve.epsilons == EPS] == pytest.approx(worst_case.robust_accuracy)
    evidence_accuracy = verify_evidence(experiment, jobs.evidence_job)
    assert evidence_accuracy == pytest.approx(worst_case.robust_accuracy)


def test_minimum_distances_are_exact_and_verifiable(create_experiment):
    experiment = create_experiment()
    jobs, evaluation = evaluate_model(experiment)
    expected = np.sort(compute_exact_distances(1).min(1))
    assert np.sort(evaluation.min_distances) == pytest.approx(expected, rel=0.01)
    for job in jobs.distance_jobs:
        assert verify_evidence(experiment, job, "distances.npz") == 0


def test_evidence_limit_bounds_the_stored_examples(create_experiment):
    experiment = create_experiment(evaluate__evidence=5, evaluate__curve=0)
    jobs, evaluation = evaluate_model(experiment)
    first_shard, second_shard = map(experiment.store.require_result, jobs.audit_jobs)
    stored_indices = np.load(first_shard.directory / "adversarial.npz")["indices"].tolist()
    assert stored_indices == [index for index in range(5) if not evaluation.audit.is_robust[index]]
    assert stored_indices and not second_shard.record.files
    expected = np.mean(evaluation.worst_case.is_robust[:5])
    assert verify_evidence(experiment, jobs.evidence_job) == pytest.approx(expected)
    assert evaluate_model(create_experiment(evaluate__evidence=0))[0].evidence_job is None
