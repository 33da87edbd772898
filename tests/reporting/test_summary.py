"""Worst-case metrics, their aggregation over seeds, and the summary tables."""

import csv
import io
import json
import re
from dataclasses import replace

from helpers.browser import Page
from helpers.evaluations import create_evaluation, create_metrics
from rich.console import Console

from unmask.reporting.formatting import format_threat
from unmask.reporting.html_report import HtmlReport
from unmask.reporting.plots import draw_summary
from unmask.reporting.summary import Summary
from unmask.reporting.table_export import write_csv
from unmask.reporting.tables import build_csv_rows, format_summary_latex, print_summary


def test_robust_accuracy_is_worst_case_per_image():
    metrics = create_evaluation(range(0, 60), range(10, 70)).metrics
    assert (metrics["pgd"], metrics["audit"], metrics["robust_accuracy"]) == (0.6, 0.6, 0.5)


def test_robust_accuracy_counts_diagnostic_successes():
    evaluation = create_evaluation(range(60), range(50))
    metrics = replace(evaluation, diagnostic_successes={"sanity": [0, 1, 99]}).metrics
    assert (metrics["audit"], metrics["robust_accuracy"]) == (0.5, 0.48)


def test_summary_separates_models_with_reject_option(tmp_path):
    baseline = create_evaluation(range(60), range(50), "baseline")
    detector = replace(baseline, name="detector", audit=replace(baseline.audit, reject_class=10))
    summary = Summary.from_evaluations([detector, baseline], {"pgd": "PGD-20"})
    output = io.StringIO()
    print_summary(summary, Console(file=output))
    first_table, second_table = output.getvalue().split("Models that may reject")
    assert "detector" not in first_table and "baseline" not in second_table
    pattern = r"Robust accuracy +Error.*detector +100.0 +0.0 +60.0 +50.0 +50.0"
    assert re.search(pattern, second_table, re.DOTALL)

    write_csv(tmp_path / "table.csv", build_csv_rows(summary))
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    columns = ("robust_accuracy", "pgd", "robust_or_rejected", "pgd_or_rejected")
    assert [[row[column] for column in columns] for row in rows] == [
        ["0.5", "0.6", "", ""],
        ["", "", "0.5", "0.6"],
    ]


def test_summary_aggregates_seeds_and_escapes_names(tmp_path):
    name = "=[bold]$x^$:smile:"
    evaluations = [create_evaluation(range(count), range(count), name) for count in (60, 70, 80)]
    summary = Summary.from_dict(Summary.from_evaluations(evaluations, {"pgd": "PGD-20"}).to_dict())
    output = io.StringIO()
    print_summary(summary, Console(file=output, width=20))
    assert "70.0 ± 10.0" in output.getvalue()
    assert name in output.getvalue()

    write_csv(tmp_path / "table.csv", build_csv_rows(summary))
    (row,) = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (row["defence"], row["robust_accuracy_std"]) == (f"'{name}", "0.1")
    draw_summary(summary, [tmp_path / "figure.png"])
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_further_threat_models_are_columns_of_every_table():
    threats = {"l1": create_metrics("audit", range(25))}
    baseline = replace(
        create_evaluation(range(60), range(50), "baseline", quantize=True), threats=threats
    )
    detector = replace(baseline, name="detector", audit=replace(baseline.audit, reject_class=10))
    header = format_threat("l1", 12, ["targeted"])
    summary = Summary.from_evaluations([baseline, detector], {}, {"l1": header})
    summary = Summary.from_dict(json.loads(json.dumps(summary.to_dict())))

    output = io.StringIO()
    print_summary(summary, Console(file=output))
    pattern = r"ℓ∞ ε = 0.3, 8-bit.*accuracy +ℓ1 ε = 12, targeted.*baseline +100.0 +50.0 +25.0"
    assert re.search(pattern, output.getvalue(), re.DOTALL)
    assert r"Robust accuracy & $\ell_1$ $\varepsilon$ = 12" in format_summary_latex(summary)
    assert summary.get_metrics()["baseline"]["robust_accuracy_l1"] == 0.25
    baseline_row, detector_row = build_csv_rows(summary)
    assert baseline_row["robust_accuracy_l1"] == detector_row["robust_or_rejected_l1"] == 0.25
    assert "robust_accuracy_l1" not in detector_row
    html = HtmlReport("", summary, [baseline, detector], {}, [], "", {}).render()
    assert Page(html).texts.count(header) == 4  # the overview and the table, for both groups


def test_robust_accuracy_counts_min_distances_within_epsilon():
    evaluation = create_evaluation(range(60), range(50))
    evaluation = replace(evaluation, min_distances=[0.2, 0.3, 0.31, float("inf")])
    assert evaluation.metrics["robust_accuracy"] == 0.48
    assert evaluation.worst_case.found_by["min-distance"] == 2
