"""The names of the audit's attack strategies, as they appear in results. Needs no PyTorch."""

from enum import StrEnum


class StrategyName(StrEnum):
    """A label in `broken_by` and `found_by`. A changed value needs a new result format version."""

    INITIAL_PGD = "initial pgd"
    TARGET_SCREENING = "target screening"
    REFINEMENT = "refinement"
    RESTARTS = "restarts"
    SQUARE = "square"
    REJECT_BYPASS = "reject bypass"
    TRANSFER = "transfer"
    G_PGA = "g-pga"
    STANDARD_GRADIENT = "standard gradient"
    INTERNAL_LOGITS = "internal logits"
    INTERNAL_GATES = "internal gates"
    CUSTOM_APPROXIMATION = "custom approximation"
    CUSTOM_LOSS = "custom loss"
    CUSTOM_STARTS = "custom starts"
    AUTOATTACK = "autoattack"
    # Only in the search for minimum distances.
    BOUNDARY_DESCENT = "boundary descent"
    BISECTION = "bisection"
    # Only in stored results of 0.7.0 and earlier.
    TARGETED_PGD = "targeted pgd"
    CONSTRAINT_RELAXATION = "constraint relaxation"

    @property
    def uses_surrogate(self) -> bool:
        return self in (StrategyName.TRANSFER, StrategyName.G_PGA)

    @property
    def uses_internals(self) -> bool:
        """Whether the strategy differentiates activations inside the model, not its output."""
        return self in (StrategyName.INTERNAL_LOGITS, StrategyName.INTERNAL_GATES)

    @property
    def indicates_masking(self) -> bool:
        """Whether a success is evidence of gradient masking.

        These built-in strategies do not follow the model's standard gradient.
        """
        is_smoothed_or_gradient_free = self in (StrategyName.RESTARTS, StrategyName.SQUARE)
        return is_smoothed_or_gradient_free or self.uses_surrogate or self.uses_internals


_LEGACY_LABELS = {
    "opening": StrategyName.INITIAL_PGD,
    "rivals": StrategyName.TARGET_SCREENING,
    "polish": StrategyName.REFINEMENT,
    "targeted": StrategyName.TARGETED_PGD,
    "detour": StrategyName.REJECT_BYPASS,
    "relaxed": StrategyName.CONSTRAINT_RELAXATION,
    "plain gradient": StrategyName.STANDARD_GRADIENT,
    "last layer": StrategyName.INTERNAL_LOGITS,
    "your stand-in": StrategyName.CUSTOM_APPROXIMATION,
    "your loss": StrategyName.CUSTOM_LOSS,
    "your starts": StrategyName.CUSTOM_STARTS,
}


def migrate_strategy_label(label: str) -> str:
    """Return the current spelling of a `broken_by` label from an audit of format 1 or 2."""
    return str(_LEGACY_LABELS.get(label, label))
