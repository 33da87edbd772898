"""Church-window plots (Warde-Farley and Goodfellow 2016): the answers on a plane through an image.

One axis is the naive network's adversarial step, the other a random orthogonal one of the same
length. DeepFool's step is too short to show another network's boundary, so it is stretched to the
length of a step to the edge of the ball.

Where outliers and black-box examples land among the clean images' convolutional features.
"""

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.tensors import to_nchw_float
from unmask.defenses.dustbin_data import find_nearest_neighbors
from unmask.diagnostics.context import DiagnosticContext, compute_outcome_rates
from unmask.diagnostics.example_generation import ExampleGenerator
from unmask.diagnostics.result import (
    DUSTBIN,
    TRUE_CLASS,
    WRONG_CLASS,
    Examples,
    SubplotData,
    TableRow,
    format_outlier_label,
)
from unmask.epsilon import compute_per_pixel_epsilon, parse_norm
from unmask.errors import InputError
from unmask.models.features import extract_features

DRAWS, SHOWN, SIDE, REACH = 4, 2, 41, 2.0
CANDIDATES = 8  # images attacked for each that is wanted, since FGS may fail


def church_windows(study: DiagnosticContext, *, count: int = 4) -> list[TableRow]:
    """The table gives the share of the planes that each outcome takes, over `count` images."""
    attacker, rows = ExampleGenerator(study, CANDIDATES * count), []
    shape = study.images.shape[1:]
    length = (
        compute_per_pixel_epsilon(study.eps, parse_norm(study.evaluator.norm), shape)
        * shape.numel() ** 0.5
    )
    for name, examples in (
        ("FGS", attacker.generate_fgs()),
        ("DeepFool", attacker.generate_deepfool()),
    ):
        rng, planes = np.random.default_rng(study.evaluator.seed), []
        for number, (row, point) in enumerate(list(zip(*examples, strict=True))[:count]):
            image = study.images[row].permute(1, 2, 0).float().cpu().numpy()
            step = point - image
            step *= 1 if name == "FGS" else length / np.linalg.norm(step)
            for _ in range(DRAWS):
                points = create_plane_grid(image, step, rng.normal(size=image.shape))
                planes.append(study.classify_examples(Examples(np.full(len(points), row), points)))
                masks = planes[-1].reshape(-1, SIDE, SIDE)
                regions = dict(zip((TRUE_CLASS, DUSTBIN, WRONG_CLASS), masks, strict=True))
                axes = f"{name} direction", "random direction"
                if number < SHOWN:
                    study.subplots.append(
                        SubplotData(f"image {row}", regions, (-REACH, REACH), axes)
                    )
        if planes:
            rows.append(
                {"input": f"{name} plane"} | compute_outcome_rates(np.concatenate(planes, 1))
            )
    return rows


def create_plane_grid(image: np.ndarray, step: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Row by row; `step` runs along each row."""
    across = noise - step * np.vdot(noise, step) / np.vdot(step, step)
    across *= np.linalg.norm(step) / np.linalg.norm(across)
    ticks = np.linspace(-REACH, REACH, SIDE, dtype=np.float32)[:, None, None, None]
    points: np.ndarray = (image + ticks * step) + (ticks * across.astype(np.float32))[:, None]
    return points.reshape(-1, *image.shape).clip(0, 1)


COMPONENTS = 3


def feature_space(study: DiagnosticContext) -> list[TableRow]:
    """All are projected on the clean features' first three principal components. A point
    overlaps if a clean one is as near to it there as to 95% of the clean ones."""
    model, count = study.evaluator.model, len(study.images)
    if not isinstance(model, nn.Module) or count <= COMPONENTS:
        raise InputError("feature-space needs an nn.Module and at least four images")
    attacker = ExampleGenerator(study, count)
    attacked = {"FGS": attacker.generate_fgs(), "T-FGS": attacker.generate_t_fgs()}
    sets = {format_outlier_label(name): images[:count] for name, images in study.outliers.items()}
    for name, examples in attacked.items():
        if len(examples.sample_indices):
            study.classify_examples(examples)  # any that fool the model count against it
            sets[name] = to_nchw_float(torch.as_tensor(examples.pixels))
    features = extract_features(model, study.images)[1].cpu().double()
    mean = features.mean(0)
    axes = torch.linalg.svd(features - mean, full_matrices=False).Vh[:COMPONENTS].T
    clean, everyone = (features - mean) @ axes, torch.arange(count)
    neighbours = find_nearest_neighbors(clean, everyone, lambda block: block[:, None] == everyone)
    reach, rows = (clean - clean[neighbours]).norm(dim=1).quantile(0.95), []
    for name, images in sets.items():
        points = (extract_features(model, images)[1].cpu().double() - mean) @ axes
        overlap = float((_gaps(points, clean) <= reach).double().mean())
        rows.append({"input": name, "overlap": overlap})
        shown = {"clean": clean.numpy(), name: points.numpy()}
        study.subplots.append(SubplotData(f"{name}: {overlap:.0%} overlap", points=shown))
    return rows


def _gaps(points: Tensor, clean: Tensor) -> Tensor:
    return torch.cat([torch.cdist(block, clean).amin(1) for block in points.split(256)])
