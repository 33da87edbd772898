"""Single-step adversarial training on the generalized cross-entropy (Zhang and Sabuncu 2018).

With the probability p of the label on an FGSM example, the loss is

    (1 - p^q) / q

which tends to the cross-entropy as q tends to 0. It is bounded, so a small or briefly trained
network spends its capacity on the images that it can make robust.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import Batch, CapturableLoss, Fallback, Recipe, generate_pgd_examples
from unmask.defenses.recipes.noisy_fgsm import generate_noisy_fgsm_examples
from unmask.errors import InputError

FALLBACK_STEP_COUNT = 5


def gce_fgsm(threat: ThreatModel, *, q: float = 0.7, noise: float = 0.0) -> Recipe:
    """`noise` is the magnitude of the initial noise, as in N-FGSM."""
    if not 0 < q <= 1:
        raise InputError(f"q {q:g} must lie in (0, 1]")

    def create_loss(generate_examples: Callable[..., Tensor]) -> CapturableLoss:
        def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
            logits: Tensor = model(generate_examples(model, batch, threat))
            losses = -(q * logits.float().log_softmax(1)).expm1() / q
            if batch.soft_labels is None:
                return losses.gather(1, batch.labels[:, None]).mean()
            return (losses * batch.soft_labels).sum(1).mean()

        return CapturableLoss(compute_loss)

    fallback_loss = create_loss(partial(generate_pgd_examples, steps=FALLBACK_STEP_COUNT))
    return Recipe(
        create_loss(partial(generate_noisy_fgsm_examples, noise=noise)),
        accepts_soft_labels=True,
        fallback=Fallback(threat, fallback_loss),
    )
