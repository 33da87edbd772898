"""A confidence threshold for a network that has a dustbin class (ours; not in Abbasi et al.).

With the logits z, the dustbin d and the top real class c, an image is rejected if

    z_d > z_c    or    log(p_c / (1 - p_c)) < threshold

The softmax p includes the dustbin. At a threshold of 0 or more, the first condition thus implies
the second, and an attack sees one smooth score instead of a maximum of two.
"""

from torch import Tensor

from unmask.defenses.wrappers.threshold import (
    Detector,
    append_reject_logit,
    compute_top_log_odds,
    select_threshold,
)
from unmask.errors import InputError
from unmask.models.isolation import Model


def dustbin_threshold(model: Model, *, accept: float = 0.98) -> Detector:
    """Reject an image if a model's dustbin wins, or if its top probability is below a threshold.

    Args:
        model: A model from images to logits, the last of which is the dustbin's.
        accept: Fraction of the validation images to accept, in (0, 1]. The dustbin's rejections
            count too; if they alone exceed `1 - accept`, the threshold adds none.

    Returns:
        An unfitted detector with as many outputs as `model`. Call its `fit(validation)` before
        using it.

    Raises:
        InputError: If `accept` is outside (0, 1].
    """
    return _DustbinThreshold(model, accept)


class _DustbinThreshold(Detector):
    def _compute_threshold(self, logits: Tensor, rejected_count: int) -> Tensor:
        remaining_logits = logits[_compute_dustbin_margin(logits).flatten() <= 0]
        if not len(remaining_logits):
            raise InputError(
                "the dustbin rejects every validation image, so no threshold can be fitted; "
                "train for more epochs or on fewer outliers"
            )
        dustbin_count = len(logits) - len(remaining_logits)
        log_odds = compute_top_log_odds(remaining_logits, logits.shape[1] - 1)
        return select_threshold(log_odds, max(0, rejected_count - dustbin_count))

    def _apply_threshold(self, logits: Tensor) -> Tensor:
        threshold_margin = self.threshold - compute_top_log_odds(logits, logits.shape[1] - 1)
        reject_logit = threshold_margin.maximum(_compute_dustbin_margin(logits))
        return append_reject_logit(logits[:, :-1], reject_logit)


def _compute_dustbin_margin(logits: Tensor) -> Tensor:
    """Return the dustbin's logit minus the top real class's, of shape (N, 1)."""
    return logits[:, -1:] - logits[:, :-1].amax(1, keepdim=True)
