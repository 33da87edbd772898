import foolbox
import numpy as np
import pytest
import torch
from conftest import Linear, mark_slow_except
from pyautoattack import AutoAttack
from scipy.optimize import linprog

import unmask
from unmask import registry
from unmask.attacks.autoattack_versions import VERSIONS
from unmask.attacks.fab import project_onto_hyperplane
from unmask.attacks.g_pga import compute_guidance_terms

SLOW_VERSIONS = {f"aa-{version}" for version in VERSIONS} - {"aa-rand"}


@pytest.mark.parametrize(
    "name",
    ["fgs", "i-fgs", "pgd", "cw", "cr", "transfer", "autoattack", "apgd-ce", "apgd-dlr", "apgd-t"],
)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.005), ("l2", 0.05)])
def test_gradient_attack_is_optimal_on_binary_linear_model(name, norm, eps):
    model = Linear(classes=2, count=60, spread=0.3)
    result = unmask.attack(name, model, model.images, model.labels, eps, norm=norm, surrogate=model)
    assert 0.2 < model.compute_robust_mask(eps, norm).float().mean() < 0.8
    assert torch.equal(result.robust, model.compute_robust_mask(eps, norm))


def test_cr_is_optimal_on_multiclass_linear_model():
    model = Linear()
    result = unmask.attack("cr", model, model.images, model.labels, 0.01)
    assert torch.equal(result.robust, model.compute_robust_mask(0.01))


def test_t_fgs_targets_least_likely_class():
    model = Linear(count=50)
    result = unmask.attack("t-fgs", model, model.images, model.labels, 0.3)
    assert torch.equal(model(result.adversarial).argmax(1), model(model.images).argmin(1))


@pytest.mark.parametrize(
    ("name", "foolbox_attack", "max_mismatches"),
    [
        ("fgs", foolbox.attacks.FGSM(), 0),
        ("i-fgs", foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=20, random_start=False), 1),
        ("pgd", foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=20), 3),
    ],
)
def test_attack_matches_foolbox(name, foolbox_attack, max_mismatches, defended, digit_tensors):
    torch.manual_seed(0)
    _, _, is_success = foolbox_attack(
        foolbox.PyTorchModel(defended, (0, 1)), *digit_tensors, epsilons=0.1
    )
    result = unmask.attack(name, defended, *digit_tensors, 0.1)
    assert 0.4 < result.robust_accuracy < result.clean_accuracy - 0.1
    assert (result.robust == is_success).sum() <= max_mismatches


@pytest.mark.parametrize("name", ["apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.5)])
def test_attack_matches_pyautoattack(name, norm, eps, defended, digit_tensors):
    images, labels = (tensor[:60] for tensor in digit_tensors)
    official = AutoAttack(
        defended, eps=eps, norm=norm.capitalize(), seed=0, version="custom", attacks=[name]
    )
    for component in (official.apgd, official.apgd_targeted, official.fab):
        component.n_restarts, component.n_iter = 1, 30
    official_robust = official.run_standard_evaluation(images, labels)[1] == labels
    result = unmask.attack(name, defended, images, labels, eps, norm=norm, steps=30)
    assert 0.2 < result.robust_accuracy < result.clean_accuracy - 0.1
    assert (result.robust & ~official_robust).sum() <= 2
    # In ℓ2, the built-in projection gives a stronger attack.
    assert (official_robust & ~result.robust).sum() <= 2 or norm == "l2"


@pytest.mark.parametrize("seed", range(5))
def test_project_onto_hyperplane_matches_linear_program(seed):
    generator = torch.Generator().manual_seed(seed)
    point = torch.rand(1, 1, 4, 5, generator=generator).mul(1.4).sub(0.2).clamp(0, 1)
    normal, margin = torch.randn(1, 1, 4, 5, generator=generator), 1.5 * (-1) ** seed
    step = project_onto_hyperplane(point, normal, torch.tensor([margin]), torch.inf)
    norm_constraints = np.c_[np.r_[np.eye(20), -np.eye(20)], -np.ones(40)]
    bounds = [(-value, 1 - value) for value in point.flatten().tolist()] + [(0, 1)]
    solution = linprog(
        [0] * 20 + [1], norm_constraints, np.zeros(40), [[*normal.flatten(), 0]], [margin], bounds
    )
    assert step.abs().max().item() == pytest.approx(solution.fun, rel=1e-3)
    assert (step * normal).sum().item() == pytest.approx(margin, rel=1e-3)


def test_audit_is_at_least_as_strong_as_every_built_in_attack(defended, digit_tensors):
    images, labels = (tensor[:80] for tensor in digit_tensors)
    audit_result = unmask.audit(defended, images, labels, 0.12)
    for name in set(registry.BUILT_IN["attack"]) - {
        "autoattack",
        "square",
        "cw-l2",
        *SLOW_VERSIONS,
    }:
        attack_result = unmask.attack(name, defended, images, labels, 0.12, surrogate=defended)
        assert attack_result.robust_accuracy < attack_result.clean_accuracy, name
        assert not (audit_result.robust & ~attack_result.robust).any(), name


@pytest.mark.parametrize("version", ["standard", "plus", "rand"])
def test_version_config_matches_pyautoattack(version):
    official, config = AutoAttack(None, version=version), VERSIONS[version]
    assert (tuple(official.attacks_to_run), official.apgd.n_restarts) == (
        config.components,
        config.run_count,
    )


@pytest.mark.parametrize("version", mark_slow_except(["standard", "cheap", "rand"], VERSIONS))
def test_autoattack_version_matches_official_implementation(version, defended, digit_tensors):
    arguments = (defended, *(tensor[:12] for tensor in digit_tensors), 0.16)
    result, official_result = (
        unmask.attack(f"aa-{version}", *arguments),
        unmask.attack("autoattack", *arguments, version=version),
    )
    assert 0 < result.robust_accuracy < result.clean_accuracy
    assert (result.robust != official_result.robust).sum() <= 1
    # Both use the same budget on robust samples, unless a component or a run is missing.
    assert (
        0.7 < result.tally.backward_passes / official_result.tally.backward_passes < 1.15
        or version == "rand"
    )
    assert set(result.found_by) <= set(VERSIONS[version].components)


def test_square_matches_official_implementation(defended, digit_tensors):
    images, labels = digit_tensors
    official = AutoAttack(defended, eps=0.1, seed=0, version="custom", attacks=["square"])
    official.square.n_queries = 1000
    official_robust = (
        defended(official.run_standard_evaluation(images, labels)[0]).argmax(1) == labels
    )
    result = unmask.attack("square", defended, images, labels, 0.1, queries=1000)
    assert result.tally.backward_passes < 50  # only to probe the model
    assert abs(result.robust.sum() - official_robust.sum()) <= 6


def test_g_pga_gradients_match_closed_form():
    generator = torch.Generator().manual_seed(0)
    u, v, z = torch.randn(3, 7, generator=generator, dtype=torch.float64)
    u.requires_grad_()
    z.requires_grad_()
    reweighted, directional = compute_guidance_terms(u[None], v[None], z[None])
    loss = torch.nn.functional.cross_entropy(reweighted, torch.tensor([2])) - directional
    u_gradient, z_gradient = torch.autograd.grad(loss, (u, z))
    u_hat, v_hat, z_hat = (vector / vector.norm() for vector in (u, v, z))
    omega = torch.sigmoid(u_hat @ v_hat - u_hat @ z_hat)
    g = (u_hat * z).softmax(0) - torch.eye(7)[2]
    u_projector, z_projector = (torch.eye(7) - vector.outer(vector) for vector in (u_hat, z_hat))
    assert torch.allclose(
        u_gradient, (u_projector @ (g * z) - omega * u_projector @ (v_hat - z_hat)) / u.norm()
    )
    assert torch.allclose(z_gradient, g * u_hat + omega * z_projector @ u_hat / z.norm())


@pytest.mark.parametrize(("distance", "expected"), [("l1", 7.0 - 3.0), ("l2", 5.0 - 3.0)])
def test_guidance_terms_use_negated_distance_between_raw_logits(distance, expected):
    u, v, z = torch.tensor([[[1.0, 1.0]], [[1.0, 4.0]], [[4.0, 5.0]]])
    assert compute_guidance_terms(u, v, z, distance)[1] == torch.tensor([expected]).exp().log1p()


def test_g_pga_keep_first_retains_every_success(defended, digit_tensors):
    last_iterate, first_success = (
        unmask.attack(
            "g-pga", defended, *digit_tensors, 0.1, surrogate=defended, keep_first=keep_first
        )
        for keep_first in (False, True)
    )
    assert last_iterate.robust_accuracy < last_iterate.clean_accuracy
    assert not (first_success.robust & ~last_iterate.robust).any()


def test_pgd_stops_early_and_computes_no_weight_gradients():
    model = Linear(count=500)
    result = unmask.attack("pgd", model, model.images, model.labels, 0.3, steps=100)
    assert result.robust_accuracy == 0
    assert result.tally.backward_passes < 5 * 500
    assert model.weight.grad is None


def test_verification_discards_candidates_outside_epsilon_ball(tmp_path):
    (tmp_path / "custom.py").write_text(
        "def invert_images(state):\n"
        "    indices = state.survivors()\n"
        "    state.evaluate_candidates(indices, 1 - state.images[indices])\n"
    )
    model = Linear()
    result = unmask.attack(
        f"{tmp_path}/custom.py:invert_images", model, model.images, model.labels, 0.01
    )
    assert result.robust_accuracy == 1
    assert torch.equal(result.adversarial, model.images)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pdg", {}, "did you mean 'pgd'"),
        ("pgd", {"step": 3}, "did you mean 'steps'"),
        ("pgd", {"steps": 0}, "pgd.steps: 0 is below 1"),
        ("g-pga", {}, "surrogate="),
        ("g-pga", {"distance": "cosin"}, "did you mean 'cosine'"),
        ("pgd", {"eot": 0}, "eot 0 must be"),
        ("autoattack", {"reject_class": -1}, "counts a rejection"),
    ],
)
def test_attack_rejects_invalid_arguments(name, options, message):
    model = Linear()
    with pytest.raises(unmask.InputError, match=message):
        unmask.attack(name, model, model.images, model.labels % 9, 0.01, **options)


def test_custom_attack_receives_surrogate(tmp_path):
    path = tmp_path / "guided.py"
    path.write_text(
        "import torch\n"
        "def fgsm(search, surrogate):\n"
        "    indices = search.survivors()\n"
        "    images = search.images[indices].requires_grad_()\n"
        "    labels = search.criterion.labels[indices]\n"
        "    with torch.enable_grad():\n"
        "        loss = torch.nn.functional.cross_entropy(surrogate(images), labels)\n"
        "    step = search.threat.eps * torch.autograd.grad(loss, images)[0].sign()\n"
        "    search.evaluate_candidates(indices, (images.detach() + step).clamp(0, 1))\n"
    )
    model = Linear(classes=2, count=60, spread=0.3)
    arguments = (f"{path}:fgsm", model, model.images, model.labels, 0.005)
    result = unmask.attack(*arguments, surrogate=model)
    assert torch.equal(result.robust, model.compute_robust_mask(0.005))
    with pytest.raises(unmask.InputError, match="requires a surrogate"):
        unmask.attack(*arguments)
