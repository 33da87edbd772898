"""The audit's tuned constants. Needs no PyTorch."""

# ruff: noqa: RUF009  (the named tuples used as defaults are immutable)

from dataclasses import dataclass, replace
from typing import NamedTuple

from unmask.evaluation.strategy_names import StrategyName


class Budget(NamedTuple):
    """A count that doubles with each level, from `initial` up to `maximum`."""

    initial: int
    maximum: int


class Decay(NamedTuple):
    """The first and the last value of a schedule."""

    first: float
    last: float


class Threshold(NamedTuple):
    """The minimum margin thresholds of a strategy, whatever its own reductions have been."""

    initial: float  # at level 0
    persistence: float  # the fraction of the previous level's threshold
    restart_weight: float = 0.0  # the fraction of the threshold of restarts at the same level


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    """The constants of the scheduler and the strategies.

    Step sizes are fractions of epsilon. Margins and margin thresholds are fractions of the margin
    scale, which is the median margin reduction of the initial PGD. A strategy attacks the samples
    whose margins lie below its threshold.

    To vary a field, pass `config=AuditConfig(max_levels=3)` to `Evaluator.run_audit`.
    """

    # --- Scheduler: rounds and batches ---

    # Attempts of one strategy on one sample.
    max_levels: int = 10
    # Rounds, in each of which every strategy makes the attempts that are due.
    max_rounds: int = 20
    # Consecutive levels without success that end the schedule, given a faithful proxy.
    max_failed_levels: int = 2
    # Levels of one sample that may fill the spare width of one batch.
    max_levels_per_round: int = 4
    # Strategies that do not run in the rounds, for an ablation.
    disabled_strategies: tuple[StrategyName, ...] = ()
    # Pixel values that a strategy attacks at once, which bounds its memory.
    max_chunk_values: int = 2**22

    # --- Scheduler: the calibration set, on which every strategy runs in the first round ---

    # It has this many times the square root of the robust count...
    calibration_sqrt_factor: float = 0.75
    # ...and at least this many samples...
    calibration_min_count: int = 16
    # ...a minimum that is limited to the image count divided by this.
    calibration_min_count_divisor: int = 6

    # --- Scheduler: margin thresholds ---

    # Passes worth spending on one more adversarial example.
    max_passes_per_success: int = 4000
    # Multiplies the quantile of the margin reductions that `max_passes_per_success` selects.
    safety_factor: float = 2
    # Fewer images reveal less of the largest reductions, so the safety factor grows.
    small_set_size: int = 128
    # It is multiplied by (small_set_size / image count) to this power.
    small_set_exponent: float = 0.25
    # A threshold that only persistence keeps above 0 becomes 0 below this.
    min_persistent_threshold: float = 0.01
    # A margin reduction up to this counts as zero.
    negligible_margin: float = 0.02
    # A sample whose initial reduction exceeds this many margin scales gets its own scale.
    sample_scale_ratio: float = 2
    # Standard deviations of a stochastic model's margin that a reduction must exceed.
    noise_std_count: float = 3
    # A threshold of refinement or restarts above this indicates local optima.
    local_optimum_threshold: float = 0.12
    # The fraction of refinement's excess over it that is the minimum threshold of restarts.
    refinement_excess_weight: float = 0.5

    # --- Scheduler: the minimum thresholds of each strategy ---

    # For target screening. It succeeds too rarely for the calibration set to predict that.
    screening_threshold: Threshold = Threshold(0.6, 0.4)
    # For refinement.
    refinement_threshold: Threshold = Threshold(0.06, 0, 0.5)
    # For restarts.
    restart_threshold: Threshold = Threshold(0, 0.65)
    # For the short Square.
    square_threshold: Threshold = Threshold(0, 0, 0.5)
    # For the strategies that need a reject class, a surrogate, BPDA or an input from the user.
    optional_threshold: Threshold = Threshold(0.03, 0.4, 0.25)

    # --- Scheduler: the final attacks ---

    # A sample gets the full Square if a short one reaches this fraction of its initial reduction.
    black_box_reduction_ratio: float = 0.25
    # If more than this fraction of the probed samples do, every robust sample gets it.
    black_box_fraction: float = 0.25
    # The queries of the full Square.
    black_box_queries: int = 5000
    # Margins below this many times the error of a reduced precision are refined in float32.
    close_margin_factor: float = 4

    # --- Strategies ---

    # Steps between extreme points, for the initial PGD and target screening.
    initial_step_sizes: tuple[float, ...] = (1, 2)
    # The width of their smoothed backward pass, if any.
    initial_smoothing: float | None = None
    # The most EOT samples of those steps, which only rank the samples for later attacks.
    initial_eot_samples: int = 2
    # Samples with the smallest initial reduction, on which the gradients are probed again.
    gradient_probe_count: int = 8
    # Momentum of the runs with large steps.
    coarse_momentum: float = 0.5
    # Momentum of the runs with small steps.
    fine_momentum: float = 0.8
    # Their step sizes.
    fine_step_sizes: Decay = Decay(0.4, 0.03)
    # Target classes per attempt, in target screening, refinement and restarts.
    targets_per_attempt: int = 3
    # Classes per attempt whose margins are predicted from their gradients.
    screening_class_count: int = 8
    # The error allowed for such a prediction.
    screening_tolerance: float = 0.4
    # A sample is always screened if a class's margin fell by this factor in the initial PGD.
    screening_priority_ratio: float = 2
    # Steps of a batch of refinements and restarts that are mostly first attempts.
    coarse_steps: int = 12
    # Steps of any other such batch.
    fine_steps: int = 24
    # Their momentum.
    descent_momentum: float = 0.0
    # The size of the first step. The sizes fall geometrically...
    first_step_size: float = 2
    # ...to this in a first attempt...
    coarse_last_step_size: float = 0.2
    # ...and to this in a later one.
    fine_last_step_size: float = 0.02
    # The width of the smoothed backward pass in the first step of a refinement.
    refinement_smoothing: float = 0.2
    # The same in a restart. The widths fall geometrically...
    restart_smoothing: float = 0.5
    # ...to this in a first attempt...
    coarse_last_smoothing: float = 0.005
    # ...and to this in a later one.
    fine_last_smoothing: float = 0.001
    # A later refinement multiplies its first step and width by a random factor between this and 1.
    min_refinement_scale: float = 0.05
    # The same for a later restart.
    min_restart_scale: float = 0.4
    # The fraction of its steps whose loss has a random linear function of the logits added...
    diversified_step_fraction: float = 0.25
    # ...and the l2 norm of that function's weights.
    diversified_weight_norm: float = 0.7
    # With targets, the temperature of the soft margin per step size, relative to the clean margin.
    soft_margin_temperature: float = 0.2
    # Restarts per attempt.
    restart_count: Budget = Budget(1, 4)
    # Queries of the short Square.
    square_queries: Budget = Budget(24, 512)
    # The fraction of the image's area that a square covers.
    square_area_fractions: Decay = Decay(0.05, 0.002)
    # The most sequential calls that they take. Few are accepted, so batching them loses little.
    square_max_steps: int = 12
    # The same after level 0, on a device where a sequential call costs many images.
    square_max_wide_steps: int = 6
    # Steps that ignore the reject class.
    reject_bypass_steps: Budget = Budget(8, 32)
    # This many times as many small steps then avoid it.
    reject_bypass_refinement_factor: int = 2
    # PGD steps on the surrogate, and as many small steps on the model.
    transfer_steps: Budget = Budget(10, 40)
    # Steps of G-PGA.
    g_pga_steps: Budget = Budget(20, 80)
    # Their constant size.
    g_pga_step_size: float = 0.25
    # Steps with the user's loss or approximation, or with the standard gradient instead of BPDA.
    adaptive_steps: Budget = Budget(16, 128)
    # Small steps from the user's starting points.
    custom_start_steps: int = 16

    # --- The restart phase ---

    # Passes per chunk of the images, unless no sample stays robust.
    min_passes: int = 1000
    # With local optima, a small set gets up to this fraction of its passes again.
    small_set_restart_fraction: float = 0.5
    # Passes per robust sample if discontinuous activations create many local optima.
    discontinuity_passes: int = 400
    # The thorough phase's budget, as a fraction of AutoAttack's passes.
    thorough_budget_fraction: float = 0.75
    # The budget is split evenly over these fractions of the robust samples, smallest margin first.
    restart_phase_fractions: tuple[float, ...] = (1.0, 0.25, 0.0625)
    # The minimum number of samples in such a phase.
    restart_min_phase_size: int = 4

    # --- The attack on internal logits and gates ---

    # Ensemble members attacked one by one; the others only take part in the soft vote.
    internal_max_single_members: int = 8
    # Combinations of gate choices that are tried.
    internal_max_gate_objectives: int = 6
    # Steps in each round.
    internal_step_counts: tuple[int, ...] = (16, 24, 24, 24, 24, 48)
    # Their sizes.
    internal_step_sizes: Decay = Decay(1.0, 0.04)
    # Their momentum.
    internal_momentum: float = 0.8
    # Consecutive rounds without success after which an objective is dropped.
    internal_max_failed_rounds: int = 2
    # Samples in an objective's first batch; later batches double.
    internal_first_batch_size: int = 24
    # The same for an objective with gates, whose success the margins predict less well.
    internal_first_gate_batch_size: int = 48
    # Multiplies a stochastic proxy's EOT samples in those rounds.
    internal_eot_factor: int = 2
    # The agreement with the model's predictions that makes internal logits a faithful proxy.
    internal_min_agreement: float = 0.8

    def adapt_to_norm(self, norm: str) -> "AuditConfig":
        """Smooth more and try more classes in l1.

        A local gradient says little about a large change of a few pixels.
        """
        if norm != "l1":
            return self
        return replace(
            self,
            initial_step_sizes=(2, 2, 1),
            initial_smoothing=1.0,
            targets_per_attempt=5,
            screening_tolerance=2,
            refinement_smoothing=0.5,
            restart_smoothing=1.0,
            coarse_last_smoothing=0.05,
            fine_last_smoothing=0.005,
            coarse_last_step_size=0.3,
            fine_last_step_size=0.06,
            descent_momentum=0.5,
        )


DEFAULT_AUDIT_CONFIG = AuditConfig()
