"""LSUN (Yu et al. 2015) as it is published: one LMDB database of encoded images per scene."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask.data.image_dataset import ImageStream, Pixels
from unmask.data.sources.dataset import Dataset
from unmask.data.sources.decoding import Decoder
from unmask.data.sources.directory_listing import Directory, describe_ignored, join_names
from unmask.errors import InputError


def find_databases(root: Directory) -> list[Path]:
    directories = (root, *root.entries.directories)
    return [directory.path for directory in directories if (directory.path / "data.mdb").is_file()]


def open_lsun(root: Directory, decoder: Decoder) -> Dataset:
    """If each scene has a train and a val database, these are the splits; else all are pooled."""
    databases = find_databases(root)
    train, test = (
        [path for path in databases if path.name.removesuffix("_lmdb").endswith(suffix)]
        for suffix in ("_train", "_val")
    )
    is_split = train and {*map(_get_scene, train)} == {*map(_get_scene, test)}
    splits = {"train": train, "test": test} if is_split else {"train": databases}
    used = {path for paths in splits.values() for path in paths}
    unused = [child.relative_path for child in root.entries.directories if child.path not in used]
    return Dataset(
        _open_databases(splits["train"], decoder),
        _open_databases(test, decoder) if is_split else None,
        {role: join_names([path.name for path in paths], 2) for role, paths in splits.items()},
        describe_ignored([*unused, *root.entries.images], "not a scene's database"),
    )


def _get_scene(database: Path) -> str:
    return re.sub(r"(_train|_val)?(_lmdb)?$", "", database.name)


def _open_databases(databases: list[Path], decoder: Decoder) -> ImageStream:
    counts = []
    for database in databases:
        with _reading(database) as records:
            counts.append(records.stat()["entries"])
    classes = tuple(dict.fromkeys(map(_get_scene, databases)))
    labels = np.repeat([classes.index(_get_scene(database)) for database in databases], counts)

    def encoded() -> Iterator[memoryview]:
        for database in databases:
            with _reading(database) as records:
                yield from records.cursor().iternext(keys=False)

    def stream(rows: NDArray[np.int64]) -> ImageStream:
        def read() -> Iterator[Pixels]:
            chosen = compress(encoded(), np.isin(np.arange(len(labels)), rows))
            return (decoder.decode(io.BytesIO(record)) for record in chosen)

        return ImageStream(
            read,
            labels[rows],
            classes,
            subset_fn=lambda keep: stream(rows[keep]),
            is_image_files=True,
        )

    return stream(np.arange(len(labels)))


@contextmanager
def _reading(database: Path) -> Iterator[Any]:
    import lmdb  # here, since a GPU machine may have PyTorch alone

    try:
        with (
            lmdb.open(str(database), readonly=True, lock=False) as opened,
            opened.begin(buffers=True) as records,
        ):
            yield records
    except lmdb.Error as error:
        raise InputError(f"cannot read the database {database}: {error}") from error
