"""Plot a sweep of one dimension: robust against clean accuracy, and accuracy against the value."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unmask.reporting.formatting import format_value, replace_greek_names, truncate_label
from unmask.reporting.sweep_summary import SweepSummary, TrialSummary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BEST_TRIAL_COLOR = "#e8262d"
FRONT_COLOR, DOMINATED_COLOR, PGD_COLOR = "#1f5fa8", "#9aa5b1", "#f0a03c"
MAX_LABELED_TRIALS = 12  # with more trials, only those on the Pareto front have a label


def find_pareto_front(trials: Sequence[TrialSummary]) -> list[TrialSummary]:
    """Return the trials that none dominates in clean and robust accuracy, by clean accuracy."""
    front: list[TrialSummary] = []
    for trial in sorted(trials, key=_get_point, reverse=True):
        if (
            not front
            or _get_point(trial) == _get_point(front[-1])
            or _get_point(trial)[1] > _get_point(front[-1])[1]
        ):
            front.append(trial)
    return front[::-1]


def sort_trials(summary: SweepSummary, name: str) -> list[TrialSummary]:
    """Return the trials that have metrics, in the order of their value of the dimension `name`."""
    trials = [trial for trial in summary.trials if trial.metrics]
    return sorted(trials, key=lambda trial: summary.get_coordinate(trial, name))


def draw_pareto_front(axes: Axes, summary: SweepSummary, name: str) -> None:
    trials = sort_trials(summary, name)
    front = find_pareto_front(trials)
    axes.plot(*_get_xy(trials), "o:", color=DOMINATED_COLOR, label="trials, in order of value")
    axes.plot(*_get_xy(front), "o-", color=FRONT_COLOR, label="Pareto front")
    best_xy = _get_xy(summary.best_trials)
    axes.scatter(*best_xy, s=180, facecolors="none", edgecolors=BEST_TRIAL_COLOR, linewidths=2)
    values_by_point: dict[tuple[float, float], list[str]] = {}
    for trial in trials if len(trials) <= MAX_LABELED_TRIALS else front:
        value = format_value(trial.params[name], 3)
        values_by_point.setdefault(_get_point(trial), []).append(value)
    short_name = replace_greek_names(name.rpartition(".")[2])
    for point, values in values_by_point.items():
        label = truncate_label(f"{short_name}={', '.join(values)}")
        axes.annotate(label, point, (6, 7), textcoords="offset points", fontsize=9)
    axes.margins(0.15)
    axes.set(xlabel="clean accuracy in %", ylabel="robust accuracy in %")
    _add_legend(axes)


def draw_accuracy_lines(axes: Axes, summary: SweepSummary, name: str) -> None:
    trials = sort_trials(summary, name)
    positions = [summary.get_coordinate(trial, name) for trial in trials]
    clean, pgd, robust = (
        [100 * trial.metrics[metric] for trial in trials]
        for metric in ("clean_accuracy", "pgd_accuracy", "robust_accuracy")
    )
    axes.plot(positions, clean, "o-", color=DOMINATED_COLOR, label="clean")
    axes.plot(positions, pgd, "o-", color=PGD_COLOR, label="PGD")
    axes.plot(positions, robust, "o-", color=FRONT_COLOR, label="robust accuracy")
    axes.fill_between(positions, robust, pgd, color=PGD_COLOR, alpha=0.2, lw=0, label="masking gap")
    axes.set_ylabel("accuracy in %")
    _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=4,
        frameon=False,
        fontsize=9,
        columnspacing=1,
    )


def _get_point(trial: TrialSummary) -> tuple[float, float]:
    return 100 * trial.metrics["clean_accuracy"], 100 * trial.metrics["robust_accuracy"]


def _get_xy(trials: Sequence[TrialSummary]) -> tuple[list[float], list[float]]:
    points = [_get_point(trial) for trial in trials]
    return [x for x, _ in points], [y for _, y in points]
