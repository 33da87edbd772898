"""Train adversarial defenses for image classifiers and audit their robustness."""

import importlib
from typing import TYPE_CHECKING, Any

from unmask.errors import InputError, UnmaskError, VerificationError

if TYPE_CHECKING:
    from unmask.defenses.dustbin_data import interpolate, load_outliers
    from unmask.defenses.wrappers.dustbin_threshold import dustbin_threshold
    from unmask.defenses.wrappers.mixup_inference import mixup_inference
    from unmask.defenses.wrappers.noise import input_noise, logit_noise
    from unmask.defenses.wrappers.openmax import openmax
    from unmask.defenses.wrappers.threshold import Thresholded, max_softmax
    from unmask.diagnostics.api import diagnose
    from unmask.diagnostics.outlier_detection import rank_outliers
    from unmask.diagnostics.result import Findings, masking_curves
    from unmask.diagnostics.two_moons import two_moons
    from unmask.evaluation.api import attack, audit
    from unmask.evaluation.comparison import Comparison, compare_results
    from unmask.evaluation.evidence.api import verify_evidence
    from unmask.evaluation.evidence.verified_bound import Verification
    from unmask.evaluation.min_distance.api import find_min_distances
    from unmask.evaluation.min_distance.curve import DistanceCurve
    from unmask.evaluation.result import Result
    from unmask.jobs.sweep.api import make_trainable as make_trainable
    from unmask.models.loading import LoadedModel, load_model
    from unmask.models.normalization import Normalized
    from unmask.models.state_dict import read_weights
    from unmask.reporting.diagnostic_plots import save_findings
    from unmask.training.api import train
    from unmask.training.config import Training

__all__ = [
    "Comparison",
    "DistanceCurve",
    "Findings",
    "InputError",
    "LoadedModel",
    "Normalized",
    "Result",
    "Thresholded",
    "Training",
    "UnmaskError",
    "Verification",
    "VerificationError",
    "attack",
    "audit",
    "compare_results",
    "diagnose",
    "dustbin_threshold",
    "find_min_distances",
    "input_noise",
    "interpolate",
    "load_model",
    "load_outliers",
    "logit_noise",
    "masking_curves",
    "max_softmax",
    "mixup_inference",
    "openmax",
    "rank_outliers",
    "read_weights",
    "save_findings",
    "train",
    "two_moons",
    "verify_evidence",
]

# Imported lazily, so that the command line and the pipeline's driver start without PyTorch.
_EXPORT_MODULES = {
    "make_trainable": "jobs.sweep.api",  # needs the pipeline extra, so it is not in `__all__`
    "audit": "evaluation.api",
    "attack": "evaluation.api",
    "Result": "evaluation.result",
    "find_min_distances": "evaluation.min_distance.api",
    "DistanceCurve": "evaluation.min_distance.curve",
    "verify_evidence": "evaluation.evidence.api",
    "Verification": "evaluation.evidence.verified_bound",
    "read_weights": "models.state_dict",
    "load_model": "models.loading",
    "LoadedModel": "models.loading",
    "compare_results": "evaluation.comparison",
    "Comparison": "evaluation.comparison",
    "Normalized": "models.normalization",
    "Thresholded": "defenses.wrappers.threshold",
    "train": "training.api",
    "Training": "training.config",
    "input_noise": "defenses.wrappers.noise",
    "logit_noise": "defenses.wrappers.noise",
    "mixup_inference": "defenses.wrappers.mixup_inference",
    "diagnose": "diagnostics.api",
    "Findings": "diagnostics.result",
    "masking_curves": "diagnostics.result",
    "save_findings": "reporting.diagnostic_plots",
    "load_outliers": "defenses.dustbin_data",
    "interpolate": "defenses.dustbin_data",
    "dustbin_threshold": "defenses.wrappers.dustbin_threshold",
    "max_softmax": "defenses.wrappers.threshold",
    "openmax": "defenses.wrappers.openmax",
    "rank_outliers": "diagnostics.outlier_detection",
    "two_moons": "diagnostics.two_moons",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'unmask' has no attribute '{name}'")
    return getattr(importlib.import_module(f"unmask.{_EXPORT_MODULES[name]}"), name)
