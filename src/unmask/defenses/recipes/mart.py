"""MART (Wang et al. 2020).

With probabilities p on the clean image and q on a PGD adversarial example, the loss is

    CE(q, y) - log(1 - max of q over wrong classes) + beta KL(p || q) (1 - p_y)
"""

from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    generate_pgd_examples,
    smoothed_cross_entropy,
)


def mart(threat: ThreatModel, *, beta: float = 6.0, steps: int = 10, delta: float = 0.0) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        adv_images = generate_pgd_examples(model, batch, threat, steps)
        label_indices = batch.labels[:, None]
        log_p = model(batch.images).float().log_softmax(1)
        log_q = model(adv_images).float().log_softmax(1)
        max_wrong_probability = log_q.exp().scatter(1, label_indices, 0).amax(1)
        cross_entropy = smoothed_cross_entropy(log_q, batch.labels, delta)
        boosted_loss: Tensor = cross_entropy - (1.0001 - max_wrong_probability).log().mean()
        divergence = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1, keepdim=True)
        sample_weights = 1 - log_p.gather(1, label_indices).exp()
        return boosted_loss.add((divergence * sample_weights).mean(), alpha=beta)

    return Recipe(compute_loss)
