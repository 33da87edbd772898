"""AutoAttack's four components, guided by a surrogate.

Naseer et al. give only their budgets. The constructions are ours, and success is judged on the
target alone.
"""

from torch import Tensor

from unmask.attacks.apgd import apgd
from unmask.attacks.fab import approach_boundary
from unmask.attacks.g_pga import make_guided_loss
from unmask.attacks.square import search_squares, shrinking_shares
from unmask.attacks.state import AttackState

GUIDED_STEPS = 10


def guided_apgd_ce(search: AttackState, *, steps: int = 20) -> None:
    """APGD on G-PGA's loss."""
    rows = search.survivors()
    apgd(search, rows, make_guided_loss(search, rows), steps)


def guided_apgd_dlr(search: AttackState, *, steps: int = 20) -> None:
    """The same, with the logit ratio in place of the cross-entropy."""
    rows = search.survivors()
    apgd(search, rows, make_guided_loss(search, rows, by_ratio=True), steps)


def guided_fab(search: AttackState, *, steps: int = 40) -> None:
    """FAB from where ten G-PGA steps end, still anchored at the image."""
    approach_boundary(search, *_guided_start(search), steps)


def guided_square(search: AttackState, *, queries: int = 1000) -> None:
    """Square from where ten G-PGA steps end, so it is no longer free of gradients."""
    search_squares(search, *_guided_start(search), shrinking_shares(queries))


def all_guided(search: AttackState) -> None:
    """The four in turn, each on the images that the ones before it left."""
    for component in (guided_apgd_ce, guided_apgd_dlr, guided_fab, guided_square):
        component(search)
        search.verify_candidates(component.__name__.replace("_", "-"))


def _guided_start(search: AttackState) -> tuple[Tensor, Tensor]:
    rows = search.survivors()
    steps = [0.25] * GUIDED_STEPS
    at, points = search.run_pgd(rows, search.images[rows], make_guided_loss(search, rows), steps)
    search.evaluate_candidates(rows[at], points)
    return rows[at], points
