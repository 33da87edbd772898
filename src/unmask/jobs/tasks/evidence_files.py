"""Write the files that `unmask verify` checks against a model and the prepared test set."""

from collections.abc import Sequence

from torch import Tensor

from unmask.evaluation.evidence.export import save_evidence
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import ShardSpec
from unmask.jobs.tasks.shard import get_shard_indices


def save_job_evidence(
    context: TaskContext[ShardSpec],
    file_name: str,
    result: Result,
    runner: AttackRunner,
    images: Tensor,
    distances: Sequence[float] | None = None,
) -> None:
    model = context.spec["model"]
    is_trained = "architecture" in model  # an imported model's outputs may be other classes
    save_evidence(
        context.output_directory / file_name,
        runner,
        images,
        result,
        data_indices=get_shard_indices(context).tolist(),
        model_name=model["architecture"] if "architecture" in model else model["model"],
        data_name="test.npz",
        class_names=context.load_dataset("test").classes if is_trained else (),
        distances=distances,
    )
