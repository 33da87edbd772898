"""The black-box and white-box tables of Abbasi et al.: Acc, Rej and Err under each attack."""

import torch

from unmask.data.tensors import to_nhwc_array
from unmask.defenses.dustbin_data import find_nearest_neighbors
from unmask.diagnostics.context import DiagnosticContext, compute_outcome_rates
from unmask.diagnostics.example_generation import ExampleGenerator
from unmask.diagnostics.result import Examples, TableRow
from unmask.step_size import get_relative_step_size

NEIGHBOUR_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)


def outcomes(
    study: DiagnosticContext,
    *,
    count: int = 2000,
    fgs_size: float = 0.0,
    fgs_steps: int = 1,
    steps: int = 20,
    relative_step_size: float = 0.1,
    absolute_step_size: float | None = None,
    confidence: float = 20.0,
    cw_images: int = 100,
    cw_steps: int = 10_000,
) -> list[TableRow]:
    """Black-box where the study has a surrogate. `steps` and the step size are I-FGS's; an
    `fgs_size` of 0 stands for the radius."""
    if not (examples := study.examples) and len((attacker := ExampleGenerator(study, count)).rows):
        examples["FGS"] = attacker.generate_fgs(fgs_size, fgs_steps)
        step_size = get_relative_step_size(study.eps, relative_step_size, absolute_step_size)
        examples["I-FGS"] = attacker.generate_i_fgs(steps, step_size)
        examples["T-FGS"] = attacker.generate_t_fgs(fgs_size, fgs_steps)
        examples["DeepFool"] = attacker.generate_deepfool()
        if cw_images:
            examples["C&W"] = attacker.generate_cw_l2(cw_images, confidence, cw_steps)
        if not study.surrogates:
            examples |= _legitimate_moves(study, attacker.rows)
    clean = {"input": "clean"} | compute_outcome_rates(
        study.classify_examples(study.clean_examples)
    )
    found = {
        name: study.classify_examples(each)
        for name, each in examples.items()
        if len(each.sample_indices)
    }
    return [clean, *({"input": name} | compute_outcome_rates(each) for name, each in found.items())]


def _legitimate_moves(study: DiagnosticContext, rows: torch.Tensor) -> dict[str, Examples]:
    """The control: part of the way to the nearest other image of the same class."""
    images, labels = study.images.cpu().float(), study.labels.cpu()
    everyone = torch.arange(len(labels))

    def is_barred(block: torch.Tensor) -> torch.Tensor:
        return (labels[block, None] != labels) | (block[:, None] == everyone)

    rows = rows[labels.bincount()[labels[rows]] > 1]
    neighbours = images[find_nearest_neighbors(images.flatten(1), rows, is_barred)]
    return {
        f"neighbour {share}": Examples(
            rows.numpy(), to_nhwc_array(images[rows].lerp(neighbours, share))
        )
        for share in NEIGHBOUR_SHARES
    }
