"""Everything that an evidence file states, apart from the pixels of its examples."""

import json
from dataclasses import dataclass
from math import inf
from typing import Any

from torch import Tensor

from unmask.errors import InputError, check_format_version
from unmask.evaluation.evidence.provenance import Provenance
from unmask.evaluation.metrics import CLEAN_ERROR, RobustnessMetrics
from unmask.evaluation.threat_inputs import compute_mask_digest

EVIDENCE_FORMAT_VERSION = 1
# Derived keys that a reader of the JSON may quote, so they must follow from the per-image outcomes.
CLAIMED_KEYS = (
    "images",
    "clean_accuracy",
    "robust_accuracy",
    "clean_rejection",
    "worst_case_error",
    "robust",
    "per_class",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class EvidenceHeader:
    """The claims of an evidence file.

    Attributes:
        metrics: The threat model, and the outcome of each evaluated image.
        provenance: The model, the data and the versions.
        indices: For each stored image, its index among the evaluated images; increasing.
        omitted_count: The number of attacked images whose example is not stored.
        mask: The threat model's mask, as `validate_mask` returns it.
        distances: For a minimum-distance search, the distance of each evaluated image.
    """

    metrics: RobustnessMetrics
    provenance: Provenance
    indices: list[int]
    omitted_count: int = 0
    mask: Tensor | None = None
    distances: list[float] | None = None

    @property
    def stored_labels(self) -> list[int]:
        """The label of each stored image."""
        labels = self.metrics.true_labels or []
        return [labels[index] for index in self.indices]

    def to_json(self) -> str:
        """Serialize all but `indices` and `mask`. An infinite distance is null."""
        distances = [None if value == inf else value for value in self.distances or ()] or None
        return json.dumps(
            {
                "evidence_format": EVIDENCE_FORMAT_VERSION,
                **self.metrics.to_dict(),
                **self.provenance.to_dict(),
                "clean_margins": self.provenance.clean_margins,
                "example_count": len(self.indices),
                "omitted_count": self.omitted_count,
                "distances": distances,
            }
        )


def list_attacked_indices(metrics: RobustnessMetrics) -> list[int]:
    """Return the images whose outcome depends on an adversarial example."""
    outcomes = enumerate(zip(metrics.broken_by, metrics.clean_right, strict=True))
    return [
        index
        for index, (name, is_correct) in outcomes
        if name and (is_correct or name != CLEAN_ERROR)
    ]


def parse_header(stored: dict[str, Any], indices: list[int], mask: Tensor | None) -> EvidenceHeader:
    """Load the output of `EvidenceHeader.to_json`, which is untrusted.

    Raises:
        InputError: The claims contradict each other.
        LookupError, TypeError, ValueError: `stored` is malformed.
    """
    check_format_version(stored["evidence_format"], EVIDENCE_FORMAT_VERSION, "this evidence")
    distances = stored["distances"]
    header = EvidenceHeader(
        metrics=RobustnessMetrics.from_dict(stored),
        provenance=Provenance.from_dict(stored, list(map(float, stored["clean_margins"]))),
        indices=indices,
        omitted_count=stored["omitted_count"],
        mask=mask,
        distances=distances and [inf if value is None else float(value) for value in distances],
    )
    _validate_lists(header)
    derived = header.metrics.to_dict() | {"example_count": len(indices)}
    for key in (*CLAIMED_KEYS, "example_count"):
        if stored[key] != derived[key]:
            raise InputError(
                f"it claims {key} {stored[key]!r:.40}, but its contents give {derived[key]!r:.40}"
            )
    missing_count = len(set(list_attacked_indices(header.metrics)) - set(indices))
    if missing_count != header.omitted_count:
        raise InputError(
            f"{missing_count} attacked images have no example, but omitted_count is "
            f"{header.omitted_count!r:.20}"
        )
    if compute_mask_digest(mask) != header.metrics.mask_digest:
        raise InputError("its mask does not match its mask_digest")
    return header


def _validate_lists(header: EvidenceHeader) -> None:
    metrics, data_indices = header.metrics, header.provenance.data_indices
    if not len(metrics):
        raise InputError("it covers no images")
    required_lists: dict[str, tuple[Any, type]] = {
        "broken_by": (metrics.broken_by, str),
        "clean_right": (metrics.clean_right, bool),
        "labels": (metrics.true_labels, int),
        "image_checksums": (metrics.image_checksums, float),
    }
    optional_lists: dict[str, tuple[Any, type]] = {
        "targets": (metrics.targets, int),
        "distances": (header.distances, float),
        "data indices": (data_indices, int),
    }
    for name, (values, item_type) in (required_lists | optional_lists).items():
        if values is None and name in optional_lists:
            continue
        has_length = isinstance(values, list) and len(values) == len(metrics)
        if not has_length or any(type(value) is not item_type for value in values):
            raise InputError(f"{name} must be {len(metrics)} values of type {item_type.__name__}")
    indices = header.indices
    is_valid = all(type(index) is int and 0 <= index < len(metrics) for index in indices)
    if not is_valid or indices != sorted(set(indices)):
        raise InputError(f"indices must be distinct, increasing integers in [0, {len(metrics)})")
    if data_indices and (min(data_indices) < 0 or len(set(data_indices)) < len(metrics)):
        raise InputError("the data indices must be distinct and not negative")
