"""Export a result as an entry of RobustBench's `model_info` directory. Needs no PyTorch."""

from typing import Any

from unmask.epsilon import format_epsilon
from unmask.errors import InputError
from unmask.evaluation.metrics import RobustnessMetrics

ROBUSTBENCH_NORMS = ("linf", "l2")
# What an author fills in, with its default.
DESCRIPTIVE_FIELDS = {
    "link": "",
    "name": "",
    "authors": "",
    "additional_data": None,
    "number_forward_passes": 1,
    "dataset": "",
    "venue": "",
    "architecture": "",
}


def validate_robustbench_threat(norm: str, is_restricted: bool, has_reject_class: bool) -> None:
    """Require a threat model that RobustBench has, since an entry cannot name another."""
    if norm not in ROBUSTBENCH_NORMS or is_restricted or has_reject_class:
        raise InputError(
            "a RobustBench entry requires norm linf or l2, without targets, mask, quantize or "
            "reject_class; export the result's JSON instead"
        )


def build_model_info(metrics: RobustnessMetrics, version: str, **fields: Any) -> dict[str, Any]:
    """Return an entry whose `reported` is the robust accuracy and `autoattack_acc` is None."""
    validate_robustbench_threat(
        metrics.norm, bool(metrics.threat_qualifiers), metrics.reject_class is not None
    )
    if unknown_names := fields.keys() - DESCRIPTIVE_FIELDS.keys():
        raise InputError(
            f"{', '.join(sorted(unknown_names))} cannot be set; "
            f"choose from {', '.join(DESCRIPTIVE_FIELDS)}"
        )
    footnote = (
        f"The reported accuracy is that under '{metrics.attack}' of Unmask {version} on "
        f"{len(metrics):,} images. It is not a result of the standard AutoAttack evaluation."
    )
    if metrics.tally.is_random:
        footnote += " The model is randomized, and was evaluated by majority vote."
    return {
        **DESCRIPTIVE_FIELDS,
        **fields,
        "eps": format_epsilon(metrics.eps),
        "clean_acc": f"{100 * metrics.clean_accuracy:.2f}",
        "reported": f"{100 * metrics.robust_accuracy:.2f}",
        "autoattack_acc": None,
        "footnote": footnote,
        # A single attack has no verdict, so nothing rules out gradient masking.
        "unreliable": metrics.verdict is None
        or metrics.tally.is_black_box
        or not metrics.is_reliable,
    }
