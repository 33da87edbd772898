"""Format file names, display labels and values."""

import re
from collections.abc import Iterable
from typing import Any

from unmask.epsilon import format_epsilon

MAX_LABEL_LENGTH = 40  # characters, in a figure
NORM_SYMBOLS = {"linf": "ℓ∞", "l2": "ℓ2", "l1": "ℓ1"}
# The built-in recipes, as papers spell them.
DISPLAY_NAMES = {
    "natural": "Natural",
    "madry": "Madry",
    "trades": "TRADES",
    "mask-at": "Mask-AT",
    "fgsm-at": "FGSM-AT",
    "noisy-fgsm": "N-FGSM",
    "feature-scattering": "Feature Scattering",
    "avmixup": "AVmixup",
    "mart": "MART",
    "awp": "AWP",
    "mixup": "Mixup",
    "dustbin": "Dustbin",
    "dustbin-outliers": "Dustbin, outliers only",
    "dustbin-interpolations": "Dustbin, interpolations only",
    "dustbin-adversaries": "Dustbin, adversaries",
    "robust-dustbin": "Robust dustbin",
    "calibrated": "Calibrated",
}
GREEK_LETTERS = {"beta": "β", "eta": "η", "delta": "δ"}


def sanitize_file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name.replace("=", ""))[:150].strip("._")


def replace_greek_names(name: str) -> str:
    """Write option names as Greek letters, so that `mask-at eta=2` becomes `mask-at η=2`."""
    for word, letter in GREEK_LETTERS.items():
        name = re.sub(rf"(?<![^\s.]){word}(?==|$)", letter, name)
    return name


def format_display_name(name: str) -> str:
    """Write `mask-at eta=2 delta=0.5` as `Mask-AT (η=2, δ=0.5)`. A custom name is kept."""
    entry_name, *options = re.split(r" (?=[\w.]+=)", replace_greek_names(name))
    display_name = DISPLAY_NAMES.get(entry_name, entry_name)
    return f"{display_name} ({', '.join(options)})" if options else display_name


def truncate_label(label: str) -> str:
    """Shorten `label` in the middle, since the models of a grid differ at the end."""
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return f"{label[: MAX_LABEL_LENGTH // 2 - 1]}…{label[-MAX_LABEL_LENGTH // 2 :]}"


def format_threat(norm: str, eps: float, qualifiers: Iterable[str] = ()) -> str:
    """Return a threat model's label, such as `ℓ2 ε = 1.5, targeted`."""
    return ", ".join([f"{NORM_SYMBOLS[norm]} ε = {format_epsilon(eps)}", *qualifiers])


def format_value(value: Any, significant_digits: int = 10) -> str:
    return f"{value:.{significant_digits}g}" if isinstance(value, float) else str(value)
