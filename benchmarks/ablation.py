"""Remove or reduce each of the audit's strategies and constants, and measure what that changes.

    python -m benchmarks.ablation {models,defenses} [VARIANT ...]

A row has the change in robust samples against the default, where more means a weaker audit, and
the passes as a fraction of the default's. The rows `seed N` show the variation by chance.
"""

import argparse
import math
import warnings
from dataclasses import dataclass

import torch

from benchmarks.defenses import DEFENSES
from benchmarks.defenses.networks import load_mnist
from benchmarks.zoo import TINY, TINY_ATTACKABLE_INDICES, ZOO
from unmask.evaluation.audit.config import AuditConfig, Budget
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.strategy_names import StrategyName

DEFAULT = AuditConfig()
DEFENSE_IMAGE_COUNT = 200
SOLVER_REPEAT_COUNT = 3  # of the 20 images of `benchmarks.solver`, each time with another seed
MODEL_GROUPS = {
    "unmasked": [
        "mnist_convex_certified", "cifar10_resnet4b_pgd", "cifar100_smallcnn_madry",
        "cifar10_smallcnn_madry", "mnist_mlp_madry",
    ],
    "masked": [
        "mnist_fast_fgsm", "mnist_smallcnn_maskat", "mnist_smallcnn_trades", "mnist_mlp_maskat",
        "mnist_fast_fgsm_l2",
    ],
    "solver": ["solver"] * SOLVER_REPEAT_COUNT,
}  # fmt: skip
DEFENSE_GROUPS = {
    "ensembles": ["vote-hard", "vote-stacked", "mixture-robust-majority"],
    "gates": ["gate-confidence", "gate-learned", "detector-learned", "detector-squeezing"],
    "others": ["k-winners", "mean-sparse", "purify-bit-depth"],
}


def change_threshold(name, **changes):
    return {name: getattr(DEFAULT, name)._replace(**changes)}


def disable_strategy(name):
    return {"disabled_strategies": (name,)}


MODEL_VARIANTS = {
    "no target screening": disable_strategy(StrategyName.TARGET_SCREENING),
    "no refinement": disable_strategy(StrategyName.REFINEMENT),
    "no restarts": disable_strategy(StrategyName.RESTARTS),
    "no square": disable_strategy(StrategyName.SQUARE),
    "no smoothing": dict.fromkeys(
        (
            "refinement_smoothing",
            "restart_smoothing",
            "coarse_last_smoothing",
            "fine_last_smoothing",
        ),
        1e-6,
    ),
    "no initial momentum": {"coarse_momentum": 0},
    "no sample scales": {"sample_scale_ratio": math.inf},
    "no screening priority": {"screening_priority_ratio": math.inf},
    "no screening tolerance": {"screening_tolerance": 0},
    "no refinement coupling": change_threshold("refinement_threshold", restart_weight=0),
    "no restart persistence": change_threshold("restart_threshold", persistence=0),
    "no restart coupling": {"refinement_excess_weight": 0},
    "no square coupling": change_threshold("square_threshold", restart_weight=0),
    "no safety factor": {"safety_factor": 1},
    "no random logit weights": {"diversified_weight_norm": 0},
    "no random refinement scale": {"min_refinement_scale": 1},
    "no random restart scale": {"min_restart_scale": 1},
    "no fine last step": {"fine_last_step_size": DEFAULT.coarse_last_step_size},
    "no fine last smoothing": {"fine_last_smoothing": DEFAULT.coarse_last_smoothing},
    "one target class": {"targets_per_attempt": 1},
    "one restart": {"restart_count": Budget(1, 1)},
    "half the levels": {"max_levels": 5},
    "half the coarse steps": {"coarse_steps": 6},
    "half the fine steps": {"fine_steps": 12},
    "half the first step": {"first_step_size": 1},
    "a quarter of the queries": {"square_queries": Budget(24, 128)},
    "a quarter of the price": {"max_passes_per_success": 1000},
}
DEFENSE_VARIANTS = {
    "no standard gradient": disable_strategy(StrategyName.STANDARD_GRADIENT),
    "no reject bypass": disable_strategy(StrategyName.REJECT_BYPASS),
    "no discontinuity restarts": {"discontinuity_passes": 0},
    "no single members": {"internal_max_single_members": 0},
    "no gate objectives": {"internal_max_gate_objectives": 0},
    "no internal momentum": {"internal_momentum": 0},
    "one internal round": {"internal_step_counts": (16,)},
}


@dataclass
class Case:
    model: object
    images: torch.Tensor
    labels: torch.Tensor
    options: dict


def load_model_case(name):
    if name == "solver":
        data = (tensor[TINY_ATTACKABLE_INDICES] for tensor in TINY.load_test_set(10_000))
        return Case(TINY.load_model(), *data, {"eps": TINY.eps})
    entry = ZOO[name]
    return Case(entry.load_model(), *entry.load_test_set(), {"eps": entry.eps, "norm": entry.norm})


def load_defense_case(name):
    defense = DEFENSES[name]()
    options = {"eps": defense.eps, "reject_class": defense.reject_class}
    return Case(defense.model, *load_mnist("test", DEFENSE_IMAGE_COUNT), options)


def measure_group(cases, overrides, seed=0):
    """Return the total robust count and the total passes."""
    robust_count = pass_count = 0
    for index, case in enumerate(cases):
        evaluator = Evaluator(model=case.model, seed=seed * len(cases) + index, **case.options)
        result = evaluator.run_audit(case.images, case.labels, config=AuditConfig(**overrides))
        robust_count += int(result.robust.sum())
        pass_count += result.tally.forward_passes + result.tally.backward_passes
    return robust_count, pass_count


SUITES = {
    "models": (MODEL_GROUPS, load_model_case, MODEL_VARIANTS),
    "defenses": (DEFENSE_GROUPS, load_defense_case, DEFENSE_VARIANTS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("variants", nargs="*", metavar="VARIANT")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    names_by_group, load_case, variants = SUITES[args.suite]
    groups = [list(map(load_case, names)) for names in names_by_group.values()]
    runs = {f"seed {seed}": ({}, seed) for seed in (1, 2)}
    runs |= {name: (overrides, 0) for name, overrides in variants.items()}
    baselines = [measure_group(cases, {}) for cases in groups]
    print(f"| Variant | {' | '.join(names_by_group)} |\n{'|---' * (1 + len(groups))}|")
    print(f"| default | {' | '.join(f'{count:,}; {passes:,}' for count, passes in baselines)} |")
    for name in args.variants or runs:
        cells = []
        for cases, (baseline_count, baseline_passes) in zip(groups, baselines, strict=True):
            robust_count, pass_count = measure_group(cases, *runs[name])
            cells.append(f"{robust_count - baseline_count:+d}; {pass_count / baseline_passes:.0%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
