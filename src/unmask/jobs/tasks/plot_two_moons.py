"""Plot the decision regions of the two-moons diagnostic."""

from unmask.diagnostics.two_moons import two_moons
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.diagnostic_io import save_diagnostic_result
from unmask.jobs.tasks.schemas import SeedSpec, TableResult


def run(context: TaskContext[SeedSpec]) -> TableResult:
    return save_diagnostic_result(context, two_moons(context.spec["seed"]))
