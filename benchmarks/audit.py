"""Compare the audit with AutoAttack and CR Attack by robust image count, passes and time.

    python -m benchmarks.audit [MODEL ...] [--side-by-side] [--seed N]

AutoAttack's results and cost are read from benchmarks/references. With --side-by-side it is rerun
on this machine, which a valid comparison of times requires.
"""

import argparse
from dataclasses import dataclass
from functools import partial

import torch

import unmask
from benchmarks.cost_meter import Cost, measure_cost
from benchmarks.reference import load_reference_result
from benchmarks.zoo import ZOO, ZooEntry


@dataclass
class Measurement:
    robust_count: int
    cost: Cost


@dataclass
class ModelComparison:
    name: str
    group: str
    pgd_robust_count: int
    audit: Measurement
    cr: Measurement
    autoattack: Measurement
    masking_suspected: bool


def select_group(entry: ZooEntry, pgd_gap: float, square_gap: float) -> str:
    """Classify a model by two gaps in percentage points.

    Args:
        entry: The model.
        pgd_gap: The accuracy under PGD minus the accuracy under AutoAttack.
        square_gap: The accuracy that AutoAttack's Square stage removes.
    """
    if not entry.is_defended:
        return "undefended"
    if pgd_gap >= 8 or square_gap > 1:
        group = "masked"
    elif pgd_gap <= 3 and square_gap == 0:
        group = "unmasked"
    else:
        group = "intermediate"
    # Other norms and image counts are not comparable, so they are excluded from the group's total.
    if entry.norm == "l2":
        return f"{group}, l2"
    if entry.image_count != 1000:
        return f"{group}, {entry.image_count} images"
    return group


def compare_attacks(name: str, seed: int, side_by_side: bool) -> ModelComparison:
    entry = ZOO[name]
    model = entry.load_model()
    images, labels = entry.load_test_set()
    arguments = {
        "images": images,
        "labels": labels,
        "eps": entry.eps,
        "norm": entry.norm,
        "seed": seed,
    }
    pgd_robust_count = int(unmask.attack("pgd", model, **arguments).robust.sum())
    audit_result, audit_cost = measure_cost(model, partial(unmask.audit, **arguments))
    cr_result, cr_cost = measure_cost(model, partial(unmask.attack, "cr", **arguments))
    reference = load_reference_result(name, recompute=side_by_side)
    reference_count = reference["robust"].count("1")
    count_before_square = reference["left_after"].get("fab-t", reference_count)
    pgd_gap = 100 * (pgd_robust_count - reference_count) / len(images)
    square_gap = 100 * (count_before_square - reference_count) / len(images)
    return ModelComparison(
        name=f"{name} †" if entry.is_held_out else name,
        group=select_group(entry, pgd_gap, square_gap),
        pgd_robust_count=pgd_robust_count,
        audit=Measurement(int(audit_result.robust.sum()), audit_cost),
        cr=Measurement(int(cr_result.robust.sum()), cr_cost),
        autoattack=Measurement(reference_count, Cost(**reference["cost"])),
        masking_suspected=audit_result.masking_suspected,
    )


def sum_measurements(measurements: list[Measurement]) -> Measurement:
    costs = [measurement.cost for measurement in measurements]
    total_cost = Cost(
        forward=sum(cost.forward for cost in costs),
        backward=sum(cost.backward for cost in costs),
        seconds=sum(cost.seconds for cost in costs),
        cpu_seconds=sum(cost.cpu_seconds for cost in costs),
    )
    return Measurement(sum(measurement.robust_count for measurement in measurements), total_cost)


def format_row(name: str, comparisons: list[ModelComparison], side_by_side: bool) -> str:
    """Format the sum of `comparisons` as a Markdown table row."""
    audit = sum_measurements([comparison.audit for comparison in comparisons])
    cr = sum_measurements([comparison.cr for comparison in comparisons])
    autoattack = sum_measurements([comparison.autoattack for comparison in comparisons])
    cells = [
        name,
        comparisons[0].group,
        f"{sum(comparison.pgd_robust_count for comparison in comparisons):,}",
        *(f"{total.robust_count:,}" for total in (cr, autoattack, audit)),
        f"{sum(comparison.masking_suspected for comparison in comparisons)}/{len(comparisons)}",
        f"{audit.cost.passes:,}",
        *(f"{total.cost.passes / audit.cost.passes:.1f}×" for total in (cr, autoattack)),
    ]
    if side_by_side:
        seconds, baseline_seconds = audit.cost.seconds, autoattack.cost.seconds
        speedup = baseline_seconds / seconds
        cells.append(f"{seconds:.1f} s against {baseline_seconds:.0f} s: {speedup:.0f}×")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO), metavar="MODEL")
    parser.add_argument("--side-by-side", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    headers = ["Model", "Group", "PGD-20", "CR", "AutoAttack", "Audit", "Flagged"]
    headers += ["Audit's passes", "Fewer than CR", "Fewer than AutoAttack"]
    if args.side_by_side:
        headers.append("Time")
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    groups: dict[str, list[ModelComparison]] = {}
    for name in args.models:
        comparison = compare_attacks(name, args.seed, args.side_by_side)
        groups.setdefault(comparison.group, []).append(comparison)
        print(format_row(comparison.name, [comparison], args.side_by_side), flush=True)
    for comparisons in groups.values():
        if len(comparisons) > 1:
            print(format_row("**total**", comparisons, args.side_by_side))


if __name__ == "__main__":
    main()
