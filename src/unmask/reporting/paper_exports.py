"""The curves and the detailed tables of a report, and their files."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from unmask.evaluation.robustness_curve import RobustnessCurve
from unmask.reporting import detail_tables
from unmask.reporting.curves import build_curve_rows, draw_curves
from unmask.reporting.figures import list_figure_paths
from unmask.reporting.formatting import format_display_name
from unmask.reporting.latex import format_latex
from unmask.reporting.summary import Summary
from unmask.reporting.table_export import format_csv


@dataclass(frozen=True)
class PaperExports:
    summary: Summary
    evaluations: detail_tables.EvaluationsByModel
    output_names: Mapping[str, Mapping[int, str]]  # by model, the class name of each output

    @cached_property
    def curves(self) -> dict[str, RobustnessCurve]:
        return {
            name: RobustnessCurve.from_distances(
                [evaluation.worst_case for evaluation in evaluations],
                [evaluation.min_distances for evaluation in evaluations],
            )
            for name, evaluations in self.evaluations.items()
            if all(len(evaluation.min_distances) for evaluation in evaluations)
        }

    @cached_property
    def model_pairs(self) -> list[detail_tables.ModelPair]:
        return detail_tables.compare_models(self.summary, self.evaluations)

    @cached_property
    def class_results(self) -> detail_tables.ClassResultsByModel:
        return {
            name: detail_tables.compute_class_results(evaluations, self.output_names[name])
            for name, evaluations in self.evaluations.items()
        }

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The content of each file, by its name. A table without rows has no files."""
        summary, evaluations, pairs = self.summary, self.evaluations, self.model_pairs
        exports = {
            "seeds": (
                detail_tables.build_seed_rows(summary, evaluations),
                detail_tables.build_seed_tables(summary, evaluations, format_display_name),
            ),
            "classes": (
                detail_tables.build_class_rows(summary, self.class_results),
                detail_tables.build_class_tables(summary, self.class_results, format_display_name),
            ),
            "comparisons": (
                detail_tables.build_comparison_rows(pairs),
                [detail_tables.build_comparison_table(summary, pairs, format_display_name)],
            ),
        }
        files = {}
        for name, (csv_rows, tables) in exports.items():
            if csv_rows:
                files[f"{name}.csv"] = format_csv(csv_rows).encode()
                files[f"{name}.tex"] = format_latex(*tables).encode()
        if self.curves:
            files["curves.csv"] = format_csv(build_curve_rows(self.curves)).encode()
            with TemporaryDirectory() as directory:
                paths = list_figure_paths(Path(directory, "curves.png"))
                draw_curves(self.curves, paths)
                files |= {path.name: path.read_bytes() for path in paths}
        return files
