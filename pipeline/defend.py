"""Train every defense for each combination of options and each seed, and apply wrappers."""

from unmask.jobs.stage import open_stage

with open_stage("defend") as stage:
    stage.run_jobs()
