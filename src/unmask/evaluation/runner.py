"""Run an attack on a model, one chunk of the images at a time, and collect the metrics."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from unmask.attacks.criterion import Criterion
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import ThreatModel
from unmask.attacks.verification import ERROR_RATE_VOTE, describe_protocol, verify_errors
from unmask.data.checksums import compute_image_checksums
from unmask.data.tensors import validate_images, validate_labels
from unmask.epsilon import parse_epsilon, parse_norm
from unmask.evaluation.acceleration import add_accelerator, describe_execution
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec, Progress
from unmask.evaluation.input_validation import (
    Devices,
    infer_reject_class,
    select_devices,
    validate_auxiliary_model,
    validate_batch_sizes,
    validate_labels_for_model,
    validate_reject_class,
)
from unmask.evaluation.metrics import (
    CLEAN_ERROR,
    AttackStatistics,
    RobustnessMetrics,
    concatenate_metrics,
)
from unmask.evaluation.result import Result
from unmask.evaluation.threat_inputs import (
    compute_mask_digest,
    resolve_targets,
    validate_8_bit_images,
    validate_mask,
)
from unmask.models.adapter.consistency import PropertyDiscovered, select_batch_context
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.adapter.probing import adapt_model
from unmask.models.adapter.properties import ModelProperties, PassCounter
from unmask.models.isolation import Model, use_deterministic_float32
from unmask.threat_support import validate_attack_support

MAX_CHUNK_VALUES = 2**25  # pixel values
# The audit estimates its thresholds per chunk. To give a chunk of large images this many samples,
# it may have up to `MAX_CHUNK_OVERSIZE` times as many values.
PREFERRED_MIN_CHUNK_SIZE = 128
MAX_CHUNK_OVERSIZE = 4
PROBE_IMAGE_COUNT = 8

# (the indices of a chunk among all images, the chunk's adversarial examples)
ExampleSink = Callable[[slice, Tensor], object]
# The value references the model, so that its id in the key stays unique.
ProbeCache = dict[tuple[object, ...], tuple[Model, ModelProperties]]


@dataclass(frozen=True)
class AdaptedModels:
    model: ModelAdapter
    surrogate: ModelAdapter | None
    stand_in: ModelAdapter | None
    reject_class: int | None  # not negative
    context_indices: list[int]  # of the images in `model.batch_context`
    generator: torch.Generator


@dataclass(frozen=True, kw_only=True)
class AttackRunner:
    """A model and a threat model, on which attacks are run. See `unmask.audit` for the fields.

    Each model is probed once. Copies made with `dataclasses.replace` share the findings.
    """

    model: Model
    eps: float | str
    norm: str = "linf"
    targets: Any = None
    mask: Any = None
    quantize: bool = False
    surrogate: Model | None = None
    reject_class: int | None = None
    infers_reject_class: bool = True  # from the model, if `reject_class` is None
    seed: int = 0
    batch_size: int | None = None
    min_batch_size: int | None = None
    device: Devices | None = None
    on_progress: Callable[[Progress], object] | None = None  # called after every attack step
    _probe_cache: ProbeCache = field(default_factory=ProbeCache, repr=False, compare=False)

    def with_threat_model(self, metrics: RobustnessMetrics, mask: Tensor | None) -> Self:
        """Return a copy with the threat model, reject class and seed of an earlier evaluation."""
        distinct_targets = set(metrics.targets or ())
        return replace(
            self,
            eps=metrics.eps,
            norm=metrics.norm,
            targets=distinct_targets.pop() if len(distinct_targets) == 1 else metrics.targets,
            mask=mask,
            quantize=metrics.quantize,
            reject_class=metrics.reject_class,
            seed=metrics.seed,
        )

    def validate_support(self, spec: AttackSpec) -> None:
        """Raise an `InputError` if the attack does not implement the threat model."""
        validate_attack_support(
            spec.name,
            parse_norm(self.norm),
            has_targets=self.targets is not None,
            has_mask=self.mask is not None,
            quantize=self.quantize,
        )

    def probe(self, images: Tensor) -> tuple[ModelProperties, int | None]:
        """Return the model's properties on images like `images`, and its reject class."""
        with replace(self, surrogate=None)._adapt_models(images) as models:
            return models.model.properties, models.reject_class

    def predict(self, images: Any, labels: Any) -> Result:
        """Validate the inputs and classify the clean images."""
        return self.evaluate_tensors(AttackSpec(CLEAN_ERROR), images, labels)

    def verify(self, images: Any, labels: Any, candidates: Tensor) -> Result:
        """Verify one candidate for each image, as those of any attack are verified."""

        def submit_candidates(state: AttackState, chunk: slice, _: object) -> AttackMetadata:
            indices = state.survivors()
            state.evaluate_candidates(indices, candidates[chunk].to(state.images)[indices])
            return AttackMetadata()

        return self.evaluate_tensors(AttackSpec("verify", submit_candidates), images, labels)

    def evaluate_tensors(self, spec: AttackSpec, images: Any, labels: Any) -> Result:
        """Validate and attack images that are in memory, and emit the result's warnings."""
        with torch.inference_mode(False):
            images = validate_images(images)
            labels = validate_labels(labels, len(images))
            adversarial = torch.empty(images.shape, device=images.device)
            chunks = images.split(compute_chunk_size(len(images), images[0].numel()))

            def store_examples(indices: slice, examples: Tensor) -> None:
                adversarial[indices].copy_(examples)

            metrics = self.evaluate_chunks(
                spec, lambda: chunks, labels, lambda: nullcontext(store_examples)
            )
        for warning in metrics.warnings:
            warnings.warn(warning, stacklevel=4)
        return Result(**vars(metrics), adversarial=adversarial, labels=labels.clone())

    def evaluate_chunks(
        self,
        spec: AttackSpec,
        read_chunks: Callable[[], Iterable[Tensor]],
        labels: Tensor,
        open_sink: Callable[[], AbstractContextManager[ExampleSink | None]] = nullcontext,
    ) -> RobustnessMetrics:
        """Attack the chunks sequentially, so that only one has to be in memory.

        If the model turns out to be stochastic, batch-dependent or stateful, all results so far
        are discarded, and `read_chunks` and `open_sink` are called again.
        """
        self.validate_support(spec)
        if self.quantize:
            validate_8_bit_images(read_chunks())
        known_properties: set[str] = set()
        counters: list[tuple[PassCounter, list[PassCounter]]] = []
        while True:
            try:
                with open_sink() as sink:
                    chunks = iter(read_chunks())
                    metrics = self._run_attack(
                        spec, chunks, labels, sink, known_properties, counters
                    )
                break
            except PropertyDiscovered as discovery:
                known_properties.add(discovery.name)
        statistics = metrics.tally
        for passes, auxiliary_passes in counters:
            surrogate_passes = sum(counter.total for counter in auxiliary_passes)
            statistics += AttackStatistics(passes.forward, passes.backward, surrogate_passes)
        return replace(metrics, tally=statistics)

    def _run_attack(
        self,
        spec: AttackSpec,
        chunks: Iterator[Tensor],
        labels: Tensor,
        sink: ExampleSink | None,
        known_properties: set[str],
        counters: list[tuple[PassCounter, list[PassCounter]]],
    ) -> RobustnessMetrics:
        """Adapt the models, and attack every chunk.

        Appends the counters of the model and of the auxiliary models to `counters`, so that a
        discarded run's passes are counted.
        """
        first_chunk = next(chunks)
        mask = validate_mask(self.mask, len(labels), first_chunk.shape[1:])
        threat = replace(self._threat, mask=mask, quantize=bool(self.quantize))
        with self._adapt_models(first_chunk, spec, known_properties) as models:
            model, surrogate, stand_in = models.model, models.surrogate, models.stand_in
            counters.append(
                (model.passes, [adapter.passes for adapter in (surrogate, stand_in) if adapter])
            )
            validate_labels_for_model(model, labels, models.reject_class)
            targets = resolve_targets(
                self.targets, labels, model.properties.class_count, models.reject_class, self.seed
            )
            devices = select_devices(self.device, self.model, first_chunk)
            for adapter in filter(None, (model, surrogate) if spec.run else ()):
                add_accelerator(adapter, devices, spec.precisions, first_chunk, self._threat)
            chunk_metrics, start = [], 0
            for images in chain([first_chunk], chunks):
                indices = slice(start, start + len(images))
                start = indices.stop
                chunk_labels = labels[indices].to(model.device, copy=True)
                chunk_targets = None if targets is None else targets[indices].to(model.device)
                chunk_threat = threat[indices]
                if chunk_threat.mask is not None:
                    chunk_threat = replace(chunk_threat, mask=chunk_threat.mask.to(model.device))
                state = AttackState(
                    model,
                    images.to(model.device, torch.float32),
                    Criterion(chunk_labels, models.reject_class, chunk_targets),
                    chunk_threat,
                    models.generator,
                    surrogate,
                )
                if self.on_progress:
                    state.on_update = partial(self._report_progress, state, indices, len(labels))
                metadata = spec.run(state, indices, stand_in) if spec.run else AttackMetadata()
                chunk_metrics.append(self._verify_and_compute_metrics(spec.name, state, metadata))
                if sink:
                    sink(indices, state.get_adversarial_examples())
        return replace(
            concatenate_metrics(chunk_metrics),
            batch_context=models.context_indices,
            mask_digest=compute_mask_digest(mask),
        )

    def _report_progress(self, state: AttackState, chunk: slice, image_count: int) -> None:
        assert self.on_progress is not None
        remaining_count = state.attack_names.count("")
        pass_count = state.model.passes.total
        self.on_progress(
            Progress(chunk.start, image_count, pass_count, len(state.images), remaining_count)
        )

    @contextmanager
    def _adapt_models(
        self,
        images: Tensor,
        spec: AttackSpec | None = None,
        known_properties: Set[str] = frozenset(),
    ) -> Iterator[AdaptedModels]:
        """Yield adapters for the models, which are probed on `images` unless they have been."""
        validate_batch_sizes(self.batch_size, self.min_batch_size)
        device, context_indices = select_devices(self.device, self.model, images)[0], list[int]()

        def get_batch_context(model: ModelAdapter) -> Tensor:
            context_indices.extend(select_batch_context(model, images).tolist())
            return images[context_indices].to(device, torch.float32)

        with ExitStack() as stack:
            stack.enter_context(use_deterministic_float32(self.seed, device))
            generator = torch.Generator(device).manual_seed(self.seed)
            probe_images = _create_probe_images(images, self._threat, generator)
            # Equal or unperturbed images can hide batch dependence and obfuscated gradients.
            is_representative = len(images) >= PROBE_IMAGE_COUNT and self._threat.eps > 0

            def adapt(model: Model, role: str, **options: Any) -> ModelAdapter:
                key = (id(model), role, images.shape[1:], device)
                _, properties = self._probe_cache.get(key, (None, None))
                if options.get("known_properties"):
                    properties = None
                adapter = stack.enter_context(
                    adapt_model(
                        model,
                        probe_images,
                        self.batch_size,
                        role,
                        properties=properties,
                        min_batch_size=self.min_batch_size,
                        **options,
                    )
                )
                if is_representative or key in self._probe_cache:
                    self._probe_cache[key] = model, adapter.properties
                return adapter

            model = adapt(
                self.model,
                "model",
                eot_samples=spec.eot_samples if spec else None,
                known_properties=known_properties,
                get_batch_context=get_batch_context,
            )
            reject_class = self.reject_class
            if reject_class is None and self.infers_reject_class:
                reject_class = infer_reject_class(model, probe_images)
            reject_class = validate_reject_class(reject_class, model.properties.class_count)

            def adapt_auxiliary(auxiliary: Model | None, role: str) -> ModelAdapter | None:
                if auxiliary is None:
                    return None
                adapter = adapt(auxiliary, role)
                validate_auxiliary_model(adapter, model, reject_class, role)
                return adapter

            surrogate = adapt_auxiliary(self.surrogate, "surrogate")
            stand_in = adapt_auxiliary(spec.stand_in if spec else None, "stand-in")
            yield AdaptedModels(
                model, surrogate, stand_in, reject_class, context_indices, generator
            )

    @property
    def _threat(self) -> ThreatModel:
        return ThreatModel(parse_epsilon(self.eps, self.norm), parse_norm(self.norm))

    def _verify_and_compute_metrics(
        self, attack_name: str, state: AttackState, metadata: AttackMetadata
    ) -> RobustnessMetrics:
        model, criterion = state.model, state.criterion
        state.verify_candidates(attack_name, final=True)
        state.recheck_clean_logits()
        is_correct, statistics = state.predictions == criterion.labels, metadata.statistics
        if model.properties.is_stochastic and is_correct.any():
            candidates = state.best_candidates[is_correct]
            _, error_rates = verify_errors(
                model, candidates, criterion[is_correct], ERROR_RATE_VOTE
            )
            statistics += AttackStatistics(single_draw_errors=float(error_rates.sum()))
        statistics += AttackStatistics(
            infeasible_candidates=int(state.infeasible_count),
            is_random=model.properties.is_stochastic,
            is_batch_dependent=model.batch_context is not None,
            is_stateful=model.properties.is_stateful,
            is_obstructed=model.properties.has_obfuscated_gradients,
            is_black_box=model.properties.is_black_box,
        )
        has_reject_class = criterion.reject_class is not None
        return RobustnessMetrics(
            attack=attack_name,
            eps=state.threat.eps,
            norm=state.threat.norm,
            seed=self.seed,
            classes=model.properties.class_count - 1
            if has_reject_class
            else model.properties.class_count,
            reject_class=criterion.reject_class,
            clean_right=is_correct.tolist(),
            broken_by=[str(name) for name in state.attack_names],  # users see no enum members
            tally=statistics,
            clean_predictions=state.predictions.tolist(),
            protocol=describe_protocol(model),
            execution=describe_execution(model),
            thorough=metadata.thorough_description,
            true_labels=criterion.labels.tolist(),
            image_checksums=compute_image_checksums(state.images),
            targets=None if criterion.targets is None else criterion.targets.tolist(),
            quantize=state.threat.quantize,
        )


def compute_chunk_size(image_count: int, values_per_image: int) -> int:
    """Return the number of images per chunk, such that the chunks have nearly equal sizes."""
    oversized_limit = MAX_CHUNK_OVERSIZE * MAX_CHUNK_VALUES // values_per_image
    max_size = max(
        MAX_CHUNK_VALUES // values_per_image, min(PREFERRED_MIN_CHUNK_SIZE, oversized_limit), 1
    )
    chunk_count = math.ceil(image_count / max_size)
    return math.ceil(image_count / chunk_count)


def _create_probe_images(images: Tensor, threat: ThreatModel, generator: torch.Generator) -> Tensor:
    """Return images to probe the model with. Half are perturbed, which it may treat differently."""
    probe_images = images[torch.linspace(0, len(images) - 1, PROBE_IMAGE_COUNT).long()]
    probe_images = probe_images.to(generator.device, torch.float32)
    second_half = slice(PROBE_IMAGE_COUNT // 2, None)
    probe_images[second_half] = threat.random_extreme(probe_images[second_half], generator)
    return probe_images
