"""The interface for evaluating one model several times."""

from collections.abc import Mapping
from typing import Any

from unmask.evaluation.audit.phases import make_audit_spec
from unmask.evaluation.named_attack import make_attack_spec
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner
from unmask.models.isolation import Model


class Evaluator(AttackRunner):
    """Adds the named attacks and the audit to `predict` and `verify`.

    A job uses the base class with one spec, so that its key covers only the code that it runs.
    """

    def run_attack(
        self,
        name: str,
        images: Any,
        labels: Any,
        options: Mapping[str, Any] | None = None,
        *,
        eot: int | None = None,
        bare: Model | None = None,
    ) -> Result:
        """Run the attack `name`. See `unmask.attack` for the arguments."""
        spec = make_attack_spec(name, options or {}, eot, bare)
        return self.evaluate_tensors(spec, images, labels)

    def run_audit(self, images: Any, labels: Any, **options: Any) -> Result:
        """Run the audit, with the `options` of `make_audit_spec`."""
        return self.evaluate_tensors(make_audit_spec(**options), images, labels)
