"""Input and output functions shared by the diagnostic tasks."""

import torch

from unmask.data.tensors import to_nchw_float
from unmask.diagnostics.result import Findings
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import TableResult
from unmask.reporting.diagnostic_images import save_diagnostic_image


def load_outlier_tensors(context: TaskContext[object]) -> dict[str, torch.Tensor]:
    if "outliers" not in context.inputs:
        return {}
    pixels_by_set = context.load_dataset("outliers").group_by_class()
    return {name: to_nchw_float(torch.as_tensor(pixels)) for name, pixels in pixels_by_set.items()}


def save_diagnostic_result(context: TaskContext[object], findings: Findings) -> TableResult:
    """Save the diagnostic's figure, and return its table as the job's result."""
    save_diagnostic_image(findings, lambda kind: context.output_directory / f"{kind}.png")
    return {"table": [list(row.items()) for row in findings.rows], "images": findings.images}
