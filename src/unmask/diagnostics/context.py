"""The inputs and accumulated results that all diagnostics share."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask import registry
from unmask.attacks.criterion import Criterion
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import Pixels
from unmask.data.tensors import to_nchw_float, to_nhwc_array
from unmask.diagnostics.result import Examples, SubplotData, TableRow
from unmask.epsilon import parse_epsilon, parse_norm
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.evaluation.audit.phases import make_audit_spec
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.named_attack import make_attack_spec
from unmask.evaluation.result import Result
from unmask.models.adapter.probing import compute_model_logits
from unmask.models.isolation import Model


def compute_outcome_rates(outcomes: NDArray[np.bool_]) -> TableRow:
    """Return Acc, Rej and Err of Abbasi et al. from the result of `classify_examples`."""
    accuracy, rejection, error = outcomes.mean(1).tolist()
    return {
        "images": outcomes.shape[1],
        "accuracy": accuracy,
        "rejection": rejection,
        "error": error,
    }


def make_random_search_spec(query_count: int) -> AttackSpec:
    """Return an attack that tries `query_count` random extreme points of each perturbation set."""

    def run_random_search(state: AttackState, *_: object) -> AttackMetadata:
        for _query in range(query_count):
            indices = state.get_active_indices()
            candidates = state.threat.random_extreme(state.images[indices], state.generator)
            state.evaluate_candidates(indices, candidates)
        return AttackMetadata()

    return AttackSpec("random", run_random_search)


@dataclass
class DiagnosticContext:
    """The inputs of one diagnostic run, and the results that it accumulates besides its table.

    Attributes:
        evaluator: The model and its threat model.
        images: The clean NCHW images.
        labels: Their class indices.
        surrogates: Surrogate models by name.
        outliers: Sets of out-of-distribution images by name.
        examples: Perturbed images by attack name.
        success_examples: By image index, the first verified example of any attack. They count
            toward the model's worst case.
        heat_maps: Images and their heat maps by caption.
        subplots: The data of the diagnostic's figure.
    """

    evaluator: Evaluator
    images: Tensor
    labels: Tensor
    surrogates: Mapping[str, Model]
    outliers: Mapping[str, Tensor] = field(default_factory=dict)
    examples: dict[str, Examples] = field(default_factory=dict)
    success_examples: dict[int, Tensor] = field(default_factory=dict)
    heat_maps: dict[str, tuple[Pixels, Pixels]] = field(default_factory=dict)
    subplots: list[SubplotData] = field(default_factory=list)

    @property
    def clean_examples(self) -> Examples:
        return Examples(np.arange(len(self.images)), to_nhwc_array(self.images.float()))

    @property
    def eps(self) -> float:
        return parse_epsilon(self.evaluator.eps, self.evaluator.norm)

    @property
    def first_surrogate_name(self) -> str:
        return next(iter(self.surrogates))

    def run_attack(self, name: str, eot: int | None = None, **options: Any) -> Result:
        """Run the attack `name`, or "audit", with the first surrogate if the attack uses one."""
        is_guided = name == "audit" or registry.get_attack(name).needs_surrogate
        spec = make_audit_spec() if name == "audit" else make_attack_spec(name, options, eot)
        return self.run_spec(spec, self.first_surrogate_name if is_guided else None)

    def run_spec(self, spec: AttackSpec, surrogate_name: str | None = None) -> Result:
        """Run `spec` on all images, and add its successes to `success_examples`."""
        surrogate = None if surrogate_name is None else self.surrogates[surrogate_name]
        evaluator = replace(self.evaluator, surrogate=surrogate)
        result = evaluator.evaluate_tensors(spec, self.images, self.labels)
        self._record_successes(range(len(self.images)), result)
        return result

    def classify_examples(
        self, examples: Examples, logits: Tensor | None = None
    ) -> NDArray[np.bool_]:
        """Classify `examples`, and record those that are adversarial within the threat model.

        Args:
            examples: N perturbed images.
            logits: The model's logits for them, if they are already computed.

        Returns:
            A 3×N mask of the predictions of the true class, the dustbin and a wrong class.
        """
        sample_indices = torch.as_tensor(examples.sample_indices)
        inputs = to_nchw_float(torch.as_tensor(examples.pixels))
        if logits is None:
            logits = compute_model_logits(self.evaluator.model, inputs, self.evaluator.seed)
        predictions = logits.argmax(1).cpu()
        criterion = Criterion(self.labels.cpu()[sample_indices], self.evaluator.reject_class)
        is_error = criterion.is_error(predictions)
        threat = ThreatModel(self.eps, parse_norm(self.evaluator.norm))
        is_candidate = is_error & threat.contains(self.images.cpu().float()[sample_indices], inputs)
        self._verify_candidates(sample_indices[is_candidate], inputs[is_candidate])
        is_correct = predictions == criterion.labels
        return torch.stack([is_correct, criterion.is_rejection(predictions), is_error]).numpy()

    def create_variant(self, **changes: Any) -> "DiagnosticContext":
        """Return a copy with another model or `eps`, whose successes do not count for this one."""
        return replace(self, evaluator=replace(self.evaluator, **changes), success_examples={})

    def _verify_candidates(self, sample_indices: Tensor, candidates: Tensor) -> None:
        """Record the `candidates` that pass the audit's verification as successes."""
        if not len(sample_indices):
            return
        images, labels = self.images[sample_indices], self.labels[sample_indices]
        with warnings.catch_warnings(action="ignore"):  # about clean accuracy on this subset
            result = self.evaluator.verify(images, labels, candidates)
        self._record_successes(sample_indices.tolist(), result)

    def _record_successes(self, sample_indices: Iterable[int], result: Result) -> None:
        outcomes = zip(sample_indices, result.broken_by, result.adversarial, strict=True)
        for index, attack_name, example in outcomes:
            if attack_name and index not in self.success_examples:
                self.success_examples[index] = example.clone()
