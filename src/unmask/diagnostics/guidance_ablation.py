"""What G-PGA owes to each term of its loss, to its distance, and to its surrogate."""

from unmask.diagnostics.attack_traces import trace_attack
from unmask.diagnostics.context import DiagnosticContext
from unmask.diagnostics.result import TableRow


def loss_ablation(study: DiagnosticContext, *, steps: int = 20) -> list[TableRow]:
    return _varied(study, steps, "terms", ("cross-entropy", "directional", "both"))


def distance_ablation(study: DiagnosticContext, *, steps: int = 20) -> list[TableRow]:
    return _varied(study, steps, "distance", ("l1", "l2", "cosine"))


def surrogate_choice(study: DiagnosticContext, *, steps: int = 20) -> list[TableRow]:
    """Transfer from each surrogate and G-PGA through it, beside PGD, which needs none."""
    white_box = trace_attack(study, "pgd", steps, None)
    return [
        {"surrogate": surrogate, "attack": attack} | row
        for surrogate in study.surrogates
        for attack in ("pgd", "transfer", "g-pga")
        for row in (white_box if attack == "pgd" else trace_attack(study, attack, steps, surrogate))
    ]


def _varied(
    study: DiagnosticContext, steps: int, option: str, values: tuple[str, ...]
) -> list[TableRow]:
    return [
        {"surrogate": surrogate, option: value} | row
        for surrogate in study.surrogates
        for value in values
        for row in trace_attack(study, "g-pga", steps, surrogate, **{option: value})  # type: ignore[arg-type]
    ]
