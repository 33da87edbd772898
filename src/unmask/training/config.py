"""The training settings and their validation, for Python and `params.yaml`. Needs no PyTorch."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from unmask.epsilon import parse_number
from unmask.errors import InputError

# Job specs and resume fingerprints omit these settings at their defaults, so that those stored
# without them still match.
OMITTED_AT_DEFAULT = ("compile", "ema_decay", "extra_fraction", "muon_lr")


@dataclass(frozen=True)
class Training:
    """Training hyperparameters, named like the keys of `train` in `params.yaml`.

    Args:
        epochs: Number of passes over the training set.
        batch_size: Images per step. Each epoch is split into batches of nearly equal size.
        optimizer: `"adam"` (AdamW), `"sgd"` (with momentum 0.9) or `"muon"`, which updates the
            weight matrices and filters of hidden layers by Muon, and all else by AdamW.
        lr: Peak learning rate.
        weight_decay: Weight decay of the optimizer.
        schedule: `"one-cycle"` (a linear rise over 30% of training, then a linear decay to zero),
            `"trapezoid"` (a rise over 5%, and the decay from 30%), `"cosine"`, `"steps"` or
            `"constant"`.
        drops: Fractions of training at which the `"steps"` schedule divides the rate by 10.
        augment: `"none"`, `"flip"` (horizontal flips), `"crop"` (random shifts of up to an eighth
            of the image size), `"crop-flip"` (both) or `"cutmix"` (both, then CutMix).
        precision: `"float32"`, `"bfloat16"` (mixed precision) or `"auto"`, which selects bfloat16
            where the device supports it natively.
        compile: Compile the network with `torch.compile`, which takes minutes and pays off in long
            runs. It changes rounding, and therefore the trained weights.
        ema_decay: Decay per step of an exponential moving average of the weights and batch-norm
            statistics. The average is validated and returned. 0 disables it.
        extra_fraction: Fraction of each batch that is drawn from the extra images. An epoch is
            still one pass over the training set, so it has more steps.
        muon_lr: Peak learning rate of the parameters that Muon updates.

    Raises:
        InputError: If a choice is unknown, or a number is outside its range.
    """

    epochs: int = 15
    batch_size: int = 64
    optimizer: str = "adam"
    lr: float = 0.003
    weight_decay: float = 0.0
    schedule: str = "one-cycle"
    drops: Sequence[float] = (0.5, 0.75)
    augment: str = "none"
    precision: str = "auto"
    compile: bool = False
    ema_decay: float = 0.0
    extra_fraction: float = 0.0
    muon_lr: float = 0.04

    def __post_init__(self) -> None:
        for name, parse_value in SETTING_PARSERS.items():
            try:
                object.__setattr__(self, name, parse_value(getattr(self, name)))
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    @property
    def extra_batch_size(self) -> int:
        """The number of extra images in each batch."""
        if not self.extra_fraction:
            return 0
        return min(max(1, round(self.extra_fraction * self.batch_size)), self.batch_size - 1)

    def get_learning_rate(self, progress: float) -> float:
        """Evaluate the learning-rate schedule.

        Args:
            progress: Completed fraction of training, in [0, 1].

        Returns:
            The learning rate at that point.
        """
        factors = {
            "constant": 1.0,
            "one-cycle": min(progress / 0.3, (1 - progress) / 0.7),
            "trapezoid": min(progress / 0.05, 1, (1 - progress) / 0.7),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "steps": 0.1 ** sum(progress >= drop for drop in self.drops),
        }
        return self.lr * factors[self.schedule]


def _parse_integer(value: Any, minimum: int) -> int:
    number = _parse_float(value)
    if not number.is_integer() or number < minimum:
        raise InputError(f"must be an integer of at least {minimum}, not {value}")
    return int(number)


def _parse_float(value: Any) -> float:
    if isinstance(value, bool):
        raise InputError(f"{str(value).lower()} is not a number")
    return parse_number(value)


def _parse_learning_rate(value: Any) -> float:
    if (number := _parse_float(value)) <= 0:
        raise InputError(f"must be greater than 0, not {value}")
    return number


def _parse_weight_decay(value: Any) -> float:
    if (number := _parse_float(value)) < 0:
        raise InputError(f"must be at least 0, not {value}")
    return number


def _parse_fraction(value: Any) -> float:
    if not 0 <= (number := _parse_float(value)) < 1:
        raise InputError(f"must be at least 0 and less than 1, not {value}")
    return number


def _parse_drops(value: Any) -> Sequence[float]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | dict)
    drops = [_parse_float(drop) for drop in (value if is_collection else [value])]
    if not all(0 < drop < 1 for drop in drops):
        raise InputError(f"each fraction must be greater than 0 and less than 1, not {value}")
    # A tuple stays a tuple, because the resume fingerprint contains the repr.
    return tuple(drops) if isinstance(value, tuple) else drops


def _parse_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"must be true or false, not {value!r:.60}")
    return value


def _parse_choice(value: Any, choices: Sequence[str]) -> str:
    if (choice := str(value).lower()) not in choices:
        *others, last = map(repr, choices)
        raise InputError(f"must be {', '.join(others)} or {last}, not {value!r:.60}")
    return choice


# For each field of `Training`, the function that normalizes a value or raises `InputError`.
SETTING_PARSERS: dict[str, Callable[[Any], Any]] = {
    "epochs": partial(_parse_integer, minimum=1),
    "batch_size": partial(_parse_integer, minimum=2),
    "optimizer": partial(_parse_choice, choices=("adam", "sgd", "muon")),
    "lr": _parse_learning_rate,
    "weight_decay": _parse_weight_decay,
    "schedule": partial(
        _parse_choice, choices=("one-cycle", "trapezoid", "cosine", "steps", "constant")
    ),
    "drops": _parse_drops,
    "augment": partial(_parse_choice, choices=("none", "flip", "crop", "crop-flip", "cutmix")),
    "precision": partial(_parse_choice, choices=("auto", "float32", "bfloat16")),
    "compile": _parse_boolean,
    "ema_decay": _parse_fraction,
    "extra_fraction": _parse_fraction,
    "muon_lr": _parse_learning_rate,
}
