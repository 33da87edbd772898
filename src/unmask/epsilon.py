"""Parse and format the norm and the perturbation budget ε."""

import math
from collections.abc import Sequence

from unmask.errors import InputError

NORM_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
NORMS = tuple(NORM_ORDERS)


def parse_number(value: float | str) -> float:
    """Parse a finite number or a fraction, such as `0.03` or `8/255`."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        number = float(numerator) / float(denominator) if slash else float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise InputError(f"{value!r} is not a number; write one such as 0.3 or 8/255")
    return number


def parse_norm(name: str) -> str:
    """Return one of `NORMS`, ignoring case so that AutoAttack's `Linf` and `L2` are valid."""
    norm = str(name).strip().lower()
    if norm not in NORMS:
        raise InputError(f"norm {name!r} is unknown; choose from {', '.join(NORMS)}")
    return norm


def parse_epsilon(value: float | str, norm: str = "linf") -> float:
    """Parse ε, and check that it is valid in `norm` for pixels in [0, 1]."""
    norm, eps = parse_norm(norm), parse_number(value)
    if eps < 0:
        raise InputError(f"eps {eps:g} is negative; the perturbation budget must be at least 0")
    if norm == "linf" and eps > 1:
        raise InputError(
            f"eps {eps:g} exceeds the pixel range [0, 1]; "
            f"for {eps:g} on the 0 to 255 scale, write {eps:g}/255"
        )
    return eps


def format_epsilon(eps: float) -> str:
    """Format ε as `n/255` if that is exact and four decimals are not, and otherwise as a number."""
    numerator = eps * 255
    if abs(numerator - round(numerator)) < 1e-6 and round(eps, 4) != eps:
        return f"{round(numerator)}/255"
    return f"{eps:.4g}"


def compute_per_pixel_epsilon(eps: float, norm: str, shape: Sequence[int]) -> float:
    """Return the largest change that the ε-ball permits in all pixels simultaneously."""
    return float(eps / math.prod(shape) ** (1 / NORM_ORDERS[norm]))
