"""Attack every model, run the diagnostics, and write the results to results/."""

from unmask.jobs.results import publish
from unmask.jobs.stage import open_stage

with open_stage("evaluate") as stage:
    stage.run_jobs()
    publish(stage)
