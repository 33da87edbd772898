"""Keep each sample's closest verified adversarial example across attacks with varying ε."""

from dataclasses import replace

import torch
from torch import Tensor

from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import compute_norms, select_images
from unmask.evaluation.strategy_names import StrategyName


class DistanceTracker:
    """Resets one `AttackState` for each attack, and collects what that state verifies.

    Attributes:
        state: The state, whose candidates last only until the next reset.
        threat: Its threat model, with an ε that spans the whole pixel range.
        is_attacked: False for a clean error, and for a sample that is not attackable.
        distances: Of each sample's closest verified example; infinite without one.
        examples: Those examples, or else the clean images.
        tolerances: How far below zero a margin must be. A closest example lies on the decision
            boundary, so this must exceed the rounding error of another batch size or processor.
    """

    def __init__(self, state: AttackState, max_distance: float, relative_tolerance: float) -> None:
        self.state = state
        self.threat = replace(state.threat, eps=max_distance)
        self.is_attacked = ~state.is_adversarial
        self.distances = torch.full_like(state.margins, torch.inf)
        self.examples = state.images.clone()
        top_logits = state.clean_logits.topk(2).values
        self.tolerances = state.success_margins + relative_tolerance * top_logits.abs().amax(1)
        self._names = list(state.attack_names)

    def compute_distances(self, images: Tensor, adv_images: Tensor) -> Tensor:
        return compute_norms(adv_images - images, self.threat.order).flatten()

    def reset_state(self, is_selected: Tensor, epsilons: Tensor | None = None) -> None:
        """Prepare `state` for an attack on the selected samples, each within its own ε."""
        threat = self.threat
        if epsilons is not None:
            epsilons = epsilons.where(is_selected, 0).clamp_max(threat.eps)
            threat = threat.with_epsilons(epsilons, float(epsilons[is_selected].median()))
        self.state.reset(threat, is_skipped=~is_selected)
        self.state.require_margins(self.tolerances)

    def submit_starts(self, starts: Tensor) -> None:
        """Verify the user's examples as any attack would, without `tolerances`."""
        self.state.reset(self.threat)
        self._verify_candidates(starts, StrategyName.CUSTOM_STARTS)

    def collect_examples(self) -> Tensor:
        """Keep the examples that `state` has verified if they are closer; return their mask."""
        state = self.state
        is_verified = torch.tensor([bool(name) for name in state.attack_names])
        distances = self.compute_distances(state.images, state.best_candidates)
        is_closer = is_verified.to(distances.device) & self.is_attacked
        is_closer &= distances < self.distances
        self.distances = distances.where(is_closer, self.distances)
        self.examples = select_images(is_closer, state.best_candidates, self.examples)
        for index in is_closer.nonzero().flatten().tolist():
            self._names[index] = state.attack_names[index]
        return is_closer

    def submit_candidates(self, candidates: Tensor, is_selected: Tensor, name: str) -> Tensor:
        """Verify the selected candidates that are closer, and return the mask of those kept."""
        distances = self.compute_distances(self.state.images, candidates)
        self.reset_state(is_selected & (distances > 0) & (distances < self.distances))
        return self._verify_candidates(candidates, name)

    def bisect_examples(self, is_selected: Tensor, step_count: int) -> None:
        """Project the selected examples onto the smallest ball in which they stay adversarial."""
        lower_bounds = torch.zeros_like(self.distances)
        for _ in range(step_count if is_selected.any() else 0):
            epsilons = ((lower_bounds + self.distances) / 2).where(is_selected, 0)
            threat = self.threat.with_epsilons(epsilons)
            candidates = threat.project(self.state.images, self.examples)
            is_closer = self.submit_candidates(candidates, is_selected, StrategyName.BISECTION)
            lower_bounds = lower_bounds.where(is_closer, epsilons)

    def _verify_candidates(self, candidates: Tensor, name: str) -> Tensor:
        state = self.state
        indices = state.survivors()
        state.evaluate_candidates(indices, candidates[indices])
        state.verify_candidates(name)
        return self.collect_examples()

    def restore_state(self) -> None:
        """Make the closest examples the result of `state`."""
        self.state.reset(self.threat, is_skipped=self.distances.isfinite())
        self.state.best_candidates.copy_(self.examples)
        self.state.attack_names = self._names
