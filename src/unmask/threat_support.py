"""Which built-in attacks and recipes support which threat models. Needs no PyTorch.

The audit supports all of them. So does a custom attack, whose candidates are verified as usual.
"""

from unmask.errors import InputError

RANDOM_TARGETS = "random"

# They end on the decision boundary, by projections that are specific to the plain ℓ∞ and ℓ2 balls.
_MINIMUM_NORM_ATTACKS = frozenset(
    {"deepfool", "cw-l2", "fab", "fab-t", "guided-fab"}
    | {"aa-standard", "aa-plus", "aa-march-2020", "aa-cheap", "aa-guided"}
)
# Their ℓ1 versions are different algorithms, or do not exist.
_DENSE_ATTACKS = frozenset(
    {"apgd-ce", "apgd-dlr", "apgd-t", "aa-rand", "guided-apgd-ce", "guided-apgd-dlr", "cr"}
)
# Their noise and their single step are dense, whereas the worst ℓ1 perturbations are sparse.
_SINGLE_STEP_RECIPES = frozenset(
    {"fgsm-at", "noisy-fgsm", "gce-fgsm", "mask-at", "feature-scattering", "nuat"}
)


def list_unsupported_settings(
    name: str,
    norm: str,
    *,
    has_targets: bool = False,
    has_mask: bool = False,
    quantize: bool = False,
) -> list[str]:
    """Return the settings of a threat model that the attack `name` does not implement."""
    is_minimum_norm, is_official = name in _MINIMUM_NORM_ATTACKS, name == "autoattack"
    is_unsupported = {
        "norm l1": norm == "l1" and (is_minimum_norm or name in _DENSE_ATTACKS),
        "targets": has_targets and is_official,
        "a mask": has_mask and (is_minimum_norm or is_official),
        "quantize": quantize and (is_minimum_norm or is_official),
    }
    return [setting for setting, applies in is_unsupported.items() if applies]


def validate_attack_support(name: str, norm: str, **settings: bool) -> None:
    """Raise an `InputError` if `list_unsupported_settings` is not empty."""
    if unsupported := list_unsupported_settings(name, norm, **settings):
        raise InputError(
            f"the attack '{name}' does not support {' or '.join(unsupported)}; "
            "use the audit, or the attack pgd, cw or square"
        )


def validate_recipe_norm(name: str, norm: str) -> None:
    if norm == "l1" and name in _SINGLE_STEP_RECIPES:
        raise InputError(
            f"the single-step recipe '{name}' cannot train in norm l1; use madry or trades, or "
            "train in another norm and evaluate in l1"
        )


def validate_diagnostic_norm(norm: str) -> None:
    if norm == "l1":
        raise InputError("the diagnostics do not support norm l1; use linf or l2")
