"""Step sizes, restarts and the usual names of the baseline attacks."""

import foolbox
import pytest
import torch
from conftest import Linear

import unmask
from benchmarks.commands import create_workspace
from benchmarks.zoo import ZOO
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params

STEP_SIZE_ATTACKS = ["i-fgs", "pgd", "cw", "transfer", "g-pga"]


def read_design(directory, **changes):
    return ExperimentSpec(read_params(create_workspace(directory, **changes) / "params.yaml"))


def test_absolute_step_size_matches_foolbox(defended, digit_tensors):
    images, labels = digit_tensors
    reference = foolbox.attacks.LinfBasicIterativeAttack(abs_stepsize=2 / 255, steps=8)
    model = foolbox.PyTorchModel(defended, (0, 1), device="cpu")
    _, _, is_success = reference(model, images, labels, epsilons=0.2)
    result = unmask.attack(
        "BIM", defended, images, labels, 0.2, steps=8, absolute_step_size="2/255"
    )
    assert result.robust_accuracy < result.clean_accuracy
    assert torch.equal(result.robust, ~is_success)


@pytest.mark.usefixtures("shared_mnist")
def test_step_size_of_papers_is_strong_on_published_checkpoint():
    entry = ZOO["mnist_convex_certified"]
    arguments = entry.load_model(), *entry.load_test_set(100), 0.2
    result = unmask.attack("pgd", *arguments, steps=40, absolute_step_size=0.01)
    assert result.robust_accuracy == pytest.approx(0.09, abs=0.02)


@pytest.mark.parametrize("name", STEP_SIZE_ATTACKS)
def test_absolute_and_relative_step_sizes_agree(name):
    linear = Linear()
    arguments = name, linear, linear.images, linear.labels, 1 / 64
    absolute, relative, default = (
        unmask.attack(*arguments, surrogate=linear, steps=3, **option).adversarial
        for option in ({"absolute_step_size": 1 / 128}, {"relative_step_size": 0.5}, {})
    )
    assert torch.equal(absolute, relative) and not torch.equal(absolute, default)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_size": 0.01}, "ambiguous.*absolute_step_size.*relative_step_size"),
        ({"absolute_step_size": 0.01, "relative_step_size": 0.25}, "not both"),
        ({"absolute_step_size": 0}, "must be positive"),
        ({"relative_step_size": "large"}, "not a number"),
    ],
)
def test_bad_step_size_is_refused_in_every_interface(options, message, tmp_path):
    linear = Linear()
    arguments = linear, linear.images, linear.labels, 0.01
    calls = [
        lambda: unmask.attack("pgd", *arguments, **options),
        lambda: unmask.diagnose("white-box", *arguments, **options),
        lambda: read_design(tmp_path / "a", evaluate__attacks={"pgd": options}),
        lambda: read_design(tmp_path / "b", evaluate__diagnostics={"white-box": options}),
        lambda: read_design(tmp_path / "c", interpolate__i_fgs=options),
    ]
    for call in calls:
        with pytest.raises(unmask.InputError, match=message):
            call()


def test_params_accept_synonyms_restarts_and_fractions(tmp_path):
    attacks = {"fgsm": {}, "pgd": {"absolute_step_size": "2/255", "restarts": 3}}
    design = read_design(
        tmp_path, evaluate__attacks=attacks, interpolate__i_fgs={"absolute_step_size": "1/255"}
    )
    fgsm, pgd = design.attacks
    assert (fgsm.name, fgsm.attack) == ("fgsm", "fgs")
    assert pgd.options == {"steps": 20, "restarts": 3, "absolute_step_size": 2 / 255}
    linear = Linear()
    options = design.params.interpolate.i_fgs.model_dump()
    result = unmask.attack(
        "i-fgs", linear, linear.images, linear.labels, 0.5, **options | {"steps": 1}
    )
    assert (result.adversarial - linear.images).abs().max() == pytest.approx(1 / 255, abs=1e-6)


@pytest.mark.parametrize("name", ["pgd", "cw"])
def test_restarts_add_to_first_run(name, defended, digit_tensors):
    once, repeated = (
        unmask.attack(name, defended, *digit_tensors, 0.2, steps=2, restarts=count)
        for count in (1, 10)
    )
    assert not (repeated.robust & ~once.robust).any()
    assert repeated.robust.sum() < once.robust.sum()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("fgsm", "fgs"), ("FGSM", "fgs"), ("I-FGSM", "i-fgs"), ("bim", "i-fgs"), ("PGD", "pgd"),
     ("C&W", "cw"), ("apgd", "apgd-ce"), ("APGD_T", "apgd-t"), ("SquareAttack", "square"),
     ("AutoAttack", "autoattack")],
)  # fmt: skip
def test_usual_name_runs_built_in_attack(name, expected):
    linear = Linear(count=2)
    assert unmask.attack(name, linear, linear.images, linear.labels, 0.5).attack == expected
