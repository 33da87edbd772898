"""The state of an attack, and the interfaces that attacks and losses implement.

Attacks only propose candidates. A sample counts as successfully attacked once
`AttackState.verify_candidates` has checked its candidate on the original model.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any, Protocol

import torch
from torch import Tensor

from unmask.attacks.criterion import Criterion
from unmask.attacks.gradient_ascent import run_gradient_ascent
from unmask.attacks.threat_model import ThreatModel, select_images
from unmask.attacks.verification import FINAL_VOTE, SEARCH_VOTE, predict_by_vote, verify_errors
from unmask.errors import InputError
from unmask.models.adapter.consistency import investigate_mismatch, recheck_logits
from unmask.models.adapter.model_adapter import (
    STANDARD_GRADIENT,
    GradientMode,
    ModelAdapter,
    Objective,
)
from unmask.models.adapter.sampling import select_evenly

# Relative to the largest logit. A smaller negative margin may vanish at another batch size.
MARGIN_TOLERANCE = 1e-5
# How many misclassified clean images, and how many of all clean images, are evaluated twice.
RECHECK_SIZE = 4
CLEAN_EOT_SAMPLES = 4  # the fewest whose interquartile mean removes an outlier


class Attack(Protocol):
    """An attack: a function of an `AttackState` whose keyword-only parameters are its options.

    Refer to it as `file.py:name` or `module:name`, in `unmask.attack` or in `params.yaml`.

    Example:
        ```python
        def corners(state, *, steps=10):
            indices = state.survivors()
            start = state.threat[indices].random_extreme(state.images[indices], state.generator)
            state.attempt(indices, start, losses.margin(state.criterion[indices]), [0.25] * steps)
        ```
    """

    # Type checkers accept any further parameters only if both `*args` and `**options` are declared.
    def __call__(self, state: "AttackState", /, *args: Any, **options: Any) -> None:
        """Propose candidates through `state.attempt` or `state.evaluate_candidates`.

        It is called once for each chunk of the dataset. The caller then verifies the best candidate
        of each sample, and discards one that violates the threat model. Draw random numbers from
        `state.generator`, so that the seed determines the result.

        Args:
            state: The images, the model, the threat model and the best candidates so far.
            *args: Always empty.
            **options: The options that the user set.
        """


class Loss(Protocol):
    """A per-sample loss for `AttackState.attempt` to maximize; see `unmask.attacks.losses`."""

    def __call__(self, logits: Tensor, adv_images: Tensor, active_indices: Tensor, /) -> Tensor:
        """Compute the loss of one batch.

        Args:
            logits: The model's outputs for `adv_images`, of shape (N, classes).
            adv_images: The current iterates, of shape (N, C, H, W).
            active_indices: For each iterate, its position in the attacked `sample_indices`.

        Returns:
            A differentiable tensor of shape (N,).
        """


def make_objective(loss: Loss, active_indices: Tensor) -> Objective:
    """Bind `loss` to `active_indices`, for a `ModelAdapter` to evaluate batch by batch."""
    return lambda logits, adv_images, batch: loss(logits, adv_images, active_indices[batch])


class AttackState:
    """The best candidate and smallest margin of each sample, shared by all attacks on them.

    A margin is the reference logit (of the label or the reject class) minus the logit of a wrong
    class, so a negative margin is a misclassification. `sample_indices` always index `images`.

    Attributes:
        images: The clean images, of shape (N, C, H, W), in [0, 1].
        model: The attacked model.
        surrogate: The surrogate model, or None.
        criterion: The labels, the reject class and any targets. Index it to select samples.
        threat: The threat model. Index it likewise, since a mask may differ between samples.
        generator: The source of all random numbers in an attack.
        clean_logits: The logits of `images`.
        predictions: The original model's predictions for `images`.
        is_attackable: False where the target is the label, or the mask is empty.
        is_adversarial: Whether each sample is misclassified, as a clean image or after
            verification of a candidate. It is also set for a sample that is not to be attacked.
        attack_names: For each sample, the name of the successful attack; "clean" if the clean
            image is misclassified, and "" if no attack has succeeded.
        best_candidates: The candidate with the smallest margin for each sample.
        margins: The smallest margin so far for each sample.
        class_margins: The smallest margin so far for each sample and class.
        success_margins: How far below zero each margin must be to rule out rounding and noise.
        infeasible_count: The number of submitted candidates that violated the threat model.
        on_update: Called after each evaluation of candidates, to report progress.
    """

    def __init__(
        self,
        model: ModelAdapter,
        images: Tensor,
        criterion: Criterion,
        threat: ThreatModel,
        generator: torch.Generator,
        surrogate: ModelAdapter | None = None,
    ) -> None:
        self.model = model
        self.criterion = criterion
        self.generator = generator
        self.surrogate = surrogate
        self.images = images.contiguous(memory_format=model.properties.memory_format)
        with model.use_exact_path(), model.limit_eot_samples(CLEAN_EOT_SAMPLES):
            self.clean_logits = model.compute_logits(self.images)
        self.predictions = self.predict_clean()
        self.success_margins = (
            MARGIN_TOLERANCE * self.clean_logits.amax(1).abs()
            + 3 * model.margin_std
            + model.search_error
        )
        self.infeasible_count = torch.zeros((), dtype=torch.long, device=images.device)
        self.on_update: Callable[[], None] = lambda: None
        self._is_transfer_state = False
        self.reset(threat)

    def reset(self, threat: ThreatModel, is_skipped: Tensor | None = None) -> None:
        """Discard all candidates, to attack the same images under another threat model.

        Args:
            threat: The new threat model.
            is_skipped: A mask of the samples that are not to be attacked.
        """
        self.threat = threat
        criterion, is_clean_error = self.criterion, self.criterion.is_error(self.predictions)
        self.attack_names = ["clean" if is_error else "" for is_error in is_clean_error.tolist()]
        self.is_attackable = criterion.is_attackable
        if threat.mask is not None:
            self.is_attackable &= threat.mask.any((1, 2, 3))
        self.is_adversarial = is_clean_error | ~self.is_attackable
        if is_skipped is not None:
            self.is_adversarial |= is_skipped
        # The extra row receives the candidates that are no improvement; see `update_best`.
        self._candidate_rows = torch.cat([self.images, self.images[:1]])
        self.best_candidates = self._candidate_rows[:-1]
        self.class_margins = criterion.compute_class_margins(self.clean_logits)
        self.margins = self.class_margins.amin(1).where(criterion.is_attackable, 0)
        if self.model.properties.is_stochastic:
            # A clean margin that is negative through noise would outrank every real success.
            self.margins = self.margins.clamp_min(0)
        self._stop_thresholds = -self.success_margins
        self._required_margins = torch.zeros_like(self.margins)
        self._is_unverified = torch.zeros_like(self.is_adversarial)
        # Stochastic models only: sample index -> highest error rate in a vote, and its candidate.
        self._best_votes: dict[int, tuple[float, Tensor]] = {}

    def require_margins(self, tolerances: Tensor) -> None:
        """Accept only candidates that are clearly misclassified, until the next `reset`.

        Args:
            tolerances: How far below zero each margin must be. A stochastic model's vote decides
                regardless of them.
        """
        if not self.model.properties.is_stochastic:
            self._required_margins = -tolerances
            self._stop_thresholds = self._stop_thresholds.minimum(-tolerances)

    def predict_clean(self) -> Tensor:
        """Classify the clean images with the original model.

        Returns:
            One class per sample, by majority vote if the model is stochastic.
        """
        model = self.model
        if (
            model.float32_model is model.original_model
            and model.properties.output_type == "logits"
            and not model.properties.is_stochastic
        ):
            return self.clean_logits.argmax(1)
        return predict_by_vote(model, self.images, self.criterion)

    def survivors(self, among: Tensor | None = None) -> Tensor:
        """Select the samples that have no clean error and no verified adversarial example.

        Args:
            among: The sample indices to select from; by default, all.

        Returns:
            Their sample indices.
        """
        if among is None:
            return (~self.is_adversarial).nonzero().flatten()
        return among[~self.is_adversarial[among]]

    def get_active_indices(self) -> Tensor:
        """Select the survivors that have no successful candidate awaiting verification.

        Returns:
            Their sample indices.
        """
        return self.is_active(slice(None)).nonzero().flatten()

    def is_active(self, sample_indices: Tensor | slice) -> Tensor:
        """Test which samples still need to be attacked.

        Args:
            sample_indices: The samples to test.

        Returns:
            A mask that is false where a sample has a successful candidate, verified or not.
        """
        return ((self.margins >= self._stop_thresholds) & ~self.is_adversarial)[sample_indices]

    def rank_target_classes(self, sample_indices: Tensor) -> Tensor:
        """Rank the classes other than the label and the reject class.

        Args:
            sample_indices: The samples to rank the classes for.

        Returns:
            One row of classes per sample, in order of decreasing clean logit.
        """
        margins = self.criterion.compute_class_margins(self.clean_logits)
        target_count = self.criterion.count_target_classes(self.model.properties.class_count)
        return margins[sample_indices].argsort(1)[:, :target_count]

    def iter_target_classes(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over the ranks of `rank_target_classes`.

        Args:
            count: The maximum number of target classes per sample.

        Yields:
            The indices of the samples that are still active, and their target class of that rank.
            Several ranks come at once where that costs the device no more than one.
        """
        all_indices = torch.arange(len(self.images), device=self.images.device)
        targets = self.rank_target_classes(all_indices).T[:count]
        for sample_indices, ranks in self.iter_runs(len(targets)):
            yield sample_indices, targets[ranks, sample_indices]

    def iter_runs(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over repeated runs of an attack, merging those that fit into one batch.

        Args:
            count: The number of runs per sample.

        Yields:
            The indices of the samples that are still active, once for each merged run, and the
            index of the run for each entry.
        """
        start = 0
        while start < count and len(sample_indices := self.get_active_indices()):
            stop = min(count, start + self.model.count_copies_per_batch(len(sample_indices)))
            run_indices = torch.arange(start, stop, device=sample_indices.device)
            yield (
                sample_indices.repeat(stop - start),
                run_indices[:, None].expand(-1, len(sample_indices)).flatten(),
            )
            start = stop

    def create_subset(
        self, sample_indices: Tensor, model: ModelAdapter | None = None
    ) -> "AttackState":
        """Create an initial state for some of the samples.

        Args:
            sample_indices: The samples to include.
            model: The model to attack; by default, this state's.

        Returns:
            A state that has no candidates and no surrogate, and shares `generator`.
        """
        images, criterion = self.images[sample_indices], self.criterion[sample_indices]
        threat = self.threat[sample_indices]
        state = AttackState(model or self.model, images, criterion, threat, self.generator)
        state.on_update = self.on_update
        return state

    def create_transfer_state(self, sample_indices: Tensor, model: ModelAdapter) -> "AttackState":
        """Create a state for generating candidates on another model.

        Args:
            sample_indices: The samples to include.
            model: The source model of the transfer.

        Returns:
            A state whose samples never stop early, since a candidate that is barely adversarial
            for `model` seldom transfers.
        """
        state = self.create_subset(sample_indices, model)
        state.surrogate = self.surrogate
        state.is_adversarial.fill_(False)
        state._stop_thresholds.fill_(-torch.inf)
        state._is_transfer_state = True
        return state

    def sample_random_starts(self, sample_indices: Tensor) -> Tensor:
        """Sample the random start of PGD.

        Args:
            sample_indices: The samples. An index may occur several times.

        Returns:
            One feasible point for each.
        """
        return self.threat[sample_indices].random_point(self.images[sample_indices], self.generator)

    def get_surrogate(self) -> ModelAdapter:
        """Require a surrogate model.

        Returns:
            The surrogate.

        Raises:
            InputError: No surrogate was passed.
        """
        if self.surrogate is None:
            raise InputError("this attack requires a surrogate model: pass surrogate=")
        return self.surrogate

    def evaluate_candidates(self, sample_indices: Tensor, adv_images: Tensor) -> Tensor:
        """Run the model on candidates, and keep those that reduce their sample's margin.

        Args:
            sample_indices: The sample of each candidate. An index may occur several times.
            adv_images: The candidates. One that violates the threat model is counted and discarded.

        Returns:
            Their logits, which have no gradient.
        """
        if not len(sample_indices):
            return self.clean_logits[sample_indices]
        logits = self.model.compute_logits(adv_images)
        self._submit_if_feasible(sample_indices, adv_images, logits)
        return logits

    def compute_gradients(self, sample_indices: Tensor, adv_images: Tensor, loss: Loss) -> Tensor:
        """Run `evaluate_candidates`, and differentiate `loss`; with EOT if the model is stochastic.

        Args:
            sample_indices: The sample of each candidate. An index may occur several times.
            adv_images: The candidates.
            loss: The loss, created for `sample_indices`.

        Returns:
            Its gradient with respect to each candidate.
        """
        if not len(sample_indices):
            return torch.zeros_like(adv_images)
        positions = torch.arange(len(sample_indices), device=sample_indices.device)
        objective = make_objective(loss, positions)
        logits, gradients = self.model.compute_gradients(adv_images, objective, STANDARD_GRADIENT)
        self._submit_if_feasible(sample_indices, adv_images, logits)
        return gradients

    def _submit_if_feasible(
        self, sample_indices: Tensor, adv_images: Tensor, logits: Tensor
    ) -> None:
        """An infeasible candidate with a smaller margin must not displace a valid one."""
        is_feasible = self.threat[sample_indices].contains(self.images[sample_indices], adv_images)
        self.infeasible_count += (~is_feasible).sum()
        mask = is_feasible & ~self.is_adversarial[sample_indices]
        self.update_best(sample_indices, adv_images.detach(), logits, mask)

    def update_best(
        self, sample_indices: Tensor, adv_images: Tensor, logits: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Keep the candidates that reduce their sample's margin. It reads nothing from the device.

        Args:
            sample_indices: The sample of each candidate. An index may occur several times.
            adv_images: The candidates.
            logits: The model's logits for `adv_images`.
            mask: The candidates to consider; by default, those of all survivors.

        Returns:
            The margin of each candidate; infinite outside `mask`.
        """
        is_ignored = self.is_adversarial[sample_indices] if mask is None else ~mask
        class_margins, margins = self._compute_margins(sample_indices, logits)
        class_margins.masked_fill_(is_ignored[:, None], torch.inf)
        margins.masked_fill_(is_ignored, torch.inf)
        self.class_margins.scatter_reduce_(
            0, sample_indices[:, None].expand_as(class_margins), class_margins, "amin"
        )
        previous_margins = self.margins.clone()
        self.margins.scatter_reduce_(0, sample_indices, margins, "amin")
        is_improved = self.margins < previous_margins
        self._is_unverified |= is_improved

        # Of several candidates with a sample's smallest margin, the last one is stored.
        is_best = is_improved[sample_indices] & (margins == self.margins[sample_indices])
        positions = torch.arange(len(sample_indices), device=sample_indices.device)
        best_positions = torch.full_like(self.predictions, -1)
        best_positions.scatter_reduce_(0, sample_indices, positions.where(is_best, -1), "amax")
        rows = sample_indices.where(best_positions[sample_indices] == positions, len(self.images))
        self._candidate_rows[rows] = adv_images
        self.on_update()
        return margins

    def submit_iterates(self, sample_indices: Tensor, adv_images: Tensor, logits: Tensor) -> Tensor:
        """Run `update_best` for the active samples, so that each stops at its first success.

        Args:
            sample_indices: The sample of each iterate. An index may occur several times.
            adv_images: The iterates.
            logits: The model's logits for `adv_images`.

        Returns:
            The margin of each iterate; infinite if its sample had stopped.
        """
        return self.update_best(sample_indices, adv_images, logits, self.is_active(sample_indices))

    def recompute_margins(self, sample_indices: Tensor) -> None:
        """Replace the margins that a search in reduced precision has found with exact ones.

        Args:
            sample_indices: The samples whose best candidates are evaluated.
        """
        with self.model.use_exact_path():
            logits = self.model.compute_logits(self.best_candidates[sample_indices])
        self.margins[sample_indices] = self._compute_margins(sample_indices, logits)[1]

    def _compute_margins(self, sample_indices: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin of each class, and the smallest."""
        criterion = self.criterion[sample_indices]
        class_margins = criterion.compute_class_margins(logits)
        margins = class_margins.amin(1)
        # A tie that argmax resolves to a wrong class is a success, and outranks other ties.
        is_error = criterion.is_error(logits.argmax(1))
        return class_margins, margins.clamp_max(-1e-30).where(is_error, margins)

    def run_pgd(
        self,
        sample_indices: Tensor,
        start: Tensor,
        loss: Loss,
        step_sizes: Sequence[float],
        *,
        momentum: float = 0.0,
        gradient_mode: GradientMode | Sequence[GradientMode] = STANDARD_GRADIENT,
        every_iterate: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Run `attempt` without evaluating the last iterates.

        Args:
            sample_indices: The samples to attack. An index may occur several times.
            start: The initial iterate for each of `sample_indices`.
            loss: The loss to maximize.
            step_sizes: The size of each step, as a fraction of ε.
            momentum: The decay factor of the accumulated gradient.
            gradient_mode: How to differentiate the model: one mode, or one for each step.
            every_iterate: Whether intermediate iterates count as candidates.

        Returns:
            The positions in `sample_indices` that are still in the batch, and their last iterates,
            which the caller must pass to `evaluate_candidates`.
        """
        gradient_modes: Iterator[GradientMode]
        if isinstance(gradient_mode, GradientMode):
            gradient_modes = repeat(gradient_mode)
        else:
            gradient_modes = iter(gradient_mode)

        def compute_gradients(
            active_indices: Tensor, adv_images: Tensor
        ) -> tuple[Tensor, Tensor | None]:
            logits, gradients = self.model.compute_gradients(
                adv_images, make_objective(loss, active_indices), next(gradient_modes)
            )
            if not every_iterate:
                return gradients, None
            indices = sample_indices[active_indices]
            self.submit_iterates(indices, adv_images, logits)
            return gradients, self.is_active(indices)

        images, threat = self.images[sample_indices], self.threat[sample_indices]
        return run_gradient_ascent(
            threat,
            images,
            threat.project(images, start),
            compute_gradients,
            step_sizes,
            momentum,
            self.model.min_batch_size,
        )

    def attempt(
        self,
        sample_indices: Tensor,
        start: Tensor,
        loss: Loss,
        step_sizes: Sequence[float],
        *,
        momentum: float = 0.0,
        gradient_mode: GradientMode | Sequence[GradientMode] = STANDARD_GRADIENT,
        every_iterate: bool = True,
    ) -> None:
        """Maximize `loss` by projected gradient ascent, and keep the best candidates.

        Args:
            sample_indices: The samples to attack. An index may occur several times.
            start: The initial iterate for each of `sample_indices`.
            loss: The loss to maximize.
            step_sizes: The size of each step, as a fraction of ε.
            momentum: The decay factor of the accumulated gradient.
            gradient_mode: How to differentiate the model: one mode, or one for each step.
            every_iterate: If true, every iterate is a candidate, and a sample stops at its first
                success. If false, only the last iterate is a candidate.
        """
        active_indices, adv_images = self.run_pgd(
            sample_indices,
            start,
            loss,
            step_sizes,
            momentum=momentum,
            gradient_mode=gradient_mode,
            every_iterate=every_iterate,
        )
        if len(indices := sample_indices[active_indices]):
            self.submit_iterates(indices, adv_images, self.model.compute_logits(adv_images))

    def verify_candidates(self, attack: str, final: bool = False) -> int:
        """Verify the new candidates that have a negative margin.

        A candidate must lie in the ε-ball and in [0, 1], and the original model must misclassify
        it. A stochastic model must do so in a significant majority of its predictions; otherwise
        one of many candidates would pass by chance.

        Args:
            attack: The name to record in `attack_names` for each success.
            final: Whether this is the last call. For a stochastic model, it submits the best
                candidate of every survivor to a longer vote, so set it only once.

        Returns:
            The number of new adversarial examples.

        Raises:
            PropertyDiscovered: A candidate failed because the model is stochastic,
                batch-dependent or stateful.
        """
        if self._is_transfer_state:
            return 0
        model, is_stochastic = self.model, self.model.properties.is_stochastic
        is_unverified = self._is_unverified & ~self.is_adversarial
        if model.search_error and not is_stochastic:
            close_indices = (
                (is_unverified & (self.margins < model.search_error)).nonzero().flatten()
            )
            if len(close_indices):
                self.recompute_margins(close_indices)
        is_pending = is_unverified & (self.margins < self._required_margins)
        if final and is_stochastic:
            sample_indices = self.survivors()
            pending_flags = is_pending.tolist()
            for index in sample_indices.tolist():
                if index in self._best_votes and not pending_flags[index]:
                    self.best_candidates[index] = self._best_votes[index][1]
        else:
            sample_indices = is_pending.nonzero().flatten()
        if not len(sample_indices):
            return 0

        images, candidates = self.images[sample_indices], self.best_candidates[sample_indices]
        is_feasible = self.threat[sample_indices].contains(images, candidates)
        vote_rule = FINAL_VOTE if final else SEARCH_VOTE
        is_error, error_rates = verify_errors(
            model, candidates, self.criterion[sample_indices], vote_rule
        )
        is_verified, is_refuted = is_feasible & is_error, is_feasible & ~is_error
        indices, verified_flags, refuted_flags = torch.stack(
            [sample_indices, is_verified, is_refuted]
        ).tolist()
        if any(refuted_flags) and is_stochastic:
            self._update_best_votes(
                sample_indices[is_refuted], candidates[is_refuted], error_rates[is_refuted]
            )
        elif any(refuted_flags):
            with model.use_exact_path():
                investigate_mismatch(model, candidates[is_refuted])

        self._is_unverified.index_fill_(0, sample_indices, False)
        self.is_adversarial[sample_indices] = is_verified
        for index in compress(indices, verified_flags):
            self.attack_names[index] = attack
        if not all(verified_flags):
            margins, thresholds = (
                self.margins[sample_indices],
                self._stop_thresholds[sample_indices],
            )
            # A refuted sample becomes active again, and needs a more negative margin to stop.
            lowered_thresholds = thresholds.minimum(1.5 * margins)
            self._stop_thresholds[sample_indices] = lowered_thresholds.where(is_refuted, thresholds)
            self.margins[sample_indices] = margins.where(is_verified, margins.clamp_min(0))
            self.best_candidates[sample_indices] = select_images(is_feasible, candidates, images)
        return int(sum(verified_flags))

    def _update_best_votes(
        self, sample_indices: Tensor, candidates: Tensor, error_rates: Tensor
    ) -> None:
        """Rank candidates by error rate, which uses many more predictions than a margin does."""
        for index, candidate, error_rate in zip(
            sample_indices.tolist(), candidates, error_rates.tolist(), strict=True
        ):
            if index not in self._best_votes or error_rate > self._best_votes[index][0]:
                self._best_votes[index] = error_rate, candidate.clone()

    def recheck_clean_logits(self) -> None:
        """Evaluate a few clean images again, since a clean error has no other verification.

        Raises:
            PropertyDiscovered: Their logits changed because the model is stochastic,
                batch-dependent or stateful.
        """
        error_indices = self.criterion.is_error(self.predictions).nonzero().flatten()
        all_indices = torch.arange(len(self.images), device=self.images.device)
        sample_indices = torch.cat(
            [select_evenly(indices, RECHECK_SIZE) for indices in (error_indices, all_indices)]
        )
        with self.model.use_exact_path():
            recheck_logits(self.model, self.images, self.clean_logits, sample_indices)

    def get_adversarial_examples(self) -> Tensor:
        """Collect the result of the attacks so far.

        Returns:
            For each sample its verified adversarial example, or else its clean image.
        """
        return select_images(self.is_adversarial, self.best_candidates, self.images)
