"""The binarization test of Zimmermann, Brendel, Tramèr and Carlini (2022).

It keeps a model's preprocessing, features and post-processing, and refits its last layer around
each image so that one known point of the perturbation set is misclassified. An attack that does
not find an adversarial example there is too weak for this model.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count as count_from

import torch
from torch import Tensor

from unmask import registry
from unmask.attacks import autoattack
from unmask.attacks.threat_model import ThreatModel
from unmask.diagnostics.context import DiagnosticContext, make_random_search_spec
from unmask.diagnostics.result import TableRow
from unmask.epsilon import parse_norm
from unmask.errors import InputError, UnmaskError
from unmask.evaluation.audit.phases import make_audit_spec
from unmask.models.adapter.internals import get_class_counts
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.adapter.probing import adapt_model_on_device
from unmask.models.adapter.sampling import select_evenly
from unmask.models.binarized import BinarizedModel, BinaryReadout, fit_readout
from unmask.models.heads import InterceptHeads
from unmask.models.isolation import Model

INNER_POINT_COUNT = 998  # per image, in addition to the clean image
INNER_SCALE = 0.95  # of eps
RANDOM_QUERY_COUNT = 400


@dataclass(frozen=True)
class _Task:
    """One image, with a readout for each head of the model and of the surrogate."""

    image: Tensor
    planted: Tensor
    readouts: list[list[BinaryReadout]]


def run_binarization_test(
    context: DiagnosticContext,
    *,
    attacks: Sequence[str] = ("pgd", "g-pga", "autoattack", "audit"),
    count: int = 100,
    hardness: float = 0.999,
) -> list[TableRow]:
    """Return each attack's success rate on images that are known to have an adversarial example.

    Guided attacks run only if there is a surrogate, which is refitted to the same points.

    Args:
        context: The model and images.
        attacks: The names of built-in attacks, or "audit".
        count: The number of images.
        hardness: The position of the decision boundary, from the closest of the points that keep
            their class (0) to the planted example (1).
    """
    registry.validate_timed_attacks(attacks)
    if not 0 < hardness < 1:
        raise InputError(f"hardness {hardness} must lie between 0 and 1")
    guided = {
        name for name in attacks if name != "audit" and registry.ATTACKS[name].needs_surrogate
    }
    attacks = [name for name in attacks if context.surrogates or name not in guided]
    models = [context.evaluator.model]
    if guided.intersection(attacks):
        models.append(context.surrogates[context.first_surrogate_name])
    threat = ThreatModel(context.eps, parse_norm(context.evaluator.norm))
    tasks, class_counts = _create_tasks(context, models, threat, count, hardness)
    success_counts: Counter[str] = Counter()
    valid_count = 0
    with warnings.catch_warnings(action="ignore"):  # the binarized model has only two classes
        for group in _group_disjoint(tasks, threat):
            binarized = _create_binarized_context(context, models, group, threat, class_counts)
            is_valid, allows_autoattack = _verify_planted(binarized, group)
            if is_valid.any():
                binarized.images = binarized.images[is_valid]
                binarized.labels = binarized.labels[is_valid]
                valid_count += len(binarized.images)
                for name, success_count in _run_attacks(binarized, attacks, allows_autoattack):
                    success_counts[name] += success_count
    if not valid_count:
        raise UnmaskError(
            f"binarization planted no adversarial example at eps {context.eps:g}: the features do "
            f"not separate it, or noise or a detector overrides it; lower hardness {hardness}"
        )
    return [
        {"attack": name, "images": valid_count, "success_rate": success_count / valid_count}
        for name, success_count in success_counts.items()
    ]


def _create_tasks(
    context: DiagnosticContext,
    models: Sequence[Model],
    threat: ThreatModel,
    image_count: int,
    hardness: float,
) -> tuple[list[_Task], set[int]]:
    """Return the tasks whose features are separable, and the sizes that a head may have."""
    images = select_evenly(context.images, image_count).to("cpu", torch.float32)
    class_counts: set[int] = set()
    inner_threat = threat.scaled(INNER_SCALE)
    readouts: list[list[list[BinaryReadout] | None]] = []
    for model in models:
        readouts.append([])
        generator = torch.Generator().manual_seed(context.evaluator.seed)
        planted = []
        with adapt_model_on_device(model, images, context.evaluator.seed) as adapter:
            if not class_counts:
                class_counts = get_class_counts(adapter, context.evaluator.reject_class)
            for image in images.split(1):
                copies = image.expand(INNER_POINT_COUNT // 2, -1, -1, -1)
                # Without extreme inner points, most random extreme points would be adversarial.
                inner = [
                    inner_threat.random_point(copies, generator),
                    inner_threat.random_extreme(copies, generator),
                ]
                planted.append(threat.random_extreme(image, generator))
                points = torch.cat([image, *inner, planted[-1]]).to(adapter.device)
                readouts[-1].append(_fit_heads(adapter, points, class_counts, hardness))
    tasks = [
        _Task(image, example[0], list(fitted))
        for image, example, *fitted in zip(images, planted, *readouts, strict=True)
        if all(fitted)
    ]
    return tasks, class_counts


def _fit_heads(
    adapter: ModelAdapter, points: Tensor, class_counts: set[int], hardness: float
) -> list[BinaryReadout] | None:
    def read_heads(batch: slice) -> tuple[Tensor, ...]:
        recorded: list[Tensor] = []

        def record_head(_: int, features: Tensor, logits: Tensor) -> Tensor:
            recorded.extend([features.clone(), logits.clone()])
            return logits

        with InterceptHeads(class_counts, len(points[batch]), record_head):
            adapter.compute_outputs(points[batch])
        return tuple(recorded)

    recorded = adapter.map_batches(len(points), read_heads)
    if not recorded:
        raise InputError(
            "binarization needs a model whose logits come from an nn.Linear or nn.Conv2d that it "
            "calls from Python, on the whole batch"
        )
    pairs = zip(recorded[::2], recorded[1::2], strict=True)
    readouts = [fit_readout(features, logits[0], hardness) for features, logits in pairs]
    return [readout for readout in readouts if readout] if all(readouts) else None


def _group_disjoint(tasks: Sequence[_Task], threat: ThreatModel) -> list[list[_Task]]:
    """Partition the tasks so that no two perturbation sets in a group overlap."""
    groups: list[list[_Task]] = []
    for task in tasks:
        for group in groups:
            others = torch.stack([other.image for other in group])
            if not threat.scaled(2).contains(others, task.image.expand_as(others)).any():
                group.append(task)
                break
        else:
            groups.append([task])
    return groups


def _create_binarized_context(
    context: DiagnosticContext,
    models: Sequence[Model],
    tasks: Sequence[_Task],
    threat: ThreatModel,
    class_counts: set[int],
) -> DiagnosticContext:
    real_classes = (index for index in count_from() if index != context.evaluator.reject_class)
    classes = next(real_classes), next(real_classes)
    device = tasks[0].readouts[0][0].weight.device
    images = torch.stack([task.image for task in tasks])
    order = threat.order
    model, *surrogates = (
        BinarizedModel(
            model,
            [task.readouts[index] for task in tasks],
            images.to(device),
            order,
            class_counts,
            classes,
        )
        for index, model in enumerate(models)
    )
    labels = torch.full((len(images),), classes[0])
    evaluator = replace(context.evaluator, model=model, device=device)
    return DiagnosticContext(
        evaluator, images, labels, {"binarized": surrogates[0]} if surrogates else {}
    )


def _verify_planted(context: DiagnosticContext, tasks: Sequence[_Task]) -> tuple[Tensor, bool]:
    """Check the planted examples on the binarized model.

    Returns:
        A mask of the tasks whose clean image is classified correctly and whose planted example is
        not, and whether AutoAttack supports the model.
    """
    planted = torch.stack([task.planted for task in tasks])
    result = context.evaluator.verify(context.images, context.labels, planted)
    unsupported_reason = autoattack.get_unsupported_reason(*context.evaluator.probe(context.images))
    return torch.tensor(result.clean_right) & ~result.robust, unsupported_reason is None


def _run_attacks(
    context: DiagnosticContext, attacks: Sequence[str], allows_autoattack: bool
) -> Iterator[tuple[str, int]]:
    """Yield the name and success count of random search and of each of `attacks`."""
    result = context.run_spec(make_random_search_spec(RANDOM_QUERY_COUNT))
    yield "random", int((~result.robust).sum())
    for name in attacks:
        if name == "autoattack" and not allows_autoattack:
            name = "aa-standard"  # the same attacks, in the implementation that supports any model
        # The surrogate is fitted to the planted example, so the audit runs without it.
        result = (
            context.run_spec(make_audit_spec()) if name == "audit" else context.run_attack(name)
        )
        yield name, int((~result.robust).sum())
