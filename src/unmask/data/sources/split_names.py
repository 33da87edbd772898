"""Recognize the usual names of splits in the names of directories, files and arrays."""

import re
from collections.abc import Collection

SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "evaluation": ("eval", "evaluation", "holdout", "heldout"),
    "validation": ("val", "valid", "validation", "dev"),
}
_SPLIT_BY_WORD = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_GENERIC_WORDS = ("set", "data", "dataset", "split", "images", "image", "imgs", "img")
_COMPOUND = re.compile(f"({'|'.join(_SPLIT_BY_WORD)})({'|'.join(_GENERIC_WORDS)})")


def parse_split_name(name: str) -> tuple[str | None, list[str]]:
    """Return the split that `name` mentions, if exactly one, and its other words in lower case."""
    words: list[str] = []
    for word in map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]", name)):
        compound = _COMPOUND.fullmatch(word)
        words += compound.groups() if compound else [word]
    splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
    if len(splits) != 1:
        return None, words
    return splits.pop(), [word for word in words if word not in _SPLIT_BY_WORD]


def is_plain_split_name(name: str) -> bool:
    """True for `training_set`; false for `bullet_train`, which may name a class."""
    split, other_words = parse_split_name(name)
    return split is not None and all(word in _GENERIC_WORDS for word in other_words)


def select_splits(available: Collection[str]) -> dict[str, str]:
    """Map "train", and "test" if possible, to the `available` splits that serve as them.

    Without a training split, the best test split is the source's only set of images.
    """
    ranked = [split for split in SPLIT_WORDS if split in available]
    count = 2 if "train" in available else 1
    return dict(zip(("train", "test"), ranked[:count], strict=False))
