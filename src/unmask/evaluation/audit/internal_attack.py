"""Attack the networks inside a model, and verify the result on the original model.

Votes, mixtures, gates and post-processing hide or distort the gradient of the networks that decide
a prediction. Their logits are still computed, so the attack reads them from the forward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.attacks.gradient_ascent import make_geometric_schedule
from unmask.attacks.state import AttackState, Loss
from unmask.evaluation.audit.config import AuditConfig
from unmask.evaluation.audit.restarts import run_thorough_restarts
from unmask.evaluation.audit.scheduler import AttackScheduler, get_chunk_size
from unmask.evaluation.strategy_names import StrategyName
from unmask.models.adapter.internals import CALIBRATION_SIZE, PROBE_SIZE, Internals, find_internals
from unmask.models.adapter.model_adapter import GradientMode, ModelAdapter, Readout
from unmask.models.adapter.probing import DEFAULT_EOT_SAMPLES, adapt_readout
from unmask.models.adapter.sampling import select_evenly


class ProxyState(AttackState):
    """The state of an attack on internal logits.

    Its successes are only candidates for the original model, so it verifies nothing.
    """

    def predict_clean(self) -> Tensor:
        return self.clean_logits.argmax(1)

    def verify_candidates(self, attack: str, final: bool = False) -> int:
        is_success = self.margins < -self.success_margins
        success_indices = self.survivors(is_success.nonzero().flatten())
        self.is_adversarial[success_indices] = True
        return len(success_indices)


@dataclass(frozen=True)
class Objective:
    """The function that one run of gradient ascent differentiates."""

    member: int | None = None  # None combines all members in a soft vote
    # For each constrained gate: its index, and the rank of the required choice on the clean image.
    gate_ranks: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class InternalAccess:
    """Which parts of a model the attack could differentiate."""

    # Internal logits with useful gradients give the model's predictions. A costly gradient-free
    # search is then needed only where a short one succeeds.
    has_faithful_proxy: bool = False
    has_opaque_member: bool = False  # a classifier inside the model has no gradient at all


def attack_internals(
    state: AttackState, config: AuditConfig, is_thorough: bool = False
) -> InternalAccess:
    """Attack the model's heads and gates, unless it is a single network without post-processing."""
    if state.threat.is_empty or not len(state.survivors()):
        return InternalAccess()
    model = state.model
    internals = find_internals(model, state.images, state.criterion.reject_class)
    if internals is None:
        return InternalAccess()
    batch_size = model.batch_size
    if internals.is_per_image:
        model.batch_size = 1
    access = InternalAttack(state, config, internals, is_thorough).run()
    if internals.is_per_image:
        model.batch_size = batch_size
    return access


class InternalAttack:
    """Runs the scheduler on the internal logits, then rounds of PGD on members and gates."""

    def __init__(
        self, state: AttackState, config: AuditConfig, internals: Internals, is_thorough: bool
    ) -> None:
        self._state, self._config = state, config
        self._internals, self._is_thorough = internals, is_thorough
        # The best candidates and margins on the internal logits order and start the later runs.
        self._proxy_candidates, self._proxy_margins = state.images.clone(), state.margins.clone()
        self._proxy_class_margins = state.class_margins.clone()
        self._gradient_mode = replace(state.model.best_gradient_mode, eot_samples=1)

    def run(self) -> InternalAccess:
        internals, objectives, has_faithful_proxy = self._internals, [], False
        max_members = self._config.internal_max_single_members
        if internals.heads:
            has_gradients = self._run_scheduler(internals.make_readout())
            # Members disagree most on the scheduler's candidates, so those rank them.
            agreements = self._compute_agreements(self._proxy_candidates)
            members = agreements[:-1].argsort(descending=True, stable=True).tolist()
            # A stochastic member is one noise sample, which is of use only in the combination.
            members = self._select_deterministic_members(members)
            has_robust_samples = len(self._state.survivors()) > 0
            if members and agreements[members[0]] > agreements[-1] and has_robust_samples:
                has_gradients |= self._run_scheduler(internals.make_readout(members[0]))
            clean_agreement = float(self._compute_agreements(self._state.images).max())
            is_faithful = clean_agreement >= self._config.internal_min_agreement
            has_faithful_proxy = has_gradients and is_faithful
            if internals.member_count > 1 or not members:
                objectives.append(Objective())
            objectives += [Objective(member) for member in members[:max_members]]
        if internals.gate_sizes:
            self._create_proxy(internals.make_gate_readout(None))
            objectives += self._list_gate_objectives()
        self._run_rounds(objectives)
        has_opaque_member = not all(
            self._create_proxy(internals.make_readout(member)).properties.has_nonzero_gradients
            for member in internals.external_members[:max_members]
        )
        return InternalAccess(has_faithful_proxy and not has_opaque_member, has_opaque_member)

    def _create_proxy(self, readout: Readout) -> ModelAdapter:
        """Return an adapter for `readout`, and enable BPDA if its gradient is blocked."""
        model, probe_images = self._state.model, select_evenly(self._state.images, PROBE_SIZE)
        eot_samples = max(1, DEFAULT_EOT_SAMPLES // max(1, self._internals.member_count))
        proxy = adapt_readout(model, readout, probe_images, eot_samples)
        if proxy.properties.has_obfuscated_gradients:
            self._gradient_mode = replace(self._gradient_mode, straight_through=True)
        return proxy

    def _run_scheduler(self, readout: Readout) -> bool:
        """Run the scheduler on `readout`, and return whether its gradients were useful."""
        state, config, indices = self._state, self._config, self._state.survivors()
        proxy = self._create_proxy(readout)
        proxy_state = ProxyState(
            proxy,
            state.images[indices],
            state.criterion[indices],
            state.threat[indices],
            state.generator,
        )
        proxy_state.on_update = state.on_update
        # The scheduler cannot distinguish small reductions from noise; the later rounds do better.
        scheduler = AttackScheduler(proxy_state, config, stops_early=proxy.properties.is_stochastic)
        scheduler.run()
        if self._is_thorough:
            run_thorough_restarts(proxy_state, config)
        self._proxy_candidates[indices] = proxy_state.best_candidates
        self._proxy_margins[indices] = proxy_state.margins
        self._proxy_class_margins[indices] = proxy_state.class_margins
        uses_bpda = (
            self._gradient_mode.straight_through or proxy.properties.has_obfuscated_gradients
        )
        eot_samples = (
            config.internal_eot_factor * proxy.eot_samples if proxy.properties.is_stochastic else 1
        )
        self._gradient_mode = replace(
            self._gradient_mode, straight_through=uses_bpda, eot_samples=eot_samples
        )
        state.evaluate_candidates(indices, proxy_state.best_candidates)
        state.verify_candidates(StrategyName.INTERNAL_LOGITS)
        return proxy.properties.has_nonzero_gradients and not scheduler.is_black_box

    def _compute_agreements(self, images: Tensor) -> Tensor:
        """Return how often each member, and last their mean, gives the model's prediction."""
        logits, member_logits = _compute_readout(
            self._state.model,
            select_evenly(images, CALIBRATION_SIZE),
            self._internals.make_member_readout(),
        )
        member_logits = torch.cat([member_logits, member_logits.mean(1, keepdim=True)], 1)
        predictions = logits.argmax(1, keepdim=True)
        is_rejected = self._state.criterion.is_rejection(predictions)
        return ((member_logits.argmax(2) == predictions) | is_rejected).float().mean(0)

    def _select_deterministic_members(self, members: list[int]) -> list[int]:
        model = self._state.model
        if not model.properties.is_stochastic:
            return members
        readout = self._internals.make_member_readout()
        images = select_evenly(self._state.images, PROBE_SIZE)
        _, first = _compute_readout(model, images, readout)
        _, second = _compute_readout(model, images, readout)
        return [member for member in members if torch.equal(first[:, member], second[:, member])]

    def _list_gate_objectives(self) -> list[Objective]:
        """Keep every gate's clean choice, which evades a detector; or change that of one gate."""
        gate_sizes = self._internals.gate_sizes
        objectives = [Objective(gate_ranks=[(gate, 0) for gate in range(len(gate_sizes))])]
        objectives += [
            Objective(gate_ranks=[(gate, rank)])
            for rank in range(1, max(gate_sizes))
            for gate, size in enumerate(gate_sizes)
            if rank < size
        ]
        return objectives[: self._config.internal_max_gate_objectives]

    def _run_rounds(self, objectives: list[Objective]) -> None:
        """Run each objective until it fails in the first round, or in too many consecutive ones."""
        last_round_indices = [0] * len(objectives)
        for round_index, step_count in enumerate(self._config.internal_step_counts):
            for index, objective in enumerate(objectives):
                is_active = round_index <= last_round_indices[index] or self._is_thorough
                if is_active and self._run_objective(objective, round_index, step_count) > 0:
                    last_round_indices[index] = (
                        round_index + self._config.internal_max_failed_rounds
                    )

    def _run_objective(self, objective: Objective, round_index: int, step_count: int) -> int:
        """Attack doubling batches, smallest margin first, until one has no success.

        Returns:
            The number of verified adversarial examples.
        """
        state, config, indices = self._state, self._config, self._state.survivors()
        indices = indices[self._proxy_margins[indices].argsort(stable=True)]
        # Where the internal logits are already wrong, their margins give no order.
        proxy_error_count = int((self._proxy_margins[indices] < 0).sum())
        name, batch_size = StrategyName.INTERNAL_LOGITS, config.internal_first_batch_size
        if objective.gate_ranks:
            name, batch_size = StrategyName.INTERNAL_GATES, config.internal_first_gate_batch_size
        batch_size = max(batch_size, proxy_error_count, state.model.min_batch_size)
        success_count = 0
        while len(indices):
            batch, indices = indices[:batch_size], indices[batch_size:]
            for chunk in batch.split(get_chunk_size(state, config)):
                self._run_pgd(objective, chunk, round_index, step_count)
            batch_success_count = state.verify_candidates(name)
            success_count += batch_success_count
            if batch_success_count == 0 and not self._is_thorough:
                break
            batch_size *= 2
        return success_count

    def _run_pgd(
        self, objective: Objective, indices: Tensor, round_index: int, step_count: int
    ) -> None:
        state, config, internals = self._state, self._config, self._internals
        criterion, targets = state.criterion[indices], None
        if round_index > 0:  # the closest class may not be one on which all members can agree
            targets = self._select_targets(indices, round_index - 1)

        def compute_margin_loss(logits: Tensor, _: Tensor, positions: Tensor) -> Tensor:
            batch_targets = None if targets is None else targets[positions]
            return -criterion[positions].compute_margin(logits, batch_targets)

        if objective.gate_ranks:
            # The model's own logits are those of the selected branch, if they have a gradient.
            uses_heads = internals.heads and not state.model.properties.has_nonzero_gradients
            readout = internals.make_gate_readout(internals.make_readout() if uses_heads else None)
            loss = self._make_constrained_loss(compute_margin_loss, objective, indices, readout)
        else:
            readout = internals.make_readout(objective.member, uses_soft_vote=True)
            loss = compute_margin_loss
        if round_index == 0:
            starts = self._proxy_candidates[indices]
        else:
            starts = state.sample_random_starts(indices)
        state.attempt(
            indices,
            starts,
            loss,
            make_geometric_schedule(step_count, *config.internal_step_sizes),
            momentum=config.internal_momentum,
            gradient_mode=replace(self._gradient_mode, readout=readout),
            # The margin over a few EOT samples is too noisy to select candidates by.
            every_iterate=not state.model.properties.is_stochastic,
        )

    def _select_targets(self, indices: Tensor, rank: int) -> Tensor:
        target_count = self._state.criterion.count_target_classes(
            self._state.model.properties.class_count
        )
        return self._proxy_class_margins[indices].argsort(1)[:, rank % target_count]

    def _make_constrained_loss(
        self, loss: Loss, objective: Objective, indices: Tensor, readout: Readout
    ) -> Loss:
        """Return `loss` where the gates take the required choices, and their margins elsewhere.

        Momentum sums normalized gradients, so the two need no relative weight (after Bryniarski
        et al. 2022, Evading Adversarial Example Detection Defenses with Orthogonal PGD).
        """
        state = self._state
        output_sizes = [state.model.properties.class_count, *self._internals.gate_sizes]
        _, clean_outputs = _compute_readout(state.model, state.images[indices], readout)
        _, *clean_gate_logits = clean_outputs.split(output_sizes, 1)
        constraints = []
        for gate, rank in objective.gate_ranks:
            choices = clean_gate_logits[gate].argsort(1, descending=True)[:, rank, None]
            clean_margins = _compute_gate_margin(clean_gate_logits[gate], choices)
            constraints.append((gate, choices, clean_margins.abs().median().clamp_min(1e-12)))

        def compute_loss(outputs: Tensor, adv_images: Tensor, positions: Tensor) -> Tensor:
            logits, *gate_logits = outputs.split(output_sizes, 1)
            violations = []
            for gate, choices, scale in constraints:
                margins = _compute_gate_margin(gate_logits[gate], choices[positions])
                violations.append((-margins / scale).relu())
            violation = torch.stack(violations).sum(0)
            return torch.where(violation > 0, -violation, loss(logits, adv_images, positions))

        return compute_loss


def _compute_readout(model: ModelAdapter, images: Tensor, readout: Readout) -> tuple[Tensor, ...]:
    """Return the model's logits and the output of `readout`, from one call per batch."""
    mode = GradientMode(use_logits=True, readout=readout)
    return model.map_batches(len(images), lambda batch: model.forward(images[batch], mode))


def _compute_gate_margin(gate_logits: Tensor, choices: Tensor) -> Tensor:
    other_logits = gate_logits.scatter(1, choices, -torch.inf)
    return gate_logits.gather(1, choices).flatten() - other_logits.amax(1)
