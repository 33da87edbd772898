"""Find the classifiers inside a model, and read their logits on a common scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.models.adapter.logit_recovery import replace_nonfinite
from unmask.models.adapter.model_adapter import (
    GradientMode,
    ModelAdapter,
    Readout,
    is_out_of_memory,
)
from unmask.models.adapter.recorder import InternalRecorder
from unmask.models.adapter.sampling import select_evenly

PROBE_SIZE = 8  # images that decide whether the model is more than a single network
CALIBRATION_SIZE = 64  # images from which the layout, sign and scale of each head are estimated
# A head counts as a classifier if its logit for the model's prediction is, on average, this many
# standard deviations from its mean logit. That of a hidden layer is near 0.
MIN_ALIGNMENT = 0.3
MIN_SECOND_HEAD_AGREEMENT = 0.5  # for a head to count, if another one is the model's output
REJECT_LOGIT = -1e3  # for heads that lack the model's reject class


@dataclass(frozen=True)
class Head:
    """One recorded tensor. It holds several members if an ensemble is stacked in it."""

    index: int  # in the recorder
    member_count: int
    is_member_major: bool  # rows are ordered by member first, and then by image
    is_external: bool  # computed outside ATen operators, so it may have no gradient
    agreement: float  # the fraction of the model's predictions that its best member matches
    scales: Tensor  # per member: 1 / standard deviation; negative for distances

    def read_members(self, recorder: InternalRecorder, batch_size: int) -> Tensor | None:
        """Return normalized logits as images × members × classes; None if the call lacks them."""
        rows = recorder.get_head(self.index)
        if rows is None or len(rows) != batch_size * self.member_count:
            return None
        return _center_logits(_split_members(rows, batch_size, self.is_member_major)) * self.scales


@dataclass(frozen=True)
class Internals:
    """The heads and gates of a model."""

    model: ModelAdapter
    reject_class: int | None
    heads: Sequence[Head]
    gate_sizes: Sequence[int]  # the number of choices of each gate
    is_per_image: bool  # the model loops over its batch, so it is read one image at a time

    @property
    def member_count(self) -> int:
        return sum(head.member_count for head in self.heads)

    @property
    def external_members(self) -> list[int]:
        flags = [head.is_external for head in self.heads for _ in range(head.member_count)]
        return [index for index, is_external in enumerate(flags) if is_external]

    def make_member_readout(self) -> Readout:
        """Read images × members × outputs. The model's logits replace a missing head."""

        def read_scores(recorder: InternalRecorder, logits: Tensor) -> Tensor:
            batch_size, members = self.model.get_call_size(len(logits)), []
            for head in self.heads:
                values = head.read_members(recorder, batch_size)
                if values is None:
                    values = replace_nonfinite(logits)[:, None].expand(-1, head.member_count, -1)
                members.append(self._insert_reject_class(values[: len(logits)]))
            return torch.cat(members, 1)

        return Readout(self._class_counts, read_scores)

    def make_readout(self, member: int | None = None, uses_soft_vote: bool = False) -> Readout:
        """Read one member's logits, or else combine those of all members.

        Args:
            uses_soft_vote: Average the members' softmax outputs instead of their logits.
        """
        read_members = self.make_member_readout().read

        def read_scores(recorder: InternalRecorder, logits: Tensor) -> Tensor:
            members = read_members(recorder, logits)
            if member is not None:
                return members[:, member]
            if not uses_soft_vote:
                return members.mean(1)
            return members.log_softmax(2).logsumexp(1)

        return Readout(self._class_counts, read_scores)

    def make_gate_readout(self, base: Readout | None) -> Readout:
        """Read the logits of `base`, or of the model, followed by those of every gate."""

        def read_scores(recorder: InternalRecorder, logits: Tensor) -> Tensor:
            recorded = dict(enumerate(recorder.get_gates()))
            columns = [base.read(recorder, logits) if base else logits]
            for index, size in enumerate(self.gate_sizes):
                is_present = index in recorded and recorded[index].shape[1] == size
                gate = recorded[index] if is_present else logits.new_zeros(len(logits), size)
                columns.append(gate[: len(logits)])
            return torch.cat(columns, 1)

        return Readout(self._class_counts, read_scores)

    @property
    def _class_counts(self) -> set[int]:
        return get_class_counts(self.model, self.reject_class)

    def _insert_reject_class(self, members: Tensor) -> Tensor:
        if members.shape[2] == self.model.properties.class_count:
            return members
        before, after = members[:, :, : self.reject_class], members[:, :, self.reject_class :]
        return torch.cat([before, torch.full_like(members[:, :, :1], REJECT_LOGIT), after], 2)


def find_internals(
    model: ModelAdapter, images: Tensor, reject_class: int | None
) -> Internals | None:
    """Return the model's heads and gates, or None if its output is its only head.

    A single-head network costs one forward pass on `PROBE_SIZE` images, which also sets
    `model.is_discontinuous`.
    """
    try:
        recorder, logits = _record_call(model, select_evenly(images, PROBE_SIZE), reject_class)
    except Exception as error:  # the model runs without the recorder, so that is the cause
        if is_out_of_memory(error):
            raise
        return None
    model.update_properties(
        is_discontinuous=model.properties.is_discontinuous or recorder.has_activation_mask
    )
    gate_sizes = [gate.shape[1] for gate in recorder.get_gates()]
    # Rare noise is absent from most calls, but attacking the head bypasses it.
    may_be_single_network = not (
        gate_sizes or (model.properties.is_stochastic and not model.margin_std)
    )
    if (
        may_be_single_network
        and recorder.head_count == 1
        and _matches_output(model, recorder, 0, logits)
    ):
        return None
    single_image_call = _record_call(model, images[:1], reject_class)
    single_image_recorder = single_image_call[0]
    is_per_image = (
        len(logits) > 1
        and recorder.head_count > 0
        and recorder.head_count == len(logits) * single_image_recorder.head_count
    )
    if is_per_image:
        gate_sizes = [gate.shape[1] for gate in single_image_recorder.get_gates()]
    # A second batch size exposes reshaped weights, whose row count does not scale with it.
    batches = [*_record_batches(model, images, reject_class, is_per_image), single_image_call]
    recorder, logits = batches[0]
    heads = []
    for index in range(recorder.head_count):
        if recorder.get_head(index) is None:
            continue
        if head := _calibrate_head(model, index, batches, reject_class):
            heads.append(head)
    # A hidden layer of the size of a head may be weakly aligned by chance.
    classifiers = [head for head in heads if head.agreement >= MIN_SECOND_HEAD_AGREEMENT]
    has_single_classifier = may_be_single_network and len(classifiers) == 1
    if has_single_classifier and _matches_output(model, recorder, classifiers[0].index, logits):
        return None
    if not (heads or gate_sizes):
        return None
    return Internals(model, reject_class, heads, gate_sizes, is_per_image)


def get_class_counts(model: ModelAdapter, reject_class: int | None) -> set[int]:
    """Return the class counts that a head may have: it may lack the reject class."""
    return (
        {model.properties.class_count}
        if reject_class is None
        else {model.properties.class_count, model.properties.class_count - 1}
    )


def _record_call(
    model: ModelAdapter, images: Tensor, reject_class: int | None
) -> tuple[InternalRecorder, Tensor]:
    """Record one call, on as many of the images as fit in a batch."""
    calls = []

    def store_call(recorder: InternalRecorder, logits: Tensor) -> Tensor:
        calls.append((recorder, replace_nonfinite(logits)))
        return logits

    readout = Readout(get_class_counts(model, reject_class), store_call)
    model.forward(images[: model.batch_size], GradientMode(use_logits=True, readout=readout))
    return calls[0]


def _record_batches(
    model: ModelAdapter, images: Tensor, reject_class: int | None, is_per_image: bool
) -> list[tuple[InternalRecorder, Tensor]]:
    batch_size = 1 if is_per_image else model.batch_size
    batches = select_evenly(images, CALIBRATION_SIZE).split(batch_size)
    return [_record_call(model, batch, reject_class) for batch in batches]


def _calibrate_head(
    model: ModelAdapter,
    index: int,
    batches: Sequence[tuple[InternalRecorder, Tensor]],
    reject_class: int | None,
) -> Head | None:
    """Return the head's layout and scales, or None if it is unrelated to the model's prediction."""
    calls = [
        (rows, logits, model.get_call_size(len(logits)))
        for recorder, logits in batches
        if (rows := recorder.get_head(index)) is not None
    ]
    if len({(len(rows) // size, rows.shape[1]) for rows, _, size in calls}) != 1:
        return None
    layouts = {
        is_member_major: torch.cat(
            [
                _center_logits(_split_members(replace_nonfinite(rows), size, is_member_major))[
                    : len(logits)
                ]
                for rows, logits, size in calls
            ]
        )
        for is_member_major in (True, False)
    }
    outputs = torch.cat([logits for _, logits, _ in calls])
    if layouts[True].shape[2] < model.properties.class_count:
        outputs = _drop_class(outputs, reject_class)
    predictions = outputs.argmax(1)

    def score_layout(is_member_major: bool) -> float:
        """In the correct layout, members agree with the prediction, and with each other."""
        directions = F.normalize(layouts[is_member_major], dim=2)
        mutual_agreement = float(directions.mean(1).norm(dim=1).mean())
        return abs(_compute_alignment(directions, predictions)) + mutual_agreement / 2

    is_member_major = max(layouts, key=score_layout)
    members = layouts[is_member_major]
    scales = members.square().mean((0, 2), keepdim=True).clamp_min(1e-30).rsqrt()
    alignment = _compute_alignment(members * scales, predictions)
    if not abs(alignment) >= MIN_ALIGNMENT:
        return None
    is_external = any(index in recorder.external_head_indices for recorder, _ in batches)
    scales = scales if alignment > 0 else -scales
    agreements = ((members * scales).argmax(2) == predictions[:, None]).float().mean(0)
    agreement = float(agreements.max())
    return Head(index, members.shape[1], is_member_major, is_external, agreement, scales)


def _compute_alignment(members: Tensor, predictions: Tensor) -> float:
    """Return the mean logit of the predicted class, in the member where it is furthest from 0."""
    alignments = members[torch.arange(len(members)), :, predictions].mean(0)
    return float(alignments[alignments.abs().argmax()])


def _matches_output(
    model: ModelAdapter, recorder: InternalRecorder, index: int, logits: Tensor
) -> bool:
    """Whether a head offers neither other values than the model's logits nor a better gradient."""
    rows = recorder.get_head(index)
    if rows is None or rows.shape != (
        model.get_call_size(len(logits)),
        model.properties.class_count,
    ):
        return False
    if not (model.properties.has_nonzero_gradients or index in recorder.external_head_indices):
        return False
    head, output = (
        F.normalize(_center_logits(values).flatten(), dim=0)
        for values in (rows[: len(logits)], logits)
    )
    return torch.allclose(head, output, atol=1e-5)


def _split_members(rows: Tensor, batch_size: int, is_member_major: bool) -> Tensor:
    if is_member_major:
        return rows.reshape(-1, batch_size, rows.shape[1]).transpose(0, 1)
    return rows.reshape(batch_size, -1, rows.shape[1])


def _center_logits(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


def _drop_class(logits: Tensor, class_index: int | None) -> Tensor:
    return logits[:, [index for index in range(logits.shape[1]) if index != class_index]]
