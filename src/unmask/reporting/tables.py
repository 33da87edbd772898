"""Format a summary as tables for the terminal and for export."""

from collections.abc import Callable, Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unmask.evaluation.verdict_rule import VERDICT_DESCRIPTIONS, Verdict
from unmask.reporting.formatting import format_display_name, format_threat, replace_greek_names
from unmask.reporting.latex import LatexTable, find_highest_cells, format_latex
from unmask.reporting.summary import (
    ROBUST_ACCURACY,
    Summary,
    SummaryRow,
    get_threat_metric_name,
    rename_reject_metrics,
)
from unmask.reporting.table_export import TableCells

VERDICT_STYLES: dict[str, str] = {
    Verdict.ROBUST: "green",
    Verdict.OVERESTIMATED: "yellow",
    Verdict.GRADIENT_MASKING: "bold red",
    Verdict.NOT_ROBUST: "red",
}
REJECT_OPTION_HEADING = (
    "Models that may reject: correct when clean, and correct or rejected under attack"
)
ROBUST_ACCURACY_HEADER = "Robust accuracy"
ROBUST_ACCURACY_NOTE = (
    "Robust accuracy: worst case per image over the audit and all other attacks; an upper bound."
)
ERROR_NOTE = "Error: the images that are misclassified, not rejected, under some attack."
EXPLAINED_VERDICTS = (Verdict.INCONCLUSIVE, Verdict.OVERESTIMATED, Verdict.GRADIENT_MASKING)

type NameFormatter = Callable[[str], str]


def create_wide_console(console: Console) -> Console:
    """Return a console that never truncates a cell. A narrow terminal wraps the lines instead."""
    return Console(file=console.file, width=1000, markup=False, highlight=False, emoji=False)


def create_table(numeric_headers: Iterable[str], *text_headers: str) -> Table:
    """Return an empty table with the text columns first, then the numeric columns."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in text_headers:
        table.add_column(Text(header), no_wrap=True)
    for header in numeric_headers:
        table.add_column(Text(header), justify="right", no_wrap=True)
    return table


def create_verdict_table(cells: TableCells, bold_header: str) -> Table:
    """Return a table with names in its first column and colored verdicts in its last."""
    headers, *rows = cells
    table = create_table(headers[1:-1], headers[0])
    table.add_column(f" {headers[-1]}", no_wrap=True)
    for *row, verdict in rows:
        texts = [
            Text(cell, "bold" if header == bold_header else "")
            for header, cell in zip(headers, row, strict=False)
        ]
        style = VERDICT_STYLES.get(verdict.partition(" (")[0], "")  # without "(thorough)"
        table.add_row(*texts, Text(f" {verdict}", style))
    return table


def print_summary(summary: Summary, console: Console) -> None:
    wide_console = create_wide_console(console)
    wide_console.print(f"\n{format_title(summary)}\n")
    for may_reject, cells in build_summary_tables(summary).items():
        if may_reject:
            wide_console.print(f"{REJECT_OPTION_HEADING}\n")
        wide_console.print(create_verdict_table(cells, ROBUST_ACCURACY_HEADER), "")
    wide_console.print(*_build_footnotes(summary), sep="\n")


def get_metric_headers(summary: Summary, may_reject: bool) -> dict[str, str]:
    """Return the headers of a table's numeric columns, by metric name."""
    headers = {"clean_accuracy": "Clean"}
    if may_reject:
        headers["clean_rejection"] = "Rejected"
    headers |= summary.attack_headers | {ROBUST_ACCURACY: ROBUST_ACCURACY_HEADER}
    if may_reject:
        headers["worst_case_error"] = "Error"
    for name, header in summary.threat_headers.items():
        headers[get_threat_metric_name(name)] = header
    return headers


def build_summary_tables(
    summary: Summary, format_name: NameFormatter = replace_greek_names
) -> dict[bool, TableCells]:
    """Return a table for each group of `Summary.group_by_reject_option`."""
    tables: dict[bool, TableCells] = {}
    for may_reject, rows in summary.group_by_reject_option().items():
        headers = get_metric_headers(summary, may_reject)
        body = [
            [format_name(row.name), *(format_percentage(row, key) for key in headers), row.verdict]
            for row in rows
        ]
        tables[may_reject] = [["Defense", *headers.values(), "Verdict"], *body]
    return tables


def format_summary_latex(summary: Summary) -> str:
    """The accuracy under a single attack is never bold, since gradient masking raises it."""
    tables = []
    for may_reject, cells in build_summary_tables(summary, format_display_name).items():
        bold_columns = [
            column
            for column, metric in enumerate(get_metric_headers(summary, may_reject), 1)
            if metric.startswith(("clean_accuracy", ROBUST_ACCURACY))
        ]
        bold_cells = find_highest_cells(cells, bold_columns)
        sentences = [f"{format_title(summary)}.", *list_column_notes(summary)]
        if may_reject:
            sentences += [f"{REJECT_OPTION_HEADING}.", ERROR_NOTE]
        if bold_cells:
            sentences.append("Bold: the highest clean and robust accuracy.")
        label = "tab:robustness-reject" if may_reject else "tab:robustness"
        tables.append(LatexTable(cells, " ".join(sentences), label, bold_cells=bold_cells))
    return format_latex(*tables)


def list_column_notes(summary: Summary) -> list[str]:
    notes = [ROBUST_ACCURACY_NOTE]
    if summary.threat_headers:
        notes.append("A column named after another threat model is the robust accuracy under it.")
    return notes


def format_title(summary: Summary) -> str:
    title = f"Accuracy in % on {summary.image_count:,} test images, {format_threat_model(summary)}"
    if summary.seed_count > 1:
        title += f", mean ± sd of {summary.seed_count} seeds"
    return title


def format_threat_model(summary: Summary) -> str:
    return format_threat(summary.norm, summary.eps, summary.threat_qualifiers)


def build_csv_rows(summary: Summary) -> list[dict[str, Any]]:
    metrics_by_model = summary.get_metrics()
    csv_rows: list[dict[str, Any]] = [
        {"defence": row.name, "verdict": row.verdict}
        | rename_reject_metrics(metrics_by_model[row.name], summary.attack_headers)
        for rows in summary.group_by_reject_option().values()
        for row in rows
    ]
    csv_rows[0].setdefault("robust_accuracy", "")  # dvc.yaml plots this column
    return csv_rows


def _build_footnotes(summary: Summary) -> list[str]:
    notes = list_column_notes(summary)
    verdicts = {row.verdict for row in summary.rows}
    for verdict in EXPLAINED_VERDICTS:
        if verdict in verdicts:
            notes.append(f"'{verdict}': {VERDICT_DESCRIPTIONS[verdict]}.")
    if any(row.may_reject for row in summary.rows):
        notes.append(ERROR_NOTE)
    for row in summary.rows:
        if row.outlier_sets:
            rates = [
                f"{format_percentage(row, f'rejected_{name}')}% of {name}"
                for name in row.outlier_sets
            ]
            notes.append(f"{row.name} rejects {', '.join(rates)}.")
        if "single_draw_accuracy" in row.means:
            notes.append(
                f"{row.name} is randomized, and evaluated by majority vote; its accuracy under the "
                f"audit with a single sample is {format_percentage(row, 'single_draw_accuracy')}%."
            )
        notes += [f"Warning: {row.name}: {warning}" for warning in row.warnings]
    return notes


def format_percentage(row: SummaryRow, metric: str) -> str:
    if metric not in row.means:  # such as an attack that was not run on this model
        return "–"
    text = f"{100 * row.means[metric]:.1f}"
    if row.deviations:
        text += f" ± {100 * row.deviations[metric]:.1f}"
    return text
