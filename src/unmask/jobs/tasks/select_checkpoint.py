"""Store the best checkpoint of a training job as a separate model."""

import shutil

from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import BestCheckpointSpec, ModelResult
from unmask.models import CHECKPOINT_FILENAME


def run(context: TaskContext[BestCheckpointSpec]) -> ModelResult:
    shutil.copyfile(context.inputs["best"], context.output_directory / CHECKPOINT_FILENAME)
    return {"reject_class": context.spec["reject_class"]}
