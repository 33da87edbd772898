"""How a model treats clean images, and images that belong to no class.

For AUROC and the false positive rate, the task's own images are the positive class. They are
ranked by the best real logit less the reject class's; without one, by the top probability.

Rank outlier sets by how evenly a naive network spreads them over its classes (Abbasi et al.).

The paper judges histograms by eye. Our score is the entropy of the confident predictions over
log K: 1 for a flat histogram, 0 for a single bar.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unmask.data.tensors import validate_images
from unmask.diagnostics.context import DiagnosticContext, compute_outcome_rates
from unmask.diagnostics.result import (
    CONFIDENCE_THRESHOLD,
    OUTLIER_RANKING,
    Findings,
    SubplotData,
    TableRow,
    format_outlier_label,
)
from unmask.errors import InputError
from unmask.models.adapter.probing import compute_model_logits
from unmask.models.isolation import Model


def outliers(study: DiagnosticContext) -> list[TableRow]:
    """On an outlier, an error is a real class with a probability above one half."""
    from pytorch_ood.metrics.functional import auroc, fpr_at_tpr

    if not study.outliers:
        raise InputError("this needs images of no class: pass outliers={'letters': images}")
    model, seed = study.evaluator.model, study.evaluator.seed
    clean = compute_model_logits(model, study.images, seed)
    rows = [
        {"input": "clean"}
        | compute_outcome_rates(study.classify_examples(study.clean_examples, clean))
    ]
    own = _judged(clean, study.evaluator.reject_class)[2]
    for name, images in study.outliers.items():
        rejected, wrong, scores = _judged(
            compute_model_logits(model, images, seed), study.evaluator.reject_class
        )
        # pytorch-ood's positive class is the one with negative labels.
        both = torch.cat([own, scores]), torch.cat([-torch.ones(len(own)), torch.ones(len(scores))])
        rows.append(
            {
                "input": format_outlier_label(name),
                "images": len(images),
                "rejection": int(rejected.sum()) / len(images),
                "error": int(wrong.sum()) / len(images),
                "auroc": float(auroc(*both)),
                "fpr_at_95_tpr": float(fpr_at_tpr(*both, 0.95)),
            }
        )
    return rows


def _judged(logits: Tensor, reject_class: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Which are rejected, which get a real class with confidence, and how familiar each is."""
    from pytorch_ood.detector import MaxSoftmax

    logits = logits.cpu().double()
    top, answers = -MaxSoftmax.score(logits), logits.argmax(1)
    if reject_class is None:
        return torch.zeros_like(answers), top > CONFIDENCE_THRESHOLD, top
    real = logits.index_fill(1, torch.tensor(reject_class), -torch.inf).amax(1)
    rejected = answers == reject_class
    return rejected, ~rejected & (top > CONFIDENCE_THRESHOLD), real - logits[:, reject_class]


def rank_outliers(
    naive: Model, candidates: Mapping[str, Any], *, confident: float = CONFIDENCE_THRESHOLD
) -> Findings:
    """One row for each named tensor of images, the best set to train a dustbin on first."""
    if not (isinstance(candidates, Mapping) and candidates):
        raise InputError("candidates must name at least one set of images: {'letters': images}")
    ranked = []
    for name, images in candidates.items():
        logits = compute_model_logits(naive, validate_images(images))
        top, predictions = logits.softmax(1).max(1)
        counts = predictions[top > confident].bincount(minlength=logits.shape[1]).cpu()
        shares = counts / counts.sum().clamp_min(1)
        evenness = float(torch.special.entr(shares).sum()) / math.log(len(counts))
        row = {"set": name, "evenness": evenness, "confident": int(counts.sum()) / len(logits)}
        panel = SubplotData(f"{name}: evenness {evenness:.2f}", bar_heights=shares.numpy())
        ranked.append((evenness, row, panel))
    _, rows, panels = zip(*sorted(ranked, key=lambda each: -each[0]), strict=True)
    count = sum(map(len, candidates.values()))
    return Findings(OUTLIER_RANKING, count, list(rows), panels=list(panels))
