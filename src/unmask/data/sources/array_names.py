"""Recognize the arrays of images and labels in an `.npz` file by their names."""

from collections.abc import Sequence

from unmask.data.sources.split_names import parse_split_name
from unmask.errors import InputError

METADATA_ARRAYS = ("classes", "class_ids", "coarse_labels", "coarse_classes")
EVIDENCE_ARRAYS = ("metadata", "indices", "mask")  # which Unmask saves with adversarial examples
# The first word of each is preferred to the others.
IMAGE_WORDS = ("images", "image", "imgs", "img", "x", "data")
LABEL_WORDS = ("labels", "label", "targets", "target", "y")


def find_array_pairs(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the names of the image and label arrays of each split that has both.

    Arrays that name no split, such as `images`, count as "train".
    """
    images, labels = _find_arrays(names, IMAGE_WORDS), _find_arrays(names, LABEL_WORDS)
    pairs = {split: (images[split], labels[split]) for split in images if split in labels}
    if None in pairs and "train" in pairs:
        raise _make_ambiguity_error([images[None], images["train"]])
    return {split or "train": pair for split, pair in pairs.items()}


def _find_arrays(names: Sequence[str], words: Sequence[str]) -> dict[str | None, str]:
    candidates: dict[str | None, dict[str, str]] = {}
    for name in names:
        split, other_words = parse_split_name(name)
        if len(other_words) == 1 and other_words[0] in words:
            candidates.setdefault(split, {})[name] = other_words[0]
    arrays = {}
    for split, word_by_name in candidates.items():
        preferred = [name for name, word in word_by_name.items() if word == words[0]]
        matches = preferred or list(word_by_name)
        if len(matches) > 1:
            raise _make_ambiguity_error(matches)
        arrays[split] = matches[0]
    return arrays


def _make_ambiguity_error(names: Sequence[str]) -> InputError:
    return InputError(f"the arrays {' and '.join(names)} are for the same split; keep one of them")
