"""The five signs of masking of Athalye, Carlini and Wagner (2018), and two stronger opinions.

Each sets the accuracy that PGD leaves beside a control. An honest model keeps less under PGD.

FAB and Square, plain and guided, against the model behind input noise.

What each attack costs, beside what it finds.
"""

import math
import time
from collections.abc import Sequence

from unmask import registry
from unmask.defenses.wrappers.noise import input_noise
from unmask.diagnostics.context import DiagnosticContext, make_random_search_plan
from unmask.diagnostics.result import TableRow
from unmask.epsilon import compute_per_pixel_epsilon
from unmask.evaluation.verdict_rule import PGD_GAP

CHANCE_GAP = 0.01  # two attacks of equal strength differ by about this much


def sanity(study: DiagnosticContext, *, steps: int = 20, queries: int = 1000) -> list[TableRow]:
    def left(attack: str, **options: int) -> float:
        return study.run_attack(attack, **options).robust_accuracy

    def pgd_at(eps: float) -> float:
        return study.create_variant(eps=eps).run_attack("pgd", steps=steps).robust_accuracy

    plain = study.run_attack("pgd", steps=steps)
    claimed = plain.robust_accuracy
    widest = 1 if study.evaluator.norm == "linf" else math.sqrt(math.prod(study.images.shape[1:]))
    wider = pgd_at(min(widest, 2 * study.eps))
    sampled = plain.robust & study.run_spec(make_random_search_plan(queries)).robust
    black_box = min(left("transfer", steps=steps), left("square", queries=queries))
    return [
        _row("one step beats many", claimed, left("fgs")),
        _row("black-box beats white-box", claimed, black_box),
        _row("an unbounded attack fails", pgd_at(widest), 0.0),
        _row("random points find more", claimed, int(sampled.sum()) / len(plain)),
        _row("twice the radius is no help", wider, claimed, -CHANCE_GAP),
        _row("G-PGA finds far more", claimed, left("g-pga", steps=steps), PGD_GAP.threshold),
        _row("the audit finds far more", claimed, left("audit"), PGD_GAP.threshold),
    ]


def _row(sign: str, pgd: float, control: float, allowed: float = CHANCE_GAP) -> TableRow:
    is_suspect = pgd > CHANCE_GAP and pgd > control + allowed
    return {"sign": sign, "pgd_accuracy": pgd, "control_accuracy": control, "seen": int(is_suspect)}


def noise(
    study: DiagnosticContext, *, strength: float = 1.0, queries: int = 5000
) -> list[TableRow]:
    """As in the paper, the four attacks see single draws. The audit averages, as it always does."""
    eps = compute_per_pixel_epsilon(study.eps, study.evaluator.norm, study.images.shape[1:])
    noisy = study.create_variant(model=input_noise(study.evaluator.model, eps, strength=strength))
    results = [
        noisy.run_attack("fab", eot=1),
        noisy.run_attack("guided-fab", eot=1),
        noisy.run_attack("square", eot=1, queries=queries),
        noisy.run_attack("guided-square", eot=1, queries=max(1, queries // 5)),
        noisy.run_attack("audit"),
    ]
    return [
        {
            "attack": each.attack,
            "clean_accuracy": each.clean_accuracy,
            "accuracy": each.robust_accuracy,
            "single_draw_accuracy": each.single_draw_accuracy or each.robust_accuracy,
        }
        for each in results
    ]


def timing(
    study: DiagnosticContext,
    *,
    attacks: Sequence[str] = ("pgd", "g-pga", "aa-cheap", "aa-standard", "audit"),
) -> list[TableRow]:
    """Each attack has its default options. Passes include the surrogate's."""
    registry.validate_timed_attacks(attacks)
    study.run_attack("fgs")  # the first attack in a process also pays for warming up
    rows = []
    for attack in attacks:
        started = time.perf_counter()
        result = study.run_attack(attack)
        seconds, tally = time.perf_counter() - started, result.tally
        passes = tally.forward_passes + tally.backward_passes + tally.surrogate_passes
        rows.append(
            {
                "attack": attack,
                "accuracy": result.robust_accuracy,
                "seconds": seconds,
                "passes_per_image": passes / len(result),
            }
        )
    return rows
