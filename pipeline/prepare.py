"""Load, resize, filter and split the images, and check the imported models on them."""

from unmask.jobs.stage import open_stage

with open_stage("prepare") as stage:
    stage.run_jobs()
