"""The central claim of Naseer et al.: with label smoothing, Mask-AT resists PGD but not G-PGA.

Published accuracy under PGD-20, for eta 6: about 75% at delta 0.75, and 0% at delta 0.
"""

from functools import partial

import torch

import unmask
from benchmarks.gpu.resumable_run import ResumableRun
from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipes.feature_scattering import feature_scattering
from unmask.defenses.recipes.mask_at import mask_at
from unmask.defenses.recipes.trades import trades
from unmask.models.checkpoint import ModelConfig
from unmask.training.trainer import Training

EPS = 8 / 255
ATTACKS = (("pgd", 20), ("cw", 20), ("g-pga", 10), ("g-pga", 20), ("g-pga", 50))


def load_or_train_models(run):
    """Return the surrogate, and the defenses by name: Feature Scattering, and Mask-AT by delta."""
    dataset = run.load_dataset("cifar10", "train")
    epochs = run.options.epochs
    model_config = ModelConfig(run.options.architecture, (3, 32, 32), dataset.classes)
    threat = ThreatModel(EPS)
    create_config = partial(
        Training, optimizer="sgd", lr=0.1, weight_decay=2e-4, augment="crop-flip"
    )
    mask_at_config = create_config(epochs, batch_size=60, schedule="steps", drops=(0.6, 0.9))
    defenses = {
        f"mask-at delta {delta}": run.load_or_train(
            f"mask-at-{delta}", model_config, mask_at(threat, delta=delta), dataset, mask_at_config
        )
        for delta in (0.75, 0.0)
    }
    defenses["feature-scattering"] = run.load_or_train(
        "feature-scattering", model_config, feature_scattering(threat), dataset, mask_at_config
    )
    # Fewer epochs, because a TRADES step costs more.
    trades_config = create_config(max(1, epochs // 8), batch_size=128, schedule="one-cycle")
    surrogate = run.load_or_train(
        "trades", model_config, trades(threat, beta=1), dataset, trades_config, seed=1
    )
    return surrogate, defenses


def evaluate_model(model, surrogate, images, labels):
    arguments = (model, images, labels, EPS)
    audit_result = unmask.audit(*arguments)
    attack_results = {
        f"{name}-{steps}": unmask.attack(name, *arguments, surrogate=surrogate, steps=steps)
        for name, steps in ATTACKS
    }
    g_pga_masks = [
        result.robust for name, result in attack_results.items() if name.startswith("g-pga")
    ]
    is_missed_by_audit = audit_result.robust & ~torch.stack(g_pga_masks).all(0)
    return {
        "clean": audit_result.clean_accuracy,
        **{name: result.robust_accuracy for name, result in attack_results.items()},
        "audit": audit_result.robust_accuracy,
        "broken by G-PGA alone": is_missed_by_audit.float().mean().item(),
    }


def main():
    run = ResumableRun(__doc__)
    surrogate, defenses = load_or_train_models(run)
    for defense, model in defenses.items():
        evaluate = partial(evaluate_model, model, surrogate, *run.load_test_set())
        metrics = run.load_or_measure(f"claim {defense}", evaluate)
        cells = [f"{name} {value:.1%}" for name, value in metrics.items()]
        print(f"{defense}: {', '.join(cells)}")
        if min(metrics[f"{name}-{steps}"] for name, steps in ATTACKS) < metrics["audit"]:
            print("An attack reached a lower accuracy than the audit, which is a bug in the audit.")


if __name__ == "__main__":
    main()
