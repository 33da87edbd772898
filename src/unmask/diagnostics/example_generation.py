"""Generate adversarial examples as Abbasi et al. do, with attacks that ignore the dustbin.

An attack stops as soon as the prediction changes, even to the dustbin. DeepFool and C&W-L2 are
unbounded.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from unmask.attacks.criterion import Criterion
from unmask.attacks.pgd import attack_least_likely_class
from unmask.attacks.state import AttackState
from unmask.data.tensors import to_nhwc_array
from unmask.diagnostics.context import DiagnosticContext
from unmask.diagnostics.result import Examples
from unmask.errors import UnmaskError
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.metrics import CLEAN_ERROR
from unmask.evaluation.named_attack import make_attack_spec
from unmask.models.adapter.probing import compute_model_logits


class ExampleGenerator:
    """Attacks the first surrogate (black-box), or the model itself if there is none (white-box).

    Black-box examples are kept only if the attack succeeded; white-box examples are all kept.

    Attributes:
        sample_indices: The first `max_count` images that the attacked model classifies correctly.
    """

    def __init__(self, context: DiagnosticContext, max_count: int) -> None:
        self._context = context
        self._is_black_box = bool(context.surrogates)
        if self._is_black_box:
            source_model = context.surrogates[context.first_surrogate_name]
        else:
            source_model = context.evaluator.model
        self._reject_class = None if self._is_black_box else context.evaluator.reject_class
        self._evaluator = replace(
            context.evaluator, model=source_model, reject_class=None, infers_reject_class=False
        )
        max_l2_distance = math.sqrt(context.images[0].numel())
        self._unbounded_evaluator = replace(self._evaluator, norm="l2", eps=max_l2_distance)

        logits = compute_model_logits(source_model, context.images, context.evaluator.seed)
        is_correct = logits.argmax(1).cpu() == context.labels.cpu()
        self.sample_indices = is_correct.nonzero().flatten()[:max_count]
        if self._is_black_box and not len(self.sample_indices):
            raise UnmaskError("the surrogate misclassifies all of the images")

    def generate_fgs(self, step_size: float = 0.0, steps: int = 1) -> Examples:
        """Take `steps` steps of the absolute `step_size`, or of ε if that is 0."""
        spec = make_attack_spec("i-fgs", {"steps": steps, "relative_step_size": 1 / steps})
        return self._run_attack(spec, self._create_fgs_evaluator(step_size, steps))

    def generate_t_fgs(self, step_size: float = 0.0, steps: int = 1) -> Examples:
        """As `generate_fgs`, but target the least likely class other than the dustbin."""

        def run_t_fgs(state: AttackState, *_: object) -> AttackMetadata:
            target_criterion = Criterion(state.criterion.labels, self._reject_class)
            attack_least_likely_class(state, target_criterion, [1 / steps] * steps)
            return AttackMetadata()

        spec = AttackSpec("t-fgs", run_t_fgs)
        return self._run_attack(spec, self._create_fgs_evaluator(step_size, steps))

    def generate_i_fgs(self, steps: int, relative_step_size: float) -> Examples:
        spec = make_attack_spec("i-fgs", {"steps": steps, "relative_step_size": relative_step_size})
        return self._run_attack(spec, self._evaluator)

    def generate_deepfool(self) -> Examples:
        return self._run_attack(make_attack_spec("deepfool", {}), self._unbounded_evaluator)

    def generate_cw_l2(self, image_count: int, confidence: float, steps: int) -> Examples:
        """Attack each image twice, targeting the runner-up and the least likely class."""
        evaluator = replace(self._unbounded_evaluator, reject_class=self._reject_class)
        results = []
        for target in ("runner-up", "least-likely"):
            options = {"confidence": confidence, "steps": steps, "target": target}
            spec = make_attack_spec("cw-l2", options)
            results.append(self._run_attack(spec, evaluator, image_count))
        return Examples(
            np.concatenate([examples.sample_indices for examples in results]),
            np.concatenate([examples.pixels for examples in results]),
        )

    def _create_fgs_evaluator(self, step_size: float, steps: int) -> Evaluator:
        """Return an evaluator whose ε is the total length of the steps."""
        eps = (step_size or self._context.eps) * steps
        return replace(self._evaluator, eps=min(eps, 1) if self._evaluator.norm == "linf" else eps)

    def _run_attack(
        self, spec: AttackSpec, evaluator: Evaluator, image_count: int | None = None
    ) -> Examples:
        indices = self.sample_indices[:image_count]
        images, labels = self._context.images[indices], self._context.labels[indices]
        result = evaluator.evaluate_tensors(spec, images, labels)
        if self._is_black_box:
            is_kept = torch.tensor([name not in ("", CLEAN_ERROR) for name in result.broken_by])
        else:
            is_kept = torch.ones(len(indices), dtype=torch.bool)
        return Examples(indices[is_kept].numpy(), to_nhwc_array(result.adversarial[is_kept]))
