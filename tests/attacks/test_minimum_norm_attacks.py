"""DeepFool and C&W-L2, which look for the closest error."""

import foolbox
import pytest
import torch
from conftest import Linear

import unmask

EVERYWHERE = {"eps": 30, "norm": "l2"}


def distances(result, images):
    return (result.adversarial - images).flatten(1).norm(dim=1)


@torch.no_grad()
def to_each_boundary(model, lead=0.0):
    normals = model.weight[model.labels, None] - model.weight
    margins = torch.einsum("nkd,nd->nk", normals, model.images.flatten(1) - 0.5)
    return ((margins + lead) / normals.norm(dim=2)).scatter(1, model.labels[:, None], torch.inf)


def test_deepfool_overshoots_a_linear_models_nearest_boundary_by_two_per_cent():
    model = Linear(spread=0.3)
    result = unmask.attack("deepfool", model, model.images, model.labels, **EVERYWHERE)
    expected = 1.02 * (to_each_boundary(model).amin(1) + 1e-4)
    assert torch.allclose(distances(result, model.images), expected, atol=1e-5)


def test_deepfool_follows_the_threats_norm():
    model = Linear(spread=0.3)
    result = unmask.attack("deepfool", model, model.images, model.labels, 0.005)
    assert torch.equal(result.robust, model.compute_robust_mask(0.005))


@pytest.mark.parametrize("confidence", [0.0, 2.0])
def test_cw_l2_finds_the_distance_at_which_the_rival_leads_by_its_confidence(confidence):
    model = Linear(classes=2, count=20, spread=0.3)
    given = (model, model.images, model.labels)
    result = unmask.attack("cw-l2", *given, **EVERYWHERE, confidence=confidence, steps=400)
    found, least = distances(result, model.images), to_each_boundary(model, confidence).amin(1)
    assert (found >= least).all()
    assert (found / least).median() < 1.02


@pytest.mark.parametrize(("target", "place"), [("runner-up", 1), ("least-likely", -1)])
def test_cw_l2_reaches_its_target_past_the_reject_class(target, place):
    model = Linear(count=30, spread=0.3)
    images = model.images[model.labels != 9]
    ranked = model(images)[:, :9].argsort(1, descending=True)
    options = {"target": target, "confidence": 1.0, "steps": 200, "rounds": 5, "reject_class": 9}
    result = unmask.attack("cw-l2", model, images, ranked[:, 0], **EVERYWHERE, **options)
    top = model(result.adversarial).topk(2)
    assert torch.equal(top.indices[:, 0], ranked[:, place])
    assert (top.values[:, 0] - top.values[:, 1] >= 1).all()


@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        ("deepfool", {}, foolbox.attacks.L2DeepFoolAttack()),
        (
            "cw-l2",
            {"steps": 300, "rounds": 6},
            foolbox.attacks.L2CarliniWagnerAttack(steps=300, binary_search_steps=6),
        ),
    ],
)
def test_as_close_as_foolbox(name, options, theirs, defended, digit_tensors):
    images, labels = (each[:20] for each in digit_tensors)
    points, _, fooled = theirs(
        foolbox.PyTorchModel(defended, (0, 1)), images, labels, epsilons=None
    )
    ours = unmask.attack(name, defended, images, labels, **EVERYWHERE, **options)
    assert (~ours.robust).sum() >= fooled.sum() > 15
    reference = (points - images).flatten(1).norm(dim=1)
    assert distances(ours, images)[fooled].mean() < 1.02 * reference[fooled].mean()
