"""Time and peak memory of `unmask audit` on many 224-pixel images, many of which are robust.

    python -m benchmarks.scale [--images N]

The network is tiny, so that the measurement shows the audit's overhead.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from unmask.data.sources.npz import write_npz


def build_network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 28 * 28, 10))


def generate_image(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random((1, 224, 224, 3), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    image_count = parser.parse_args().images
    model = build_network()
    labels = [
        int(model(torch.tensor(generate_image(index)).permute(0, 3, 1, 2)).argmax())
        for index in range(image_count)
    ]
    with tempfile.TemporaryDirectory() as directory:
        data_path, output_path = Path(directory, "test.npz"), Path(directory, "adversarial.npz")
        with write_npz(data_path, (image_count, 224, 224, 3), labels=np.array(labels)) as append:
            for index in range(image_count):
                append(generate_image(index))
        command = [sys.executable, "-m", "unmask", "audit"]
        command += ["--model", "benchmarks.scale:build_network", "--data", data_path]
        command += ["--eps", "0.07/255", "--adversarial", output_path]
        start_time = time.perf_counter()
        subprocess.run(command, check=True)
    peak_memory_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{time.perf_counter() - start_time:.0f} s, {peak_memory_gib:.1f} GiB peak memory")


if __name__ == "__main__":
    main()
