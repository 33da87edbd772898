"""The paths of a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path

FULL_RUN_VARIABLE = "UNMASK_WHOLE_RUN"  # set for the stages that `unmask run` starts
# The outputs of dvc.yaml in `results/`.
REPORT = "report.html"
SUMMARY = "summary.json"
DIAGNOSTICS = "diagnostics"
RESULT_FILES = (REPORT, SUMMARY, "metrics.json", "table.csv", "table.tex", "robustness.png")
SWEEP_FILES = (REPORT, SUMMARY, "table.csv", "table.tex", "heat-maps.png", "heat-maps.pdf")


@dataclass(frozen=True)
class Workspace:
    root: Path
    # Job store, MLflow data and logs. It stays in the original workspace when DVC runs a queued
    # experiment in a temporary copy.
    state_directory: Path

    @classmethod
    def from_cwd(cls) -> Workspace:
        return cls(Path.cwd(), Path(os.environ.get("DVC_ROOT", ".")).resolve() / ".unmask")

    @property
    def params_path(self) -> Path:
        return self.root / "params.yaml"

    @property
    def mlflow_database_path(self) -> Path:
        return self.state_directory / "mlflow.db"

    @property
    def logged_runs_path(self) -> Path:
        """Lists the MLflow runs that the stages of the current `unmask run` have completed."""
        return self.state_directory / "logged-runs"

    @property
    def results_directory(self) -> Path:
        return self.root / "results"

    @property
    def sweep_results_directory(self) -> Path:
        return self.results_directory / "sweep"

    def get_output_path(self, stage: str) -> Path:
        return self.root / ("data/prepared" if stage == "prepare" else f"artifacts/{stage}")

    def get_fingerprint_path(self, stage: str) -> Path:
        return self.root / ".unmask/fingerprints" / stage

    def prepare_log_path(self, name: str) -> Path:
        (self.state_directory / "logs").mkdir(parents=True, exist_ok=True)
        return self.state_directory / "logs" / f"{name}.log"
