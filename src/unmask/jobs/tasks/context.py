"""The context that a worker passes to a task's `run` function."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unmask.data.image_dataset import ImageDataset

WEIGHTS_CHANGED_MESSAGE = "loads different weights than in the prepare stage"

EpochReporter = Callable[[int, dict[str, float]], None]  # takes the epoch number and its metrics


@dataclass(frozen=True)
class TaskContext[Spec]:
    spec: Spec
    inputs: dict[str, Path]
    output_directory: Path
    device: str
    report_progress: Callable[[float], None]
    resume_path: Path  # persists across interruptions; removed when the job completes
    on_resume_state_saved: Callable[[], None] = lambda: None
    rank: int = 0  # among the job's workers
    track_file: Callable[[Path], None] = lambda _: None  # adds a dependency of the result
    report_epoch: EpochReporter = lambda *_: None

    def load_dataset(self, name: str) -> ImageDataset:
        return ImageDataset.load(self.inputs[name])
