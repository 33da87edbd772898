"""Check the claims of an evidence file against a model and its data."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from math import inf

import torch
from torch import Tensor

from unmask.attacks.criterion import Criterion
from unmask.attacks.projection import is_8_bit
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import ThreatModel, compute_norms, select_images
from unmask.attacks.verification import FINAL_VOTE, VoteRule, verify_errors
from unmask.data.checksums import compute_image_checksums
from unmask.errors import VerificationError
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.evaluation.evidence.files import Evidence
from unmask.evaluation.evidence.header import EvidenceHeader, list_attacked_indices
from unmask.evaluation.evidence.provenance import (
    DataHasher,
    compute_clean_margins,
    compute_model_digest,
)
from unmask.evaluation.evidence.verified_bound import Verification
from unmask.evaluation.image_chunks import ImageChunks
from unmask.evaluation.metrics import find_data_mismatch
from unmask.evaluation.runner import AttackRunner
from unmask.models.adapter.consistency import HALF_PRECISION_TOLERANCE, investigate_mismatch
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.isolation import get_first_weight

# What another processor may change, with ample room for float32.
PIXEL_TOLERANCE = 2e-6
DISTANCE_TOLERANCE = 1e-3  # relative
LOGIT_TOLERANCE = 1e-3  # relative to the spread of the logits
# A claim on a stochastic model is refuted four standard errors away from an even split.
ROUND_VOTE, ROUND_COUNT, ERROR_RATE_TOLERANCE = VoteRule(16, max_votes=16), 16, 0.125


def check_evidence(evidence: Evidence, runner: AttackRunner, chunks: ImageChunks) -> Verification:
    """Verify `evidence` on the model of `runner`, whose `reject_class` is the reviewer's.

    `chunks` are the evaluated images only.

    Raises:
        VerificationError: A claim is false, or the model or data are not those of the evidence.
    """
    header, metrics = evidence.header, evidence.header.metrics
    _check_data(header, chunks)
    runner = replace(runner, eps=metrics.eps, norm=metrics.norm, seed=metrics.seed)
    # A false reject class could make rejections count as errors.
    _, reject_class = runner.probe(next(iter(chunks.read())))
    if reject_class not in (None, metrics.reject_class):
        raise VerificationError(
            f"the model's reject_class is {reject_class}, but that of the evidence is "
            f"{metrics.reject_class!r:.20}"
        )
    checker = _ChunkChecker(evidence)
    runner = runner.with_threat_model(metrics, header.mask)
    measured = runner.evaluate_chunks(AttackSpec("verify", checker), chunks.read, chunks.labels)
    return Verification(
        claimed=metrics,
        clean_accuracy=measured.clean_accuracy,
        distances=checker.distances,
        verified_count=checker.verified_count,
        borderline_count=checker.borderline_count,
        omitted_count=header.omitted_count,
        protocol=measured.protocol or "",
        is_curve=header.distances is not None,
    )


def get_data_indices(header: EvidenceHeader, image_count: int) -> list[int]:
    """Return the indices of the evaluated images in a data source of `image_count` images."""
    indices = header.provenance.data_indices or list(range(len(header.metrics)))
    if max(indices) >= image_count:
        raise VerificationError(
            f"the evidence is for other data ({header.provenance.data_name!r:.200}): it refers to "
            f"image {max(indices)}, but there are {image_count} images"
        )
    return indices


def _check_data(header: EvidenceHeader, chunks: ImageChunks) -> None:
    hasher, checksums, has_8_bit_images = DataHasher(), list[float](), True
    for images in chunks.read():
        hasher.update(images.float(), chunks.labels[len(checksums) :][: len(images)])
        checksums += compute_image_checksums(images)
        has_8_bit_images &= bool(is_8_bit(images).all())
    data_metrics = replace(
        header.metrics,
        broken_by=[""] * len(checksums),
        image_checksums=checksums,
        true_labels=chunks.labels.tolist(),
    )
    reason = find_data_mismatch(header.metrics, data_metrics)
    # Other images may lie between two levels, where processors can round them differently.
    if not reason and has_8_bit_images and hasher.get_digest() != header.provenance.data_digest:
        reason = "their digests differ"
    if reason:
        raise VerificationError(
            f"the evidence is for other data ({header.provenance.data_name!r:.200}): {reason}"
        )


@dataclass
class _ChunkChecker:
    """An `AttackSpec.run` that checks the stored examples instead of searching for any."""

    evidence: Evidence
    distances: list[float] = field(default_factory=list)  # as in `Verification`
    verified_count: int = 0
    borderline_count: int = 0
    _examples: Iterator[Tensor] = field(init=False)

    def __call__(self, state: AttackState, chunk: slice, _: object) -> AttackMetadata:
        header = self.evidence.header
        if chunk.start == 0:  # also after a restart
            self.distances, self.verified_count, self.borderline_count = [], 0, 0
            self._examples = self.evidence.read_examples()
            _check_model(header, state)
        self._check_clean_predictions(state, chunk)
        examples, has_example = self._read_chunk(state, chunk)
        distances = compute_norms(examples - state.images, state.threat.order).flatten()
        if header.distances is not None:
            self._check_distances(chunk, distances, has_example)
        is_verified = torch.zeros_like(has_example)
        if has_example.any():
            is_verified[has_example], _ = verify_errors(
                state.model, examples[has_example], state.criterion[has_example], FINAL_VOTE
            )
        is_open = has_example & ~is_verified
        is_refuted = _refute_claims(state, examples, state.criterion, is_open, is_open)
        _raise_if_any(is_refuted, chunk, "has an example that is not adversarial for this model")
        self.verified_count += int(is_verified.sum())
        self.borderline_count += int(is_open.sum())
        is_correct = state.predictions == state.criterion.labels
        self.distances += distances.where(is_verified, inf).where(is_correct, 0).tolist()
        state.is_adversarial.fill_(True)  # leaves the runner no candidate to vote on
        return AttackMetadata()

    def _check_clean_predictions(self, state: AttackState, chunk: slice) -> None:
        criterion, clean_right = (
            Criterion(state.criterion.labels),
            self.evidence.header.metrics.clean_right,
        )
        claims_error = ~torch.tensor(clean_right[chunk], device=state.images.device)
        is_open = claims_error != criterion.is_error(state.predictions)
        is_refuted = _refute_claims(state, state.images, criterion, is_open, claims_error)
        _raise_if_any(is_refuted, chunk, "has another clean prediction than clean_right claims")

    def _read_chunk(self, state: AttackState, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return each image's stored example, or else itself, and where one must be adversarial."""
        header, examples = self.evidence.header, state.images.clone()
        indices = [index for index in header.indices if chunk.start <= index < chunk.stop]
        for index, example in zip(indices, islice(self._examples, len(indices)), strict=True):
            if example.shape != examples.shape[1:]:
                raise VerificationError(
                    f"the example of image {index} has shape {tuple(example.shape)}, but the "
                    f"data has {tuple(examples.shape[1:])}"
                )
            examples[index - chunk.start] = example
        has_example = torch.zeros_like(state.is_adversarial)
        attacked_indices = set(list_attacked_indices(header.metrics)).intersection(indices)
        has_example[[index - chunk.start for index in attacked_indices]] = True
        return _check_feasibility(state.threat, state.images, examples, chunk), has_example

    def _check_distances(self, chunk: slice, distances: Tensor, has_example: Tensor) -> None:
        header = self.evidence.header
        assert header.distances is not None
        claimed = distances.new_tensor(header.distances[chunk])
        is_correct = has_example.new_tensor(header.metrics.clean_right[chunk])
        is_robust = has_example.new_tensor(header.metrics.is_robust[chunk])
        # The distance of an omitted example cannot be checked.
        expected = distances.where(has_example, claimed).masked_fill(is_robust, inf)
        expected = expected.where(is_correct, 0)
        is_close = claimed.isclose(expected, DISTANCE_TOLERANCE, PIXEL_TOLERANCE)
        _raise_if_any(~is_close, chunk, "has another distance than the evidence claims")


def _check_model(header: EvidenceHeader, state: AttackState) -> None:
    provenance, model = header.provenance, state.model
    digest = compute_model_digest(model)
    has_digests = digest is not None and provenance.model_digest is not None
    margins, claimed = torch.tensor(compute_clean_margins(state)), provenance.clean_margins
    tolerance = HALF_PRECISION_TOLERANCE if has_digests else _get_logit_tolerance(model)
    if has_digests and digest != provenance.model_digest:
        reason = "their parameters differ"
    elif model.properties.is_stochastic and not header.metrics.tally.is_random:
        reason = "only this one is randomized"
    elif not model.properties.is_stochastic and not (
        len(claimed) == len(margins)
        # The median, since a discontinuous model amplifies rounding errors on a few images.
        and (margins - torch.tensor(claimed)).abs().median() <= tolerance * margins.abs().median()
    ):
        reason = "their scores on the clean images differ; check the normalization and the code"
    else:
        return
    raise VerificationError(
        f"the evidence is for another model ({provenance.model_name!r:.200}): {reason}"
    )


def _check_feasibility(
    threat: ThreatModel, images: Tensor, examples: Tensor, chunk: slice
) -> Tensor:
    """Return `examples`, all of which then satisfy `threat.contains`.

    Those that violate it only because `images` were rounded differently are projected.
    """
    is_in_range = (examples.amin((1, 2, 3)) >= 0) & (examples.amax((1, 2, 3)) <= 1)
    _raise_if_any(~is_in_range, chunk, "has an example with NaN or a pixel outside [0, 1]")
    if (is_feasible := threat.contains(images, examples)).all():
        return examples
    snapped = images.where((examples - images).abs() <= PIXEL_TOLERANCE, examples)
    projected = select_images(
        threat.contains(images, snapped), snapped, threat.project(images, snapped)
    )
    examples, changes = select_images(is_feasible, examples, projected), projected - examples
    is_feasible |= changes.abs().amax((1, 2, 3)) <= PIXEL_TOLERANCE
    is_feasible &= threat.contains(images, examples)
    violations = [f"lies outside the {threat.norm} ball with eps {threat.eps:g}"]
    if threat.mask is not None:
        violations.append("changes a pixel outside the mask")
    if threat.quantize:
        violations.append("is not an 8-bit image")
    _raise_if_any(~is_feasible, chunk, f"has an example that {' or '.join(violations)}")
    return examples


def _refute_claims(
    state: AttackState, images: Tensor, criterion: Criterion, is_open: Tensor, claims_error: Tensor
) -> Tensor:
    """Return which of the unconfirmed claims, `is_open`, are wrong beyond rounding and noise."""
    is_refuted, model = torch.zeros_like(is_open), state.model
    if not is_open.any():
        return is_refuted
    images, criterion = images[is_open], criterion[is_open]
    with model.use_exact_path():
        if model.properties.is_stochastic:
            rates = [
                verify_errors(model, images, criterion, ROUND_VOTE)[1] for _ in range(ROUND_COUNT)
            ]
            margins, tolerances = (
                0.5 - torch.stack(rates).mean(0),
                torch.tensor(ERROR_RATE_TOLERANCE),
            )
        else:
            investigate_mismatch(model, images)
            margins = criterion.compute_margin(model.compute_logits(images))
            logits = state.clean_logits[is_open]
            tolerances = _get_logit_tolerance(model) * (logits.amax(1) - logits.median(1).values)
    is_refuted[is_open] = margins.where(claims_error[is_open], -margins) > tolerances
    return is_refuted


def _get_logit_tolerance(model: ModelAdapter) -> float:
    weight = get_first_weight(model.original_model)
    is_half_precision = weight is not None and weight.element_size() < 4
    is_imprecise = is_half_precision or model.properties.is_batch_dependent  # as with int8 kernels
    return HALF_PRECISION_TOLERANCE if is_imprecise else LOGIT_TOLERANCE


def _raise_if_any(is_failure: Tensor, chunk: slice, predicate: str) -> None:
    if indices := is_failure.nonzero().flatten().tolist():
        others = f", like at least {len(indices) - 1} more" if len(indices) > 1 else ""
        raise VerificationError(f"image {chunk.start + indices[0]} {predicate}{others}")
