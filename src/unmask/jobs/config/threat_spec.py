"""Resolve and validate the threat models under which the models are evaluated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unmask.epsilon import parse_epsilon
from unmask.errors import InputError, format_suggestion
from unmask.jobs.config.error_keys import prefix_errors
from unmask.jobs.config.evaluation_spec import AttackConfig, ModelsByName, expand_model_names
from unmask.jobs.config.schema import ThreatConfig, ThreatEntry
from unmask.jobs.store.dvc_outputs import check_is_not_output
from unmask.jobs.workspace import Workspace
from unmask.threat_support import RANDOM_TARGETS, validate_attack_support

# A name ends a metric's name in MLflow, and `_std` marks a standard deviation.
NAME_PATTERN = re.compile(r"(?!(.*_)?std$)[A-Za-z0-9]+([_.-][A-Za-z0-9]+)*")


@dataclass(frozen=True)
class EvaluationThreat:
    """A threat model, and the attacks that run under it besides the audit."""

    name: str | None  # None for `threat`, under which the models are also trained
    norm: str
    eps: float
    attacks: Sequence[AttackConfig]
    models: Sequence[str] = ()  # if not empty, the only ones that it applies to
    targets: str | None = None  # `RANDOM_TARGETS`, or a class's name or number
    mask_path: Path | None = None
    quantize: bool = False

    @property
    def params_key(self) -> str:
        return "threat" if self.name is None else f"evaluate.threats.{self.name}"

    @property
    def qualifiers(self) -> list[str]:
        values = {"targeted": self.targets, "masked": self.mask_path, "8-bit": self.quantize}
        return [qualifier for qualifier, value in values.items() if value]

    def applies_to(self, model_name: str) -> bool:
        return not self.models or model_name in self.models

    def get_target_label(self, classes: Sequence[str]) -> int | None:
        """Return the label of the single target class, if any. A name takes precedence."""
        if self.targets in (None, RANDOM_TARGETS):
            return None
        labels = {str(label): label for label in range(len(classes))}
        labels |= {name: label for label, name in enumerate(classes)}
        if self.targets not in labels:
            hint = format_suggestion(self.targets, [RANDOM_TARGETS, *classes])
            raise InputError(
                f"{self.params_key}.targets: no class is called '{self.targets}'; {hint}"
            )
        return labels[self.targets]


def resolve_training_threat(
    config: ThreatConfig, attacks: Sequence[AttackConfig]
) -> EvaluationThreat:
    threat = EvaluationThreat(None, config.norm, config.eps, attacks)
    _validate_attacks(threat, "evaluate.attacks")
    return threat


def resolve_threat(
    name: str, entry: ThreatEntry, training_threat: EvaluationThreat, models: ModelsByName
) -> EvaluationThreat:
    key = f"evaluate.threats.{name}"
    if not NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"{key}: the name becomes part of a metric's name; use letters and digits, separated "
            "by single characters of _.-, and do not end it with the word std"
        )
    norm = entry.norm or training_threat.norm
    if entry.eps is None and norm != training_threat.norm:
        raise InputError(f"{key}.eps: it is required, because norm differs from threat.norm")
    with prefix_errors(f"{key}.eps"):
        eps = training_threat.eps if entry.eps is None else parse_epsilon(entry.eps, norm)

    attacks_by_name = {attack.name: attack for attack in training_threat.attacks}
    for attack_name in entry.attacks:
        if attack_name not in attacks_by_name:
            raise InputError(
                f"{key}.attacks: evaluate.attacks has no entry '{attack_name}'; "
                f"{format_suggestion(attack_name, attacks_by_name)}"
            )
    threat = EvaluationThreat(
        name=name,
        norm=norm,
        eps=eps,
        attacks=[attack for attack in training_threat.attacks if attack.name in entry.attacks],
        models=expand_model_names(entry.models, models, f"{key}.models"),
        targets=entry.targets,
        mask_path=_resolve_mask_path(entry.mask, f"{key}.mask") if entry.mask else None,
        quantize=entry.quantize,
    )
    _validate_attacks(threat, f"{key}.attacks")
    return threat


def _resolve_mask_path(name: str, key: str) -> Path:
    path = Path(name).expanduser()
    with prefix_errors(key):
        if not path.is_file():
            raise InputError(f"{name} is not a file")
        check_is_not_output(Workspace.from_cwd(), path)
    return path


def _validate_attacks(threat: EvaluationThreat, key: str) -> None:
    for config in threat.attacks:
        with prefix_errors(f"{key}.{config.name}"):
            validate_attack_support(
                config.attack,
                threat.norm,
                has_targets=threat.targets is not None,
                has_mask=threat.mask_path is not None,
                quantize=threat.quantize,
            )
