"""The form in which an `AttackRunner` runs an attack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from unmask.attacks.state import AttackState
from unmask.evaluation.metrics import AttackStatistics
from unmask.models.adapter.accelerator import Precision
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.isolation import Model


@dataclass(frozen=True)
class AttackMetadata:
    """What an attack reports beyond its candidates."""

    statistics: AttackStatistics = field(default_factory=AttackStatistics)
    thorough_description: str | None = None


@dataclass(frozen=True)
class Progress:
    """A snapshot of a running evaluation."""

    finished_count: int  # images in earlier chunks; it falls to 0 if the evaluation restarts
    image_count: int
    pass_count: int
    chunk_size: int
    remaining_count: int  # images of the current chunk without a clean error or a verified example


@dataclass(frozen=True)
class AttackSpec:
    """An attack in the form that an `AttackRunner` runs."""

    name: str
    # Called for each chunk with its state, its indices among all images, and `stand_in` adapted.
    # Without it, only the clean images are classified.
    run: Callable[[AttackState, slice, ModelAdapter | None], AttackMetadata] | None = None
    stand_in: Model | None = None  # an approximation of the model, to take gradients from
    eot_samples: int | None = None  # for a stochastic model
    precisions: Sequence[Precision] = ()  # to search in instead of float32, fastest first
