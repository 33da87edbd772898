"""The stored summary of a sweep, and its table of trials."""

import base64
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rich.console import Console

from unmask.errors import check_format_version
from unmask.evaluation.verdict_rule import migrate_verdict
from unmask.reporting.formatting import format_display_name, format_value, replace_greek_names
from unmask.reporting.latex import LatexTable, find_highest_cells, format_latex
from unmask.reporting.summary import Summary, rename_reject_metrics
from unmask.reporting.table_export import TableCells
from unmask.reporting.tables import (
    ROBUST_ACCURACY_HEADER,
    create_verdict_table,
    create_wide_console,
    format_threat_model,
    print_summary,
)

# Version 1 had other names for the verdicts. Version 2 had no ties, and no keys of trials.
FORMAT_VERSION = 3
MAX_PRINTED_TRIALS = 40
METRIC_HEADERS = {
    "clean_accuracy": "Clean",
    "clean_rejection": "Rejected",
    "pgd_accuracy": "PGD",
    "robust_accuracy": ROBUST_ACCURACY_HEADER,
    "masking_gap": "Gap",
}


@dataclass(frozen=True)
class TrialSummary:
    name: str
    params: dict[str, Any]
    metrics: dict[str, float]  # on validation images; empty if the trial failed or was pruned
    outcome: str  # the verdict, or why there is none
    error_message: str | None = None
    is_finalist: bool = False
    key: str = ""  # the same in every sweep that has this trial
    model_params: dict[str, Any] = field(default_factory=dict)  # all hyperparameters
    job_keys: list[str] = field(default_factory=list)  # of its own training and evaluation jobs

    def to_dict(self) -> dict[str, Any]:
        identity = {"key": self.key, "model": dict(self.model_params), "jobs": list(self.job_keys)}
        return {
            "name": self.name,
            "point": deepcopy(self.params),
            "figures": dict(self.metrics),
            "outcome": self.outcome,
            "cause": self.error_message,
            "is_finalist": self.is_finalist,
        } | (identity if self.key else {})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(
            name=data["name"],
            params=data["point"],
            metrics=data["figures"],
            outcome=migrate_verdict(data["outcome"]),
            error_message=data.get("cause"),
            is_finalist=data.get("is_finalist", False),
            key=data.get("key", ""),
            model_params=data.get("model", {}),
            job_keys=data.get("jobs", []),
        )


@dataclass(frozen=True)
class SweepSummary:
    defense: str
    objective: str
    search_method: str
    dimensions: dict[str, Any]  # by name: a list of values, or a dict of `min`, `max` and `log`
    image_count: int  # of validation images
    trials: list[TrialSummary]  # best first
    test_summary: Summary | None  # of the winner only; None after a tie
    job_keys: list[str]  # of every job that the sweep used
    test_metrics: dict[str, float] = field(default_factory=dict)  # named as a trial's metrics
    best_count: int = 1  # of the trials that share the first rank
    threat_label: str = ""  # needed only without `test_summary`

    @property
    def title(self) -> str:
        test_summary = self.test_summary
        threat_model = format_threat_model(test_summary) if test_summary else self.threat_label
        return f"Accuracy in % on {self.image_count:,} validation images, {threat_model}"

    @property
    def best_trials(self) -> list[TrialSummary]:
        return self.trials[: self.best_count]

    def describe_tie(self) -> str:
        return (
            f"No winner: the first {self.best_count:,} trials are tied, so none was evaluated on "
            "test images. More validation images may separate them."
        )

    def get_coordinate(self, trial: TrialSummary, name: str) -> Any:
        """Return the index of the trial's value in a list dimension, or its value in a range."""
        values, value = self.dimensions[name], trial.params[name]
        return values.index(value) if isinstance(values, list) else value

    def shorten_param_names(self, params: dict[str, Any]) -> dict[str, Any]:
        """Rename keys such as `surrogate.beta` to `beta`, unless two names would collide."""
        short_names = {name: name.rpartition(".")[2] for name in self.dimensions}
        if len(set(short_names.values())) < len(short_names):
            return {name: params[name] for name in self.dimensions}
        return {short_name: params[name] for name, short_name in short_names.items()}

    def build_table(self) -> TableCells:
        metric_names = [name for name in METRIC_HEADERS if name in self.trials[0].metrics]
        metric_headers = [METRIC_HEADERS[name] for name in metric_names]
        table = [[*map(replace_greek_names, self.dimensions), *metric_headers, "Outcome"]]
        for trial in self.trials:
            cells = [format_value(trial.params[name]) for name in self.dimensions]
            for name in metric_names:
                cells.append(f"{100 * trial.metrics[name]:.1f}" if trial.metrics else "–")
            cells.append(f"{trial.outcome} (thorough)" if trial.is_finalist else trial.outcome)
            table.append(cells)
        return table

    def format_latex(self) -> str:
        cells, header = self.build_table(), METRIC_HEADERS[self.objective]
        bold_cells = find_highest_cells(cells, [cells[0].index(header)])
        caption = f"Sweep of {format_display_name(self.defense)}. {self.title}, best first."
        return format_latex(LatexTable(cells, caption, "tab:sweep", (-1,), bold_cells))

    def build_csv_rows(self) -> list[dict[str, Any]]:
        return [
            {"rank": (rank if rank > self.best_count else 1) if trial.metrics else ""}
            | trial.params
            | rename_reject_metrics(trial.metrics, ())
            | {"thorough": trial.is_finalist, "outcome": trial.outcome}
            for rank, trial in enumerate(self.trials, 1)
        ]

    def to_dict(self) -> dict[str, Any]:
        optional_fields = {
            "test_metrics": dict(self.test_metrics),
            "tied": self.best_count if self.best_count > 1 else None,
            "threat": self.threat_label,
        }
        return {
            "format": FORMAT_VERSION,
            "defence": self.defense,
            "objective": self.objective,
            "search": self.search_method,
            "axes": deepcopy(self.dimensions),
            "images": self.image_count,
            "trials": [trial.to_dict() for trial in self.trials],
            "test": self.test_summary.to_dict() if self.test_summary else None,
            "jobs": list(self.job_keys),
        } | {name: value for name, value in optional_fields.items() if value}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        check_format_version(data["format"], FORMAT_VERSION, "this sweep")
        return cls(
            defense=data["defence"],
            objective=data["objective"],
            search_method=data["search"],
            dimensions=data["axes"],
            image_count=data["images"],
            trials=[TrialSummary.from_dict(trial) for trial in data["trials"]],
            test_summary=Summary.from_dict(data["test"]) if data["test"] else None,
            job_keys=data["jobs"],
            test_metrics=data.get("test_metrics", {}),
            best_count=data.get("tied", 1),
            threat_label=data.get("threat", ""),
        )


def render_tie_report(summary: SweepSummary, heat_maps_path: Path) -> str:
    """Return the HTML report of a sweep that has no winner, and hence no test result."""
    from jinja2 import Environment, PackageLoader

    environment = Environment(loader=PackageLoader("unmask.reporting", "."), autoescape=True)
    return environment.get_template("sweep_tie.html").render(
        sweep=summary, heat_maps_base64=base64.b64encode(heat_maps_path.read_bytes()).decode()
    )


def print_sweep_summary(summary: SweepSummary, console: Console) -> None:
    wide_console = create_wide_console(console)
    cells = summary.build_table()[: MAX_PRINTED_TRIALS + 1]
    table = create_verdict_table(cells, bold_header=METRIC_HEADERS[summary.objective])
    wide_console.print(f"\n{summary.title}, best first\n", table, sep="\n")
    omitted_count = len(summary.trials) - MAX_PRINTED_TRIALS
    if omitted_count > 0:
        wide_console.print(f"and {omitted_count:,} more")
    if summary.test_summary is None:
        console.print(f"\n{summary.describe_tie()}")
        return
    wide_console.print(f"\nBest trial: {replace_greek_names(summary.trials[0].name)}")
    print_summary(summary.test_summary, console)
