"""Train a TRADES surrogate for each beta, and any others that diagnostics compare."""

from unmask.jobs.stage import open_stage

with open_stage("surrogate") as stage:
    stage.run_jobs()
