"""The GPU commands' shared options, and their cache of models and measurements across runs."""

import argparse
import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.zoo import DATA_DIRECTORY, ROOT
from unmask.data.sources.npz import open_npz
from unmask.data.tensors import to_tensors
from unmask.models.checkpoint import load_checkpoint, save_checkpoint
from unmask.training.trainer import train_classifier

EXIT_INCOMPLETE = 3  # the time limit was reached; run the command again


def parse_options(description, default_architecture, default_epochs):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--data", type=Path, default=DATA_DIRECTORY, help="directory with cifar10/train.npz, ..."
    )
    parser.add_argument(
        "--folder",
        dest="output_directory",
        type=Path,
        default=ROOT / ".unmask/benchmark/gpu",
        help="directory for checkpoints and measurements",
    )
    parser.add_argument(
        "--minutes", type=float, default=8, help="time limit, after which no new work starts"
    )
    parser.add_argument("--architecture", default=default_architecture)
    parser.add_argument("--epochs", type=int, default=default_epochs)
    parser.add_argument("--train", type=int, default=50_000, help="number of training images")
    parser.add_argument("--images", type=int, default=1000, help="number of test images")
    return parser.parse_args()


class ResumableRun:
    """One invocation of a command. It exits at its time limit, and the next one resumes."""

    def __init__(self, description, default_architecture="resnet18", default_epochs=60):
        options = parse_options(description, default_architecture, default_epochs)
        self.options = options
        self.device = torch.device(options.device)
        self._deadline = time.monotonic() + 60 * options.minutes
        run_name = f"{options.architecture}-{options.epochs}-{options.train}"
        self._directory = options.output_directory / run_name
        self._directory.mkdir(parents=True, exist_ok=True)
        self._is_cuda = self.device.type == "cuda"
        self.hardware = torch.cuda.get_device_name(self.device) if self._is_cuda else "CPU"
        print(f"{self.hardware}: {run_name}, {options.images} test images", flush=True)

    def load_dataset(self, name, split):
        image_count = self.options.train if split == "train" else self.options.images
        return open_npz(self.options.data / name / f"{split}.npz").take_first(image_count).load()

    def load_test_set(self):
        images, labels = to_tensors(self.load_dataset("cifar10", "test"), self.device)
        return images.contiguous(), labels

    def load_or_train(self, name, model_config, recipe, dataset, config, seed=0):
        checkpoint_path = self._directory / f"{name}.safetensors"
        resume_path = self._directory / f"{name}.state"

        def check_deadline(progress):
            self.exit_if_past_deadline(f"{name} is {progress:.0%} trained")

        if not checkpoint_path.exists():
            with self._record_training_seconds(name):
                model, _ = train_classifier(
                    model_config,
                    recipe,
                    dataset,
                    config,
                    seed=seed,
                    device=self.device,
                    on_progress=check_deadline,
                    resume_path=resume_path,
                )
            save_checkpoint(checkpoint_path, model, model_config)
            resume_path.unlink(missing_ok=True)
        model, _ = load_checkpoint(checkpoint_path)
        return model.to(self.device).requires_grad_(False)

    def read_training_seconds(self, name):
        """Return the wall time of `load_or_train` for `name`, summed over all invocations."""
        path = self._directory / f"{name}.seconds"
        return float(path.read_text()) if path.exists() else 0.0

    @contextmanager
    def _record_training_seconds(self, name):
        start_time = time.perf_counter() - self.read_training_seconds(name)
        try:
            yield
        finally:
            self._synchronize()
            (self._directory / f"{name}.seconds").write_text(str(time.perf_counter() - start_time))

    def load_or_measure(self, name, measure):
        """Return the result of `measure()`, cached as JSON."""
        path = self._directory / f"{name} on {self.options.images} images, {self.hardware}.json"
        if not path.exists():
            self.exit_if_past_deadline(f"{name} is next")
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def exit_if_past_deadline(self, status):
        if time.monotonic() > self._deadline:
            print(f"Time limit reached; {status}. Run this command again to resume.")
            sys.exit(EXIT_INCOMPLETE)

    def measure_wall_time(self, function):
        """Return the result of `function()` and its duration in seconds."""
        self._synchronize()
        start_time = time.perf_counter()
        result = function()
        self._synchronize()
        return result, time.perf_counter() - start_time

    def _synchronize(self):
        if self._is_cuda:
            torch.cuda.synchronize()
