"""The versions of AutoAttack, composed of the built-in APGD, FAB and Square.

Each component attacks only the samples on which the previous components failed.
"""

from dataclasses import dataclass

from unmask.attacks.apgd import apgd_ce, apgd_dlr, apgd_t
from unmask.attacks.fab import fab, fab_t
from unmask.attacks.square import DEFAULT_QUERY_COUNT, square
from unmask.attacks.state import AttackState


@dataclass(frozen=True)
class VersionConfig:
    components: tuple[str, ...]
    run_count: int = 1  # of each untargeted gradient attack
    query_count: int = DEFAULT_QUERY_COUNT  # of Square


UNTARGETED_COMPONENTS = ("apgd-ce", "apgd-dlr", "fab", "square")
VERSIONS = {
    "standard": VersionConfig(("apgd-ce", "apgd-t", "fab-t", "square")),
    "plus": VersionConfig((*UNTARGETED_COMPONENTS, "apgd-t", "fab-t"), run_count=5),
    "rand": VersionConfig(("apgd-ce", "apgd-dlr")),
    "march-2020": VersionConfig(UNTARGETED_COMPONENTS, run_count=5),
    "cheap": VersionConfig(UNTARGETED_COMPONENTS, query_count=1000),
}


def standard(state: AttackState) -> None:
    """The standard version: APGD-CE, APGD-T, FAB-T and Square."""
    _run_components(state, VERSIONS["standard"])


def plus(state: AttackState) -> None:
    """AutoAttack+: every component, with five runs of the untargeted gradient attacks."""
    _run_components(state, VERSIONS["plus"])


def rand(state: AttackState) -> None:
    """The version for stochastic models; its record in the registry sets its EOT samples."""
    _run_components(state, VERSIONS["rand"])


def march_2020(state: AttackState) -> None:
    """The first release, which Naseer et al. compare with."""
    _run_components(state, VERSIONS["march-2020"])


def cheap(state: AttackState) -> None:
    """The "cheap" mode of the March 2020 release."""
    _run_components(state, VERSIONS["cheap"])


def _run_components(state: AttackState, config: VersionConfig) -> None:
    components = {
        "apgd-ce": lambda: apgd_ce(state, runs=config.run_count),
        "apgd-dlr": lambda: apgd_dlr(state, runs=config.run_count),
        "apgd-t": lambda: apgd_t(state),
        "fab": lambda: fab(state, runs=config.run_count),
        "fab-t": lambda: fab_t(state),
        "square": lambda: square(state, queries=config.query_count),
    }
    for name in config.components:
        components[name]()
        state.verify_candidates(name)
