"""Estimate how much PGD-20 overestimates robust accuracy, by sampling the audit's successes."""

import math

import torch

from unmask.attacks.pgd import pgd
from unmask.attacks.state import AttackState
from unmask.evaluation.metrics import AttackStatistics
from unmask.evaluation.verdict_rule import MIN_CONFIRMED_FRACTION, PGD_GAP

INITIAL_SAMPLE_SIZE = 24
# A large gap is certain after a few images, but its size is not. The sample then keeps doubling
# while it has cost less than this fraction of the audit's passes.
PRECISION_BUDGET_FRACTION = 0.03
STOPPING_Z_SCORE = 2.5  # standard errors between the estimate and the rate that it must exclude


def estimate_pgd_gap(state: AttackState, audit_pass_count: int) -> AttackStatistics:
    """Run PGD on a random sample of the images that the audit attacked successfully.

    The sample doubles until an estimate above the threshold excludes the gap of a model without
    gradient masking, or an estimate below it excludes the gap of a model with it. A high estimate
    must also exclude the boundary between the two verdicts for a high gap.
    """
    is_correct = state.predictions == state.criterion.labels
    is_success = state.is_adversarial & is_correct & state.is_attackable
    success_indices = is_success.nonzero().flatten()
    success_count, image_count = len(success_indices), len(state.images)
    order = torch.randperm(success_count, generator=state.generator, device=is_success.device)
    success_indices = success_indices[order]
    tested_count = missed_count = 0
    pass_limit = state.model.passes.total + PRECISION_BUDGET_FRACTION * audit_pass_count
    # A larger gap turns the verdict "overestimated by PGD" into "gradient masking".
    robust_count = int(is_correct.sum()) - success_count
    masking_gap_count = robust_count * (1 / MIN_CONFIRMED_FRACTION - 1)

    def excludes(gap_count: float) -> bool:
        """Whether the sample so far rules out a gap of `gap_count` images."""
        rate = min(1, gap_count / success_count)
        variance = rate * (1 - rate) / tested_count * (1 - tested_count / success_count)
        return abs(missed_count / tested_count - rate) > STOPPING_Z_SCORE * math.sqrt(variance)

    while tested_count < success_count:
        min_count = max(INITIAL_SAMPLE_SIZE, tested_count + state.model.min_batch_size)
        indices = success_indices[tested_count : max(min_count, 2 * tested_count)]
        pgd_state = state.create_subset(indices)
        pgd(pgd_state)
        pgd_state.verify_candidates("pgd", final=True)
        tested_count += len(indices)
        missed_count += len(pgd_state.survivors())
        miss_rate = missed_count / tested_count
        if PGD_GAP.is_above(miss_rate * success_count, image_count):
            if state.model.passes.total < pass_limit:
                continue
            null_count = PGD_GAP.low * image_count
            critical_count = PGD_GAP.get_critical_count(image_count)
            if critical_count > PGD_GAP.threshold * image_count:  # only with few images
                null_count = critical_count - 1
            null_counts = [null_count, masking_gap_count]
        else:
            null_counts = [PGD_GAP.high * image_count]
        if all(excludes(null_count) for null_count in null_counts):
            break
    gap_count = success_count * missed_count / max(tested_count, 1)
    return AttackStatistics(pgd_tested=tested_count, pgd_missed=gap_count)
