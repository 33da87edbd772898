"""The dustbin VGG-16 of Abbasi et al. on CIFAR-10, beside its published row and the audit."""

from dataclasses import replace
from functools import partial

import unmask
from benchmarks.gpu.resumable_run import ResumableRun
from unmask.data.splits import load_outlier_splits
from unmask.data.tensors import to_tensors
from unmask.defenses.dustbin_data import find_cross_class_neighbors, interpolate_images
from unmask.defenses.recipes.dustbin import dustbin
from unmask.defenses.recipes.natural import natural
from unmask.models.checkpoint import ModelConfig
from unmask.training.trainer import Training

EPS = 0.03
PUBLISHED = {
    "clean accuracy": 86.65,
    "clean rejection": 8.74,
    "outliers: cifar100 rejection": 96.21,
    "FGS accuracy": 29.50,
    "FGS rejection": 45.11,
    "I-FGS error": 24.96,
    "T-FGS error": 24.32,
    "DeepFool error": 16.93,
}


def judged(model, naive, outliers, images, labels):
    given = {"model": model, "images": images, "labels": labels, "eps": EPS, "reject_class": -1}
    outlying = unmask.diagnose("outliers", **given, outliers={"cifar100": outliers})
    attacked = unmask.diagnose("black-box", **given, surrogates={"naive": naive}, cw_images=0)
    return {
        f"{row['input']} {column}": row[column]
        for row in outlying.rows + attacked.rows
        for column in ("accuracy", "rejection", "error")
        if column in row
    }


def main():
    sitting = ResumableRun(__doc__, "vgg16")
    options, data = sitting.options, sitting.images("cifar10", "train")
    extra = len(data) * 3 // 10
    outliers = load_outlier_splits(
        str(options.data / "cifar100"),
        (32, 32, 3),
        {"train": set(), "test": set()},
        drop=["cifar100-like-cifar10"],
        train=extra,
        test=options.images,
    )
    blueprint = ModelConfig(options.architecture, (3, 32, 32), data.classes)
    settings = Training(options.epochs, 128, "sgd", 0.1, 5e-4, "steps", augment="crop-flip")
    naive = sitting.trained("naive", blueprint, natural(), data, settings, 1)
    blends = interpolate_images(*find_cross_class_neighbors(naive, data, extra, 0, sitting.device))
    recipe = dustbin(outliers["train"].images, blends)
    model = sitting.trained("dustbin", replace(blueprint, rejects=True), recipe, data, settings)
    unseen = to_tensors(outliers["test"], sitting.device)[0]
    found = sitting.measured("dustbin", partial(judged, model, naive, unseen, *sitting.test_set()))
    for name, share in found.items():
        print(
            f"{name}: {share:.2%}", f"(published {PUBLISHED[name]}%)" if name in PUBLISHED else ""
        )


if __name__ == "__main__":
    main()
