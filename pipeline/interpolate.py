"""Train the naive network, then interpolate nearest neighbors of different classes."""

from unmask.jobs.stage import open_stage

with open_stage("interpolate") as stage:
    stage.run_jobs()
