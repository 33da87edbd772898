"""Compute an arbitrary classifier's outputs, logits and input gradients in batches."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from unmask.errors import InputError
from unmask.models.adapter.bpda import SmoothedBackward, StraightThrough
from unmask.models.adapter.inference_tensors import CloneInferenceTensors
from unmask.models.adapter.logit_recovery import LogitRecorder, replace_nonfinite
from unmask.models.adapter.properties import ModelProperties, PassCounter
from unmask.models.adapter.recorder import InternalRecorder
from unmask.models.conv_gradient import ImageTensor
from unmask.models.exported.static_batch import pad_rows
from unmask.models.isolation import Model, get_first_weight
from unmask.models.module_state import ForwardReplaced, ModuleState
from unmask.models.outputs import compute_scores

# (scores, their input images, their slice of all inputs) -> one loss per image
Objective = Callable[[Tensor, Tensor, slice], Tensor]


@dataclass(frozen=True)
class Readout:
    """Replaces the scores that an attack differentiates with a function of internal tensors.

    Attributes:
        class_counts: The sizes that the class dimension of a recorded head may have.
        read: Computes the scores from the recorder and the model's logits.
    """

    class_counts: Collection[int]
    read: Callable[[InternalRecorder, Tensor], Tensor]


@dataclass(frozen=True)
class GradientMode:
    """How a model is differentiated. The defaults give the gradient of a standard attack.

    Attributes:
        use_logits: Differentiate the recovered logits instead of the model's outputs.
        straight_through: Apply BPDA to non-differentiable operations; see `StraightThrough`.
        smoothing: The width of `SmoothedBackward`, or one for each image; None disables it.
        stand_in: A differentiable approximation that is differentiated instead of the model.
        readout: Differentiate this function of the model's internal tensors.
        eot_samples: EOT samples per gradient; None uses `ModelAdapter.eot_samples`.
    """

    use_logits: bool = False
    straight_through: bool = False
    smoothing: float | Tensor | None = None
    stand_in: "ModelAdapter | None" = None
    readout: Readout | None = None
    eot_samples: int | None = None

    def select_rows(self, rows: Tensor | slice, copy_count: int = 1) -> "GradientMode":
        """Return the mode for `copy_count` consecutive copies of some of the images."""
        if not isinstance(self.smoothing, Tensor):
            return self
        return replace(self, smoothing=self.smoothing[rows].repeat(copy_count))


STANDARD_GRADIENT = GradientMode()


@dataclass
class ModelAdapter:
    """A classifier, its detected properties, and counters of its forward and backward passes.

    Create one with `probing.adapt_model`, which detects the properties.

    Attributes:
        original_model: The model in its original dtype, on which candidates are verified.
        float32_model: The model in float32, which attacks optimize against.
        device: The device of both models and of their inputs.
        batch_size: The maximum number of images per call; halved after an out-of-memory error.
        properties: What probing has found so far.
        min_batch_size: The number of images below which a call gets no cheaper.
        eot_samples: The number of calls averaged for each logit vector and gradient.
        state: Snapshots of the model's modules from before their first call. A stateful model is
            restored from them before every call.
        tracks_called_modules: Whether modules are added to `state` as the model calls them.
        batch_context: For a batch-dependent model, the clean images that are appended to the
            single image of each call.
        investigation_count: The number of mismatches that `investigate_mismatch` has examined.
        passes: The counters of forward and backward passes.
        accelerator: Replaces `forward`, except for BPDA, for readouts and in `use_exact_path`.
        search_error: A bound on the error of a margin that `accelerator` computes.
    """

    original_model: Model
    float32_model: Model
    device: torch.device
    batch_size: int
    properties: ModelProperties = field(default_factory=ModelProperties)
    min_batch_size: int = 1
    eot_samples: int = 1
    state: ModuleState = field(default_factory=ModuleState)
    tracks_called_modules: bool = False
    batch_context: Tensor | None = None
    investigation_count: int = 0
    passes: PassCounter = field(default_factory=PassCounter)
    accelerator: Callable[[Tensor, GradientMode], tuple[Tensor, Tensor]] | None = None
    search_error: float = 0.0

    @contextmanager
    def use_exact_path(self) -> Iterator[None]:
        """Run the model eagerly and in float32."""
        accelerator, self.accelerator = self.accelerator, None
        try:
            yield
        finally:
            self.accelerator = accelerator

    @contextmanager
    def limit_eot_samples(self, max_count: int) -> Iterator[None]:
        eot_samples, self.eot_samples = self.eot_samples, min(self.eot_samples, max_count)
        try:
            yield
        finally:
            self.eot_samples = eot_samples

    def count_copies_per_batch(self, image_count: int) -> int:
        """Return how many copies of `image_count` images fit into `min_batch_size`; at least 1."""
        return max(1, min(self.min_batch_size, self.batch_size) // max(1, image_count))

    def update_properties(self, **changes: Any) -> None:
        self.properties = replace(self.properties, **changes)

    @property
    def margin_std(self) -> float:
        """The standard deviation of a margin that is averaged over `eot_samples` calls."""
        return self.properties.call_margin_std / math.sqrt(self.eot_samples)

    @property
    def best_gradient_mode(self) -> GradientMode:
        """Differentiates the logits, with BPDA if the gradients are obfuscated."""
        return GradientMode(
            use_logits=True, straight_through=self.properties.has_obfuscated_gradients
        )

    def get_call_size(self, image_count: int) -> int:
        """Return the size of the batch that the model receives for `image_count` images."""
        return image_count + (0 if self.batch_context is None else len(self.batch_context))

    def compute_outputs(self, images: Tensor) -> Tensor:
        """Return the outputs of `original_model`, from one call per image."""
        weight = get_first_weight(self.original_model)
        dtype = torch.float32 if weight is None else weight.dtype

        def process_batch(batch: slice) -> tuple[Tensor]:
            return (self._call_model(self.original_model, images[batch].to(dtype)),)

        return self.map_batches(len(images), process_batch)[0]

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the finite logits of `float32_model`, averaged over `eot_samples` calls."""
        mode = GradientMode(use_logits=True)

        def process_batch(batch: slice) -> tuple[Tensor]:
            inputs, samples = images[batch], list[Tensor]()
            for copy_count in self._split_eot_samples(self.eot_samples, len(inputs)):
                samples += self.forward(_tile(inputs, copy_count), mode)[0].chunk(copy_count)
            return (_compute_interquartile_mean(samples),)

        return self.map_batches(len(images), process_batch)[0]

    def compute_gradients(
        self, images: Tensor, objective: Objective, mode: GradientMode
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the input gradients of `objective`, averaged over EOT samples.

        A gradient is zero wherever the model provides none.
        """

        def process_batch(batch: slice) -> tuple[Tensor, Tensor]:
            sample_count = mode.eot_samples or self.eot_samples
            logit_samples, gradients = list[Tensor](), list[Tensor]()
            for copy_count in self._split_eot_samples(sample_count, batch.stop - batch.start):
                logits, gradient = self._sample_gradient(images, batch, objective, mode, copy_count)
                logit_samples += logits.chunk(copy_count)
                gradients.append(gradient)
            return _compute_interquartile_mean(logit_samples), _average(gradients, sample_count)

        try:
            logits, gradients = self.map_batches(len(images), process_batch)
        except RuntimeError:
            if mode.smoothing is None or not self.properties.supports_smoothing:
                raise
            # Activation checkpointing, for example, replays the forward pass without smoothing.
            self.update_properties(supports_smoothing=False)
            logits, gradients = self.map_batches(len(images), process_batch)
        return logits, gradients

    def reduce_loss_gradients(
        self,
        images: Tensor,
        compute_losses: Callable[[Tensor, slice], Tensor],
        reduce_gradient: Callable[[Tensor, Tensor, slice], Tensor],
        mode: GradientMode,
        eot_samples: int = 1,
    ) -> Tensor:
        """Differentiate several losses per image, and reduce each gradient to a scalar.

        All losses share the same forward passes.

        Args:
            compute_losses: Maps the scores and the slice of a batch to images × losses.
            reduce_gradient: Maps the gradients and the values of one loss, and the slice of the
                batch, to one scalar per image.

        Returns:
            The scalars, as images × losses.
        """

        def process_batch(batch: slice) -> tuple[Tensor]:
            inputs = images[batch].detach().requires_grad_()
            with torch.enable_grad():
                samples = [
                    compute_losses(self.forward(inputs, mode)[1], batch) for _ in range(eot_samples)
                ]
                losses = _average(samples, eot_samples)
                loss_sums = losses.sum(0).unbind()
            columns = []
            for loss_sum, loss_values in zip(loss_sums, losses.detach().T, strict=True):
                gradients = self.compute_input_gradient(
                    loss_sum, inputs, eot_samples, retain_graph=True
                )
                columns.append(reduce_gradient(gradients, loss_values, batch))
            return (torch.stack(columns, 1),)

        return self.map_batches(len(images), process_batch)[0]

    def forward(self, images: Tensor, mode: GradientMode) -> tuple[Tensor, Tensor]:
        """Call `float32_model` once on one batch.

        Returns:
            The detached, finite logits, and the scores that `mode` differentiates.
        """
        if self.accelerator and not (mode.straight_through or mode.readout):
            return self.accelerator(images, mode)
        static_batch_size = self.properties.static_batch_size
        if static_batch_size and len(images) < static_batch_size and self.batch_context is None:
            # Padded here, so that the recorders see the batch that the graph receives.
            logits, scores = self.forward(pad_rows(images, static_batch_size), mode)
            return logits[: len(images)], scores[: len(images)]
        if mode.readout and len(images) in mode.readout.class_counts and not static_batch_size:
            # Pad the batch, or the recorder could not distinguish it from the class dimension.
            logits, scores = self.forward(torch.cat([images, images[-1:]]), mode)
            return logits[:-1], scores[:-1]
        with ExitStack() as stack:
            if mode.straight_through:
                straight_through = stack.enter_context(StraightThrough(images))
            if mode.smoothing is not None and self.properties.supports_smoothing:
                stack.enter_context(SmoothedBackward(mode.smoothing))
            if self.properties.output_type == "activation":
                logit_recorder = stack.enter_context(LogitRecorder(self.properties.class_count))
            if mode.readout:
                call_size = self.get_call_size(len(images))
                recorder = stack.enter_context(
                    InternalRecorder(mode.readout.class_counts, call_size)
                )
            use_fast_conv_gradient = (
                self.properties.uses_fast_conv_gradient
                and images.requires_grad
                and not (mode.straight_through or mode.readout)
            )
            can_build_graph = self.properties.has_gradients or mode.straight_through
            inputs = images if can_build_graph else images.detach()
            outputs = self._call_model(self.float32_model, inputs, use_fast_conv_gradient)
        if mode.straight_through:
            outputs = straight_through.restore_graph(outputs)
        logits = outputs = outputs.float()
        if self.properties.output_type == "probabilities":
            logits = outputs.clamp_min(1e-38).log()
        elif self.properties.output_type == "activation" and logit_recorder.logits is not None:
            recorded = logit_recorder.logits[: len(images)].float()
            if recorded.shape == outputs.shape:
                is_same_class = recorded.argmax(1, keepdim=True) == outputs.argmax(1, keepdim=True)
                logits = recorded.where(is_same_class, outputs.detach())
        if mode.readout:
            return replace_nonfinite(logits.detach()), mode.readout.read(recorder, logits)
        return replace_nonfinite(logits.detach()), logits if mode.use_logits else outputs

    def map_batches(
        self, image_count: int, process_batch: Callable[[slice], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]:
        """Concatenate the results of `process_batch` on consecutive slices of `image_count` rows.

        After an out-of-memory error, it halves `batch_size` and retries.
        """
        results, start = [], 0
        while start < image_count:
            size = min(self.batch_size, image_count - start)
            try:
                results.append(process_batch(slice(start, start + size)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = size // 2
        if len(results) == 1:
            return results[0]
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def compute_input_gradient(
        self, loss: Tensor, inputs: Tensor, eot_samples: int = 1, retain_graph: bool = False
    ) -> Tensor:
        """Return the gradient of the scalar `loss`, with zeros for missing or non-finite values.

        Args:
            eot_samples: The forward passes per image in `loss`; only used to count passes.
        """
        if not loss.requires_grad:
            return torch.zeros_like(inputs)
        self.passes.count_backward(eot_samples * self.get_call_size(len(inputs)))
        (gradient,) = torch.autograd.grad(
            loss, inputs, retain_graph=retain_graph, materialize_grads=True
        )
        return gradient.nan_to_num(0, 0, 0)

    def _split_eot_samples(self, sample_count: int, image_count: int) -> list[int]:
        """Return the number of EOT samples in each call; several fill a small batch."""
        per_call = 1
        if self.properties.has_independent_noise:
            per_call = self.count_copies_per_batch(image_count)
        return [min(per_call, sample_count - start) for start in range(0, sample_count, per_call)]

    def _sample_gradient(
        self,
        images: Tensor,
        batch: slice,
        objective: Objective,
        mode: GradientMode,
        copy_count: int,
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of `copy_count` copies of `images[batch]`, and the gradients' sum."""
        inputs = images[batch].detach().requires_grad_()
        with torch.enable_grad():
            copies = _tile(inputs, copy_count)
            logits, scores = self.forward(
                copies.detach() if mode.stand_in else copies, mode.select_rows(batch, copy_count)
            )
            if mode.stand_in:
                scores = mode.stand_in.forward(copies, mode.stand_in.best_gradient_mode)[1]
            samples = scores.chunk(copy_count) if copy_count > 1 else [scores]
            losses = [objective(sample, inputs, batch).sum() for sample in samples]
            loss = sum(losses[1:], losses[0])
        return logits, (mode.stand_in or self).compute_input_gradient(loss, inputs, copy_count)

    def _call_model(
        self, model: Model, images: Tensor, use_fast_conv_gradient: bool = False
    ) -> Tensor:
        """Call `model`, count the pass, and return the validated outputs as images × classes."""
        image_count = len(images)
        if self.batch_context is not None:
            images = torch.cat([images, self.batch_context.to(images)])
        if self.properties.is_stateful:
            self.state.restore_tensors()
        # A copy, since some models normalize their input in place.
        inputs = images.clone(memory_format=self.properties.memory_format)
        try:
            with ExitStack() as stack:
                if self.tracks_called_modules:
                    stack.enter_context(self.state.track_called_modules())
                if self.properties.has_inference_tensors:
                    stack.enter_context(CloneInferenceTensors())
                if use_fast_conv_gradient:
                    inputs = inputs.as_subclass(ImageTensor)
                outputs = compute_scores(model, inputs)
        except ForwardReplaced:
            return self._call_model(model, images[:image_count], use_fast_conv_gradient)
        self.passes.count_forward(len(images))
        if outputs.ndim == 1 and len(images) == 1:  # the model squeezed the batch dimension
            outputs = outputs[None]
        if outputs.ndim < 2 or len(outputs) != len(images) or outputs[0].numel() < 2:
            raise InputError(
                f"the model returns shape {tuple(outputs.shape)} for {len(images)} image(s); "
                "it must return one score per class (for a single logit z: torch.cat([-z, z], 1))"
            )
        if self.batch_context is not None:
            outputs = outputs[:image_count]
        return outputs.flatten(1).to(images.device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(phrase in str(error) for phrase in ("out of memory", "can't allocate memory"))


def _tile(images: Tensor, copy_count: int) -> Tensor:
    return images if copy_count == 1 else torch.cat([images] * copy_count)


def _average(partial_sums: Sequence[Tensor], sample_count: int) -> Tensor:
    total = sum(partial_sums[1:], partial_sums[0])
    return total if sample_count == 1 else total / sample_count


def _compute_interquartile_mean(samples: Sequence[Tensor]) -> Tensor:
    """Average `samples`, ignoring rare, large noise as the majority vote of verification does."""
    trimmed_count = len(samples) // 4
    if not trimmed_count:
        return _average(samples, len(samples))
    return torch.stack(list(samples)).sort(0).values[trimmed_count:-trimmed_count].mean(0)
