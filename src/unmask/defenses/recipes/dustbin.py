"""The dustbin class (Abbasi et al., Controlling Over-generalization).

Standard training with a reject class. The recipes differ in the images of that class; the paper
proposes outliers together with interpolations of two in-distribution classes.
"""

from unmask.data.image_dataset import Pixels
from unmask.defenses.recipe import Recipe
from unmask.defenses.recipes.natural import natural


def dustbin(outliers: Pixels, interpolations: Pixels, *, delta: float = 0.0) -> Recipe:
    return Recipe(natural(delta=delta).loss, rejects=(outliers, interpolations))


def from_outliers(outliers: Pixels, *, delta: float = 0.0) -> Recipe:
    return Recipe(natural(delta=delta).loss, rejects=(outliers,))


def from_interpolations(interpolations: Pixels, *, delta: float = 0.0) -> Recipe:
    return Recipe(natural(delta=delta).loss, rejects=(interpolations,))


def from_adversaries(adversaries: Pixels, *, delta: float = 0.0) -> Recipe:
    """`adversaries` are I-FGS adversarial examples of a naive network."""
    return Recipe(natural(delta=delta).loss, rejects=(adversaries,))
