"""Per-image outcomes of an evaluation, the metrics derived from them, and their JSON form.

Needs no PyTorch.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import compress
from typing import Any, Self

from unmask.epsilon import format_epsilon
from unmask.errors import InputError, check_format_version
from unmask.evaluation.intervals import compute_wilson_bounds
from unmask.evaluation.strategy_names import StrategyName, migrate_strategy_label
from unmask.evaluation.verdict_rule import PGD_GAP, VERDICT_DESCRIPTIONS, Verdict, decide_verdict

# Format 1 had no verdict, predictions or protocol. Formats 1 and 2 had other strategy labels.
# Formats 1 to 3 had no execution. Formats 1 to 4 had no labels, checksums, targets or mask.
FORMAT_VERSION = 5
AUDIT_NAME = "audit"  # the value of `attack` in an audit's result
CLEAN_ERROR = "clean"  # in `broken_by`: misclassified without an attack
MIN_EVIDENCE_COUNT = 3  # images
MAX_BLACK_BOX_FRACTION = 0.02  # of the images; more make the robust accuracy unreliable
Z_SCORE_95 = 1.959964
CHECKSUM_TOLERANCE = 1e-3  # a quarter of an 8-bit level in one pixel
HEADING_WIDTH = 20  # characters, in a printed result

# Properties that `to_dict` writes for other programs, and `from_dict` recomputes.
_DERIVED_KEYS = (
    "verdict",
    "clean_accuracy",
    "robust_accuracy",
    "interval",
    "clean_rejection",
    "worst_case_error",
    "single_draw_accuracy",
    "pgd_accuracy",
    "masking_suspected",
    "masking_evidence",
    "is_reliable",
    "found_by",
    "guidance_added",
    "warnings",
    "per_class",
)


@dataclass(frozen=True)
class AttackStatistics:
    """Counts and flags that accumulate over the chunks of a test set.

    The field names are also the stored keys.

    Attributes:
        forward_passes: Forward passes through the model, counted per image.
        backward_passes: Backward passes through the model, counted per image.
        surrogate_passes: Both kinds of passes through the surrogate and the `stand_in`.
        pgd_tested: The number of successfully attacked images that PGD was run on.
        pgd_missed: The number of images that are robust under PGD, minus the robust count.
        without_gradient: The number of images on which gradient steps had no effect.
        black_box_images: The number of robust images that only gradient-free search could attack.
        single_draw_errors: For a randomized model, the expected number of correctly classified
            images on which a single prediction under attack is an error.
        infeasible_candidates: The number of an attack's candidates that violated the threat model.
        is_pgd_measured: PGD ran on every image; otherwise `pgd_missed` is an estimate.
        is_random: The model is randomized.
        is_batch_dependent: An image's scores depend on the other images in its batch.
        is_stateful: The model's forward pass changes its tensors.
        is_obstructed: Part of the forward pass blocks gradients.
        is_black_box: The model's file format provides no gradients.
        is_guided: The audit had a surrogate.
        still_gaining: The audit's last round still found adversarial examples.
    """

    forward_passes: int = 0
    backward_passes: int = 0
    surrogate_passes: int = 0
    pgd_tested: int = 0
    pgd_missed: float = 0.0
    without_gradient: int = 0
    black_box_images: int = 0
    single_draw_errors: float = 0.0
    infeasible_candidates: int = 0
    is_pgd_measured: bool = False
    is_random: bool = False
    is_batch_dependent: bool = False
    is_stateful: bool = False
    is_obstructed: bool = False
    is_guided: bool = False
    still_gaining: bool = False
    is_black_box: bool = False

    def __add__(self, other: "AttackStatistics") -> "AttackStatistics":
        """Sum the counts, and set each flag that is set in either operand."""
        totals: dict[str, Any] = {}
        for name, value in asdict(self).items():
            other_value = getattr(other, name)
            totals[name] = value | other_value if isinstance(value, bool) else value + other_value
        return AttackStatistics(**totals)


@dataclass(frozen=True, kw_only=True)
class RobustnessMetrics:
    """The outcome of one audit or attack for each image, and the metrics derived from it.

    The field names are also the stored keys, except that `true_labels` is stored as `labels`.

    Attributes:
        attack: The attack's name, or `"audit"`.
        eps: The perturbation budget.
        norm: The norm of the threat model.
        seed: The seed of the evaluation.
        classes: The number of classes, without the reject class.
        reject_class: The index of the output that rejects an input, if there is one.
        clean_right: Whether each clean image is classified correctly.
        broken_by: For each image, the strategy or attack that found its adversarial example;
            `"clean"` if the clean image is misclassified, and `""` if no error was found.
        tally: Pass counts, and the detected properties of the model.
        thorough: A description of the thorough phase, if it ran.
        clean_predictions: The predicted class of each clean image. Empty in format 1.
        protocol: How an adversarial example is verified. None in format 1.
        execution: The precision and the fast paths of the search, and why any was not used. None
            before format 4.
        batch_context: For a batch-dependent model, the indices of the clean images that follow
            each adversarial example in its batch.
        true_labels: The class index of each image. None before format 5.
        image_checksums: A number that identifies each clean image. None before format 5.
        targets: The target class of each image; None if the attack is untargeted.
        mask_digest: The SHA-256 of the mask; None if every pixel may change.
        quantize: Whether adversarial examples are 8-bit images.
    """

    attack: str
    eps: float
    norm: str
    seed: int
    classes: int
    reject_class: int | None
    clean_right: list[bool]
    broken_by: list[str]
    tally: AttackStatistics = field(default_factory=AttackStatistics)
    thorough: str | None = None
    clean_predictions: list[int] = field(default_factory=list)
    protocol: str | None = None
    execution: str | None = None
    batch_context: list[int] = field(default_factory=list)
    true_labels: list[int] | None = None
    image_checksums: list[float] | None = None
    targets: list[int] | None = None
    mask_digest: str | None = None
    quantize: bool = False

    def __len__(self) -> int:
        return len(self.broken_by)

    @property
    def threat_qualifiers(self) -> tuple[str, ...]:
        """Those of `"targeted"`, `"masked"` and `"8-bit"` that apply to the threat model."""
        applies = {
            "targeted": self.targets is not None,
            "masked": self.mask_digest is not None,
            "8-bit": self.quantize,
        }
        return tuple(name for name in applies if applies[name])

    @property
    def threat_description(self) -> str:
        """The threat model as text, such as `linf 8/255, targeted`."""
        return ", ".join([f"{self.norm} {format_epsilon(self.eps)}", *self.threat_qualifiers])

    @property
    def per_class(self) -> list[dict[str, float]] | None:
        """Each label's image count, clean accuracy and robust accuracy. None before format 5."""
        if self.true_labels is None:
            return None
        correct_counts = Counter(compress(self.true_labels, self.clean_right))
        robust_counts = Counter(compress(self.true_labels, self.is_robust))
        return [
            {
                "label": label,
                "images": count,
                "clean_accuracy": correct_counts[label] / count,
                "robust_accuracy": robust_counts[label] / count,
            }
            for label, count in sorted(Counter(self.true_labels).items())
        ]

    @property
    def is_robust(self) -> list[bool]:
        """Whether each image is classified correctly and has no adversarial example."""
        outcomes = zip(self.clean_right, self.broken_by, strict=True)
        return [is_correct and not label for is_correct, label in outcomes]

    @property
    def clean_accuracy(self) -> float:
        """The fraction of clean images that are classified correctly."""
        return sum(self.clean_right) / len(self)

    @property
    def robust_accuracy(self) -> float:
        """The fraction of images that are robust; an upper bound on the true value."""
        return sum(self.is_robust) / len(self)

    @property
    def clean_rejection(self) -> float:
        """The fraction of clean images that are rejected."""
        return (len(self) - sum(self.clean_right) - self.broken_by.count(CLEAN_ERROR)) / len(self)

    @property
    def worst_case_error(self) -> float:
        """The fraction of images that are misclassified, and not rejected, somewhere within eps."""
        return sum(map(bool, self.broken_by)) / len(self)

    @property
    def single_draw_accuracy(self) -> float | None:
        """A randomized model's expected robust accuracy without a majority vote; else None.

        This is the probability that a clean image is correct, and that a single prediction on its
        worst perturbation is no error.
        """
        if not self.tally.is_random:
            return None
        return self.clean_accuracy - self.tally.single_draw_errors / len(self)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the robust accuracy, over the choice of images."""
        accuracy = self.robust_accuracy
        lower, upper = compute_wilson_bounds(accuracy, len(self), Z_SCORE_95).tolist()
        return max(0.0, min(lower, accuracy)), min(1.0, max(upper, accuracy))

    @property
    def found_by(self) -> dict[str, int]:
        """The number of adversarial examples for each label in `broken_by`, largest first."""
        counts = Counter(label for label in self.broken_by if label not in ("", CLEAN_ERROR))
        return dict(counts.most_common())

    @property
    def pgd_accuracy(self) -> float | None:
        """The accuracy under PGD, measured or else estimated. None for a single attack."""
        if self.attack != AUDIT_NAME:
            return None
        return self.robust_accuracy + self.tally.pgd_missed / len(self)

    @property
    def guidance_added(self) -> int | None:
        """The number of adversarial examples found with the surrogate. None without one."""
        if not self.tally.is_guided:
            return None
        return sum(self._count_successes(lambda name: name.uses_surrogate).values())

    @property
    def constant_prediction(self) -> int | None:
        """The class that the model predicts for nearly every image, whatever its label."""
        if not self.clean_predictions:
            return None
        [(dominant_class, dominant_count)] = Counter(self.clean_predictions).most_common(1)
        error_count = sum(
            prediction == dominant_class and not is_correct
            for prediction, is_correct in zip(self.clean_predictions, self.clean_right, strict=True)
        )
        other_count = len(self) - dominant_count
        return dominant_class if error_count >= max(MIN_EVIDENCE_COUNT, 10 * other_count) else None

    @property
    def is_near_chance(self) -> bool:
        """Whether the model does no better than a constant or random prediction."""
        is_constant = self.constant_prediction is not None
        return len(self) >= 10 and (self._has_chance_accuracy or is_constant)

    @property
    def is_reliable(self) -> bool:
        """False if many robust images could only be attacked without gradients."""
        return self.tally.black_box_images <= MAX_BLACK_BOX_FRACTION * len(self)

    @property
    def verdict(self) -> Verdict | None:
        """The audit's verdict. None for a single attack, since the rule compares with PGD."""
        if self.pgd_accuracy is None:
            return None
        return decide_verdict(
            image_count=len(self),
            clean_count=sum(self.clean_right),
            robust_count=sum(self.is_robust),
            pgd_gap_count=self.tally.pgd_missed,
            is_near_chance=self.is_near_chance,
            has_useless_gradients=self._lacks_gradients or not self.is_reliable,
            is_black_box=self.tally.is_black_box,
        )

    @property
    def masking_suspected(self) -> bool:
        """Whether the verdict is `overestimated by PGD` or `gradient masking`."""
        return self.verdict in (Verdict.OVERESTIMATED, Verdict.GRADIENT_MASKING)

    @property
    def masking_evidence(self) -> list[str]:
        """The reasons for `masking_suspected`; empty if that is false."""
        if not self.masking_suspected:
            return []
        evidence, statistics = [], self.tally
        if PGD_GAP.is_above(statistics.pgd_missed, len(self)):
            gap = 100 * statistics.pgd_missed / len(self)
            evidence.append(f"{self._format_pgd_accuracy()}, an overestimate of {gap:.1f} points")
        if statistics.is_random:  # noise decides which strategy confirms a borderline image
            counts = self._count_successes(lambda name: name.uses_internals)
        else:
            counts = self._count_successes(lambda name: name.indicates_masking)
        if sum(counts.values()) >= MIN_EVIDENCE_COUNT:
            evidence.append(
                f"{sum(counts.values())} adversarial examples come from strategies that do not "
                f"follow the model's standard gradient ({_format_counts(counts)})"
            )
        if self._lacks_gradients:
            evidence.append(f"gradient steps had no effect on {statistics.without_gradient} images")
        elif not self.is_reliable:
            evidence.append("no useful gradient was found for the model, or for a network in it")
        if statistics.is_obstructed:
            evidence.append("part of the forward pass blocks gradients; the audit used BPDA")
        return evidence

    @property
    def warnings(self) -> list[str]:
        """Messages on chance accuracy, unreliability, infeasible candidates or no convergence."""
        messages = []
        if self.is_near_chance:
            messages.append(self._explain_near_chance())
        if self.tally.is_black_box:
            messages.append(
                "this is a black-box figure, and may be far too high: the model's file provides no "
                "gradients; pass the original network as stand_in or surrogate"
            )
        elif not self.is_reliable:
            messages.append(
                "the robust accuracy is unreliable, and may be far too high: no useful gradient "
                f"was found for {self.tally.black_box_images} robust images; pass a differentiable "
                "approximation of the model as stand_in, or a similar model as surrogate"
            )
        if self.tally.infeasible_candidates:
            messages.append(
                f"{self.tally.infeasible_candidates} candidates lay outside the ε-ball or [0, 1], "
                "and were discarded; project them with threat.project"
            )
        if self.tally.still_gaining:
            messages.append(
                "the audit reached its round limit while still finding adversarial examples; "
                "run it with thorough enabled"
            )
        return messages

    def with_measured_pgd(self, pgd: "RobustnessMetrics") -> Self:
        """Replace the audit's estimate of the accuracy under PGD with a measurement.

        Args:
            pgd: The metrics of PGD on the same images.

        Returns:
            A copy with the measured `pgd_accuracy`.
        """
        gap_count = sum(pgd.is_robust) - sum(self.is_robust)
        return replace(self, tally=replace(self.tally, pgd_missed=gap_count, is_pgd_measured=True))

    def with_successes(self, broken_by: Sequence[str]) -> Self:
        """Add another attack's successes. `pgd_accuracy` is unchanged, so the gap grows.

        Args:
            broken_by: For each image the other attack's label, or `""` where it failed.

        Returns:
            A copy with the per-image worst case. Existing labels take precedence.

        Raises:
            ValueError: If `broken_by` does not have one entry per image.
        """
        label_pairs = zip(self.broken_by, broken_by, strict=True)
        merged = replace(self, broken_by=[label or new_label for label, new_label in label_pairs])
        gap_count = self.tally.pgd_missed + sum(self.is_robust) - sum(merged.is_robust)
        return replace(merged, tally=replace(self.tally, pgd_missed=gap_count))

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON-compatible values.

        Returns:
            The format version, the derived metrics and the fields.
        """
        values = {name: getattr(self, name) for name in _list_field_names(RobustnessMetrics)}
        values["labels"] = values.pop("true_labels")
        return {
            "format": FORMAT_VERSION,
            "images": len(self),
            **{name: getattr(self, name) for name in _DERIVED_KEYS},
            **values,
            "tally": asdict(self.tally),
            "robust": self.is_robust,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Load the output of `to_dict`, migrating an earlier format.

        Args:
            stored: A dictionary of the current format or an earlier one.

        Returns:
            The metrics, with the current strategy labels.

        Raises:
            UnmaskError: If `stored` has a newer format.
        """
        check_format_version(stored["format"], FORMAT_VERSION, "this result")
        values = {name: stored[name] for name in _list_field_names(cls) if name in stored}
        values["true_labels"] = stored.get("labels")
        values["tally"] = AttackStatistics(**stored["tally"])
        # A single attack's labels are attack names, which a user may have chosen.
        if stored["format"] < 3 and stored["attack"] == AUDIT_NAME:
            values["broken_by"] = [migrate_strategy_label(label) for label in stored["broken_by"]]
        return cls(**values)

    def __str__(self) -> str:
        lower, upper = self.interval
        interval = f"95% interval {lower:.1%} to {upper:.1%}"
        rows = [
            ("Clean accuracy", f"{self.clean_accuracy:.1%}"),
            ("Robust accuracy", f"{self.robust_accuracy:.1%}  ({interval})"),
            ("", "an upper bound: a stronger attack may find more"),
        ]
        if self.reject_class is not None:
            rows.append(("Clean rejection", f"{self.clean_rejection:.1%}"))
            rows.append(("Worst-case error", f"{self.worst_case_error:.1%}"))
        if self.single_draw_accuracy is not None:
            accuracy = f"{self.single_draw_accuracy:.1%} accuracy with a single prediction"
            rows.append(("Randomized model", f"evaluated by majority vote; {accuracy}"))
        if (verdict := self.verdict) is not None:
            rows.append(("Verdict", f"{verdict}: {VERDICT_DESCRIPTIONS[verdict]}"))
            reasons = self.masking_evidence or [self._format_pgd_accuracy()]
            rows += [("", f"- {reason}") for reason in reasons]
            rows.append(("Successful attacks", _format_counts(self.found_by) or "none"))
        if (count := self.guidance_added) is not None:
            rows.append(
                ("Surrogate", f"transfer and G-PGA found {count} more adversarial examples")
            )
        if self.thorough:
            rows.append(("Thorough phase", self.thorough))
        if self.protocol:
            rows.append(("Verification", self.protocol))
        passes_per_image = (self.tally.forward_passes + self.tally.backward_passes) / len(self)
        rows.append(("Cost", f"{passes_per_image:,.0f} forward and backward passes per image"))
        lines = [f"{self.attack}: {len(self):,} images, {self.threat_description}"]
        lines += [f"{heading:{HEADING_WIDTH}}{text}" for heading, text in rows]
        lines += [f"Warning: {message}" for message in self.warnings]
        return "\n".join(lines)

    @property
    def _has_chance_accuracy(self) -> bool:
        chance = 1 / self.classes
        return self.clean_accuracy < chance + 0.1 * (1 - chance)

    @property
    def _lacks_gradients(self) -> bool:
        return self.tally.without_gradient > sum(self.clean_right) / 2

    def _count_successes(self, predicate: Callable[[StrategyName], bool]) -> dict[str, int]:
        """Return the entries of `found_by` for the strategies that satisfy `predicate`."""
        names = set(filter(predicate, StrategyName))
        return {label: count for label, count in self.found_by.items() if label in names}

    def _format_pgd_accuracy(self) -> str:
        if self.tally.is_pgd_measured:
            return f"accuracy under PGD is {self.pgd_accuracy:.1%}"
        return f"accuracy under PGD-20 is about {self.pgd_accuracy:.1%}"

    def _explain_near_chance(self) -> str:
        accuracy = f"clean accuracy is {self.clean_accuracy:.1%}"
        if self.clean_rejection >= 0.5:
            return (
                f"{accuracy}, because the model rejects {self.clean_rejection:.1%} of the clean "
                f"images; check its rejection threshold, and reject_class {self.reject_class}"
            )
        chance = 1 / self.classes
        if self._has_chance_accuracy:
            return (
                f"{accuracy}, near chance ({chance:.1%}): the preprocessing (mean and std, size, "
                "channel order), the weights or the labels are probably wrong"
            )
        return (
            f"{accuracy}, but the model is a constant predictor: it gives nearly every image "
            f"class {self.constant_prediction}; check its training and its weights"
        )


def concatenate_metrics(chunks: Sequence[RobustnessMetrics]) -> RobustnessMetrics:
    """Concatenate one evaluation's metrics on consecutive chunks of a test set."""
    return replace(
        chunks[0],
        clean_right=[is_correct for chunk in chunks for is_correct in chunk.clean_right],
        broken_by=[label for chunk in chunks for label in chunk.broken_by],
        clean_predictions=[index for chunk in chunks for index in chunk.clean_predictions],
        true_labels=_concatenate_lists([chunk.true_labels for chunk in chunks]),
        image_checksums=_concatenate_lists([chunk.image_checksums for chunk in chunks]),
        targets=_concatenate_lists([chunk.targets for chunk in chunks]),
        execution=chunks[-1].execution,  # a fast path may have failed on the way
        tally=sum((chunk.tally for chunk in chunks), AttackStatistics()),
        # Separate jobs may detect different properties; the longest protocol names the most.
        protocol=max((chunk.protocol for chunk in chunks), key=lambda text: len(text or "")),
    )


def merge_worst_case(
    metrics: RobustnessMetrics, attacks: dict[str, RobustnessMetrics]
) -> RobustnessMetrics:
    """Return the per-image worst case of `metrics` and `attacks`, whose keys become the labels."""
    for name, attack in attacks.items():
        if reason := find_threat_mismatch(metrics, attack) or find_data_mismatch(metrics, attack):
            raise InputError(
                f"the results of {metrics.attack} and {name} cannot be merged: {reason}"
            )
        metrics = metrics.with_successes([name if label else "" for label in attack.broken_by])
    return metrics


def find_threat_mismatch(first: RobustnessMetrics, second: RobustnessMetrics) -> str | None:
    """Return how the threat models of two results differ, or None if they are equal."""
    if (
        first.norm != second.norm
        or not math.isclose(first.eps, second.eps, rel_tol=1e-6)
        or first.threat_qualifiers != second.threat_qualifiers
    ):
        return f"their threat models are {first.threat_description} and {second.threat_description}"
    if first.targets != second.targets:
        return "their targets differ"
    return None if first.mask_digest == second.mask_digest else "their masks differ"


def find_data_mismatch(first: RobustnessMetrics, second: RobustnessMetrics) -> str | None:
    """Return how the images or labels of two results differ, as far as both record them."""
    if len(first) != len(second):
        return f"they cover {len(first):,} and {len(second):,} images"
    if first.image_checksums and second.image_checksums:
        pairs = zip(first.image_checksums, second.image_checksums, strict=True)
        for index, (checksum, other_checksum) in enumerate(pairs):
            if not abs(checksum - other_checksum) <= CHECKSUM_TOLERANCE:
                return f"their images differ, first at index {index}"
    if first.true_labels and second.true_labels and first.true_labels != second.true_labels:
        return "their labels differ"
    return None


def find_pgd_name(attacks: Sequence[dict[str, Any]]) -> str | None:
    """Return the name of the attack in a job's spec that measures the accuracy under PGD."""
    names = (spec["name"] for spec in attacks if spec["attack"] == "pgd" and not spec["bare"])
    return next(names, None)


def _concatenate_lists[T](lists: Sequence[list[T] | None]) -> list[T] | None:
    """Return None if any list is, as that of a chunk stored in an earlier format."""
    return None if None in lists else [value for values in lists for value in values or ()]


def _list_field_names(metrics_type: type[RobustnessMetrics]) -> list[str]:
    return [metrics_field.name for metrics_field in fields(metrics_type)]


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{label} {count}" for label, count in counts.items())
