"""Compare the audit with pyautoattack's standard version, on the models of `claim`."""

from functools import partial

import unmask
from benchmarks.gpu.claim import EPS, load_or_train_models
from benchmarks.gpu.resumable_run import ResumableRun
from unmask.attacks.autoattack import create_official_autoattack
from unmask.attacks.threat_model import ThreatModel

# A shard is one batch. At AutoAttack's default batch size of 250, Python overhead dominates.
SHARD_SIZE = 1000


def measure_audit(run, model, images, labels):
    """Return the number of robust images and the duration in seconds."""
    result, seconds = run.measure_wall_time(partial(unmask.audit, model, images, labels, EPS))
    return int(result.robust.sum()), seconds


def measure_autoattack(run, model, images, labels):
    """Return the number of robust images and the duration in seconds."""
    attack = create_official_autoattack(model, ThreatModel(EPS), "standard", device=run.device)
    evaluate = partial(attack.run_standard_evaluation, images, labels, batch_size=SHARD_SIZE)
    (_, predictions), seconds = run.measure_wall_time(evaluate)
    return int((predictions == labels).sum()), seconds


def main():
    run = ResumableRun(__doc__)
    surrogate, defenses = load_or_train_models(run)
    images, labels = run.load_test_set()
    print(unmask.audit(surrogate, images, labels, EPS).execution)  # also loads the kernels
    models = {"trades": surrogate, **defenses}
    shards = list(zip(images.split(SHARD_SIZE), labels.split(SHARD_SIZE), strict=True))
    for name, model in models.items():
        audit_count, audit_seconds = run.load_or_measure(
            f"audit {name}", partial(measure_audit, run, model, images, labels)
        )
        autoattack_count, autoattack_seconds = 0, 0
        for index, shard in enumerate(shards):
            robust_count, seconds = run.load_or_measure(
                f"autoattack {name} {index}", partial(measure_autoattack, run, model, *shard)
            )
            autoattack_count += robust_count
            autoattack_seconds += seconds
        print(
            f"{name}: audit {audit_count} robust in {audit_seconds:.1f} s, "
            f"AutoAttack {autoattack_count} robust in {autoattack_seconds:.1f} s: "
            f"{autoattack_seconds / audit_seconds:.1f}×",
            flush=True,
        )


if __name__ == "__main__":
    main()
