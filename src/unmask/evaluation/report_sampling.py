"""Select the pairs of clean and adversarial images that a report shows."""

import numpy as np
import torch
from torch import Tensor

from unmask.data.tensors import to_nhwc_array
from unmask.evaluation.report_samples import ReportSamples
from unmask.evaluation.runner import AttackRunner

SAMPLE_IMAGE_COUNT = 5


def collect_report_samples(
    evaluator: AttackRunner, images: Tensor, labels: Tensor, adv_images: Tensor
) -> ReportSamples:
    """Select the first images for which `adv_images` differs, then other images if too few do."""
    is_perturbed = (adv_images != images).flatten(1).any(1).cpu().numpy()
    indices = torch.as_tensor(np.argsort(~is_perturbed, stable=True)[:SAMPLE_IMAGE_COUNT])
    return ReportSamples(
        labels=labels[indices].tolist(),
        answers=evaluator.predict(adv_images[indices], labels[indices]).clean_predictions,
        clean=to_nhwc_array(images[indices]),
        attacked=to_nhwc_array(adv_images[indices]),
    )
