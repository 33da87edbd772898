"""A sweep's heat maps and Pareto front."""

import pytest
from helpers.evaluations import create_evaluation
from matplotlib.figure import Figure

from unmask.reporting.heat_maps import compute_color_scale, draw_heat_maps
from unmask.reporting.pareto_plot import find_pareto_front
from unmask.reporting.summary import Summary
from unmask.reporting.sweep_summary import SweepSummary, TrialSummary


def create_trial(clean, robust, gap=0.0, **params):
    metrics = {"clean_accuracy": clean, "robust_accuracy": robust, "masking_gap": gap}
    return TrialSummary(str(params), params, metrics | {"pgd_accuracy": robust + gap}, "robust")


def create_sweep(dimensions, trials):
    test_summary = Summary.from_evaluations([create_evaluation(range(60), range(50))], {})
    return SweepSummary(
        "trades", "robust_accuracy", "grid", dimensions, 300, trials, test_summary, []
    )


@pytest.fixture
def saved_figures(monkeypatch):
    figures, save_figure = [], Figure.savefig

    def record_and_save(figure, *arguments, **options):
        figures.append(figure)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return figures


def test_pareto_front_omits_dominated_trials_and_keeps_ties():
    points = [(0.9, 0.5), (0.8, 0.6), (0.8, 0.55), (0.7, 0.6), (0.95, 0.1), (0.9, 0.5)]
    trials = [create_trial(*point, index=index) for index, point in enumerate(points)]
    assert sorted(trial.params["index"] for trial in find_pareto_front(trials)) == [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("values", "metric", "expected"),
    [
        ((0.61, 0.7), "robust_accuracy", (61, 70)),
        ((0.61, 0.611), "robust_accuracy", (61, 66)),
        ((0.99, 1), "robust_accuracy", (95, 100)),
        ((0.2, 0.6), "masking_gap", (0, 60)),
    ],
)
def test_color_scale_spans_values_but_not_noise(values, metric, expected):
    scale = compute_color_scale([create_trial(1, value, value) for value in values], metric)
    assert (scale["vmin"], scale["vmax"]) == pytest.approx(expected)


def test_heat_maps_have_masking_gap_panel(tmp_path, saved_figures):
    trials = [
        create_trial(0.9, 0.5, 0.02, eta=1, delta=0),
        create_trial(0.9, 0, 0.8, eta=6, delta=0),
    ]
    trials.append(TrialSummary("", {"eta": 1, "delta": 0.5}, {}, "failed"))
    draw_heat_maps(create_sweep({"eta": [1, 6], "delta": [0, 0.5]}, trials), tmp_path / "maps.png")
    (axes,) = (axes for axes in saved_figures[0].axes if "Masking gap" in axes.get_title())
    assert {text.get_text() for text in axes.texts} == {"2.0", "80.0", "failed"}
    assert (tmp_path / "maps.pdf").read_bytes().startswith(b"%PDF")


def test_one_dimension_gives_pareto_front(tmp_path, saved_figures):
    trials = [create_trial(0.75, 0.5, beta=6), create_trial(0.875, 0.25, beta=1)]
    trials += [create_trial(0.5, 0.25, beta=12), TrialSummary("", {"beta": 3}, {}, "failed")]
    draw_heat_maps(create_sweep({"beta": [1, 3, 6, 12]}, trials), tmp_path / "maps.png")
    axes = saved_figures[0].axes[0]
    (front,) = (line for line in axes.lines if line.get_label() == "Pareto front")
    assert front.get_xydata().tolist() == [[75, 50], [87.5, 25]]
    assert [text.get_text() for text in axes.texts] == ["β=1", "β=6", "β=12"]
