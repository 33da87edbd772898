"""Run pyautoattack's standard version on benchmark models, and store its results and cost.

    python -m benchmarks.reference [MODEL ...]

A stored result includes the digest of the model's weights, and is recomputed when that or the
number of images changes.
"""

import json
import logging
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.cost_meter import measure_cost
from benchmarks.zoo import ZOO, ZooEntry

REFERENCES_DIRECTORY = Path(__file__).parent / "references"


class StageLogHandler(logging.Handler):
    """Collects the robust image count after each stage, which AutoAttack reports only by log."""

    def __init__(self, image_count: int) -> None:
        super().__init__()
        self.image_count = image_count
        self.robust_counts: dict[str, int] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.match(r"robust accuracy after (\S+): ([\d.]+)%", record.getMessage()):
            stage, percentage = match.groups()
            self.robust_counts[stage.lower()] = round(float(percentage) * self.image_count / 100)


def run_autoattack(entry: ZooEntry) -> dict[str, Any]:
    model = entry.load_model()
    images, labels = entry.load_test_set()
    logger, handler = logging.getLogger("auto-attack"), StageLogHandler(len(images))
    logger.handlers, logger.level = [handler], logging.DEBUG

    def generate_examples(counted_model: nn.Module) -> Tensor:
        attack = AutoAttack(counted_model, eps=entry.eps, norm=entry.norm.capitalize(), seed=0)
        return attack.run_standard_evaluation(images, labels)[0]

    adv_images, cost = measure_cost(model, generate_examples)
    is_robust = (model(adv_images).argmax(1) == labels) & (model(images).argmax(1) == labels)
    return {
        "weights": entry.compute_digest(),
        "robust": "".join(map(str, is_robust.int().tolist())),
        "left_after": handler.robust_counts,
        "cost": asdict(cost),
    }


def load_reference_result(
    name: str, entry: ZooEntry | None = None, *, recompute: bool = False
) -> dict[str, Any]:
    """Load AutoAttack's stored result for a model, computing it first if it is missing or stale."""
    entry, path = entry or ZOO[name], REFERENCES_DIRECTORY / f"{name}.json"
    stored = json.loads(path.read_text()) if path.exists() else {"weights": None, "robust": ""}
    expected = entry.compute_digest(), entry.image_count
    if recompute or (stored["weights"], len(stored["robust"])) != expected:
        path.write_text(json.dumps(run_autoattack(entry), indent=1) + "\n")
    return json.loads(path.read_text())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model_name in sys.argv[1:] or ZOO:
        result = load_reference_result(model_name)
        print(model_name, result["left_after"], result["cost"], flush=True)
