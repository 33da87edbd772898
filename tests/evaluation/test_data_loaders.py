"""`DataLoader`s, `Dataset`s and iterators give the result of one call on the whole set."""

import gc
import pickle
import random

import numpy as np
import pytest
import torch
from conftest import Linear
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import unmask
from unmask.data import mapped_tensors
from unmask.evaluation.image_chunks import read_labeled_images

EPS = 4 / 255
MODEL = Linear(count=50)
PIXELS = (MODEL.images * 255).round().byte()
IMAGES = PIXELS / 255
LABELS = MODEL(IMAGES).argmax(1)
DATASET = TensorDataset(IMAGES, LABELS)


class StreamedDataset(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS.tolist(), strict=True)


class NoisyDataset:
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        factor = torch.rand(()) * random.random() * np.random.rand()
        return IMAGES[index] * (1 - 0.1 * factor), LABELS[index]


def list_pil_items():
    arrays = PIXELS.permute(0, 2, 3, 1).numpy()
    return [(Image.fromarray(array), int(y)) for array, y in zip(arrays, LABELS, strict=True)]


def list_dict_items():
    return [{"pixel_values": image, "label": label, "id": "a"} for image, label in DATASET]


SOURCES = {
    "dataset": lambda: DATASET,
    "shuffle and drop_last": lambda: DataLoader(DATASET, 16, shuffle=True, drop_last=True),
    "random subset": lambda: DataLoader(DATASET, 7, sampler=SubsetRandomSampler(range(50))),
    "unbatched loader": lambda: DataLoader(DATASET, None, shuffle=True),
    "iterable dataset": StreamedDataset,
    "iterable loader": lambda: DataLoader(StreamedDataset(), 16, drop_last=True),
    "one-shot batches": lambda: iter(DataLoader(DATASET, 49)),
    "dict batches": lambda: DataLoader(list_dict_items(), 8),
    "pil items": list_pil_items,
    "uint8 HWC arrays": lambda: zip(PIXELS.permute(0, 2, 3, 1).numpy(), LABELS, strict=True),
    "extra element": lambda: DataLoader(TensorDataset(PIXELS, LABELS[:, None], LABELS), 3),
}


@pytest.fixture
def small_chunks(monkeypatch):
    """Three chunks, in memory-mapped files."""
    monkeypatch.setattr("unmask.evaluation.runner.MAX_CHUNK_VALUES", 108 * 5)
    monkeypatch.setattr(mapped_tensors, "MAX_RESIDENT_BYTES", 1000)


@pytest.mark.parametrize("name", SOURCES)
def test_source_yields_every_image_in_dataset_order(name):
    images, labels = read_labeled_images(SOURCES[name](), None, seed=0)
    assert torch.equal(images, IMAGES) and torch.equal(labels, LABELS)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_images_without_channel_axis_are_grayscale(batch_size):
    loader = DataLoader(TensorDataset(IMAGES[:, 0], LABELS), batch_size)
    assert torch.equal(read_labeled_images(loader, None, seed=0)[0], IMAGES[:, :1])


def test_audit_of_loader_equals_audit_of_tensors(small_chunks):
    expected = unmask.audit(MODEL, IMAGES, LABELS, EPS)
    result = unmask.audit(MODEL, iter(DataLoader(DATASET, 4)), EPS)
    gc.collect()
    assert result.adversarial.data_ptr() in mapped_tensors._mapping_by_address
    assert (result.broken_by, result.tally) == (expected.broken_by, expected.tally)
    assert result.provenance.data_digest == expected.provenance.data_digest
    assert torch.equal(pickle.loads(pickle.dumps(result)).adversarial, expected.adversarial)


def test_attack_and_distances_accept_loader(small_chunks):
    loader = DataLoader(DATASET, 4, shuffle=True)
    result = unmask.attack("pgd", MODEL, loader, eps=EPS, targets="random", quantize=True)
    expected = unmask.attack("pgd", MODEL, IMAGES, LABELS, EPS, targets="random", quantize=True)
    assert torch.equal(result.adversarial, expected.adversarial)
    assert (result.targets, result.true_labels) == (expected.targets, LABELS.tolist())
    curve = unmask.find_min_distances(MODEL, loader)
    assert torch.equal(curve.distances, (curve.adversarial - IMAGES).abs().amax((1, 2, 3)))
    assert (MODEL(curve.adversarial).argmax(1) != LABELS).all()


def test_restart_reuses_one_shot_iterator(small_chunks):
    generator = np.random.default_rng(0)
    images = IMAGES.clone()
    images[:, 0, 0, 0] = 0.5
    images[34, 0, 0, 0] = 1  # the first image of the last chunk

    def model(batch):
        noise = torch.tensor(generator.normal(size=(len(batch), 10)), dtype=torch.float32)
        return MODEL(batch) + noise * (batch[:, :1, 0, 0] > 0.9)

    result = unmask.attack("fgs", model, zip(images, LABELS, strict=True), eps=EPS)
    assert result.tally.is_random and len(result) == 50
    assert (result.adversarial - images).abs().max() <= EPS + 1e-6


def test_random_transforms_follow_seed_and_leave_random_state_unchanged(tmp_path):
    generator = torch.Generator()
    loader = DataLoader(
        NoisyDataset(),
        8,
        sampler=torch.utils.data.RandomSampler(range(50), True, generator=generator),
    )

    def get_states():
        tensors = (torch.get_rng_state(), generator.get_state())
        return [state.tolist() for state in tensors], random.getstate(), str(np.random.get_state())

    states = get_states()
    result = unmask.attack("fgs", MODEL, loader, eps=EPS, seed=3)
    assert get_states() == states
    verification = unmask.verify_evidence(
        result.save_adversarial(tmp_path / "a.npz"), MODEL, loader
    )
    assert verification.robust_accuracy == result.robust_accuracy < 1


@pytest.mark.parametrize(
    ("last_item", "message"),
    [
        ((IMAGES[0] * 4 - 2, 0), "index 50: .*look normalized"),
        ((IMAGES[0] * torch.nan, 0), "index 50: .*NaN"),
        ((IMAGES[0, :, :5], 0), "index 50: its shape is"),
        ((IMAGES[0], "cat"), "index 50: expected images and class indices"),
        ((IMAGES[0], 0.5), "integer class indices"),
        ({"photo": IMAGES[0], "label": 0}, "has the keys"),
        (IMAGES[0], "without a label"),
    ],
)
def test_bad_last_item_is_refused_before_any_model_call(last_item, message):
    with pytest.raises(unmask.InputError, match=message):
        unmask.audit(pytest.fail, [*DATASET, last_item], eps=EPS)


def test_bad_arguments_are_refused_without_consuming_iterator():
    iterator = iter(DATASET)
    for call, message in (
        (lambda: unmask.audit(MODEL, iterator), "eps is missing"),
        (lambda: unmask.audit(MODEL, iterator, eps=8), "pixel range"),
        (lambda: unmask.audit(MODEL, iterator, LABELS, EPS), "omit labels"),
        (lambda: unmask.attack("fab", MODEL, iterator, eps=1, norm="l1"), "does not support"),
        (lambda: unmask.audit(MODEL, IMAGES, eps=EPS), "labels is missing"),
        (lambda: unmask.audit(MODEL, iter([]), eps=EPS), "exhausted"),
    ):
        with pytest.raises(unmask.InputError, match=message):
            call()
    assert len(list(iterator)) == 50
