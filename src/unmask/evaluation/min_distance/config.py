"""The tuned constants of the minimum-distance search. Needs no PyTorch."""

from dataclasses import dataclass, replace
from typing import Literal

from unmask.evaluation.audit.config import AuditConfig, Decay


@dataclass(frozen=True)
class Stage:
    """Descents of equal length. Its schedules are geometric.

    Attributes:
        start: "clean" runs toward the closest classes, "random" from extreme points at the best
            distance so far, and "best" continues the closest results of the earlier stages.
        descent_count: Descents per image.
        step_sizes: As fractions of ε.
        smoothing: The width of the smoothed backward pass.
        max_eps_changes: The largest relative change of ε in one step.
        smoothing_factors: Multiply `smoothing`, from the first descent to the last. Smoothing
            reveals the closest optimum of some models and hides that of others, so without these
            a descent inherits the factor of the result that it continues.
        min_l1_step_size: A smaller step cannot move budget between pixels of similar gradient.
    """

    start: Literal["clean", "random", "best"]
    descent_count: int
    step_count: int
    step_sizes: Decay
    smoothing: Decay
    max_eps_changes: Decay
    smoothing_factors: Decay | None = None
    min_l1_step_size: float = 0.15


STAGES = (
    Stage("clean", 3, 10, Decay(2, 0.4), Decay(1, 0.1), Decay(0.3, 0.15), Decay(1, 1)),
    Stage("clean", 4, 9, Decay(1.5, 0.2), Decay(1, 0.1), Decay(0.3, 0.05), Decay(0.15, 0.15)),
    Stage("random", 4, 15, Decay(2, 0.2), Decay(0.7, 0.02), Decay(0.2, 0.05), Decay(1.5, 0.2)),
    Stage("best", 3, 20, Decay(0.7, 0.05), Decay(0.2, 0.005), Decay(0.1, 0.02)),
    Stage("best", 1, 34, Decay(0.2, 0.002), Decay(0.02, 0.0005), Decay(0.03, 0.0005), None, 0.6),
)
REPEATED_AUDIT_CONFIG = AuditConfig(
    max_levels=3, min_passes=0, small_set_restart_fraction=0, black_box_queries=200
)
CHECK_CONFIG = replace(REPEATED_AUDIT_CONFIG, max_levels=1, black_box_queries=48)


@dataclass(frozen=True, kw_only=True)
class DistanceConfig:
    stages: tuple[Stage, ...] = STAGES
    # The most likely wrong classes, whose distances are estimated from their gradients.
    screening_class_count: int = 9
    # In l1, the largest change of a pixel in a step of size 1, relative to what ε permits.
    l1_pixel_step: float = 0.5
    # Momentum of the descents.
    momentum: float = 0.5
    # ε aims this fraction of its largest change beyond the boundary.
    eps_overshoot: float = 0.05
    # The largest relative growth of ε in one step, before a descent's first success.
    max_growth: float = 1.0
    # A margin must be below minus this fraction of the largest clean logits.
    margin_tolerance: float = 1e-5

    # --- The audit's check of the descents ---

    # Without the check, every sample gets the audits.
    checks_plain_networks: bool = True
    # A plain network is checked on this many samples, or on one in this many if that is fewer...
    check_sample_count: int = 16
    check_sample_divisor: int = 7
    # ...at this fraction of their distances.
    check_fraction: float = 0.9
    # The check is a short audit...
    check_config: AuditConfig = CHECK_CONFIG
    # ...and all samples get longer ones if it succeeds on more than this fraction.
    max_check_success_fraction: float = 0.125
    # Those audits have few levels, since every sample is near the boundary and would get all.
    audit_config: AuditConfig = REPEATED_AUDIT_CONFIG
    # The fraction by which a later audit's ε is first below a sample's distance. It doubles after
    # a success, up to the maximum, and after a failure falls to a quarter, down to the minimum.
    initial_reduction: float = 0.02
    max_reduction: float = 0.5
    min_reduction: float = 0.008
    # Multiplies the ε of the samples that have no example yet.
    search_growth: float = 4
    # Audits in sequence.
    max_audit_count: int = 24
    # Steps of the bisection between an image and its example.
    bisection_steps: int = 6


DEFAULT_DISTANCE_CONFIG = DistanceConfig()
THOROUGH_DISTANCE_CONFIG = DistanceConfig(
    checks_plain_networks=False,
    audit_config=replace(REPEATED_AUDIT_CONFIG, max_levels=AuditConfig.max_levels),
    initial_reduction=0.003,
    min_reduction=0.001,
)
