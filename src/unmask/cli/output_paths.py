"""Reject output paths of `unmask audit` that would modify an input or an unrelated file."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from unmask import registry
from unmask.errors import InputError
from unmask.evaluation.evidence.paths import validate_png_directory
from unmask.models import CHECKPOINT_FILENAME

RESULT_KEYS = {"format", "attack", "eps", "robust_accuracy", "clean_right", "broken_by"}
HEADER_BYTES = 4096
FIGURE_CREATOR = re.compile(rb"/Creator \(Unmask\)|tEXtSoftware\0Unmask")  # in a PDF or PNG
REPORT_HEADER = re.compile(
    rb"\s*<!doctype html>.*content=\"default-src 'none'; img-src data:;.*<title>Audit of ",
    re.DOTALL,
)


def list_input_paths(
    models: Iterable[str | None], weights: Iterable[Path | None], data: str
) -> list[Path]:
    """Return the files and directories that the options name.

    Files that are reached by an import need no entry: none is recognized as an earlier output.
    """
    paths = [path.expanduser() for path in weights if path]
    for name in filter(None, models):
        path = _get_path(name)
        # A directory without a checkpoint only has the same name as a library's model.
        if not path.is_dir() or (path / CHECKPOINT_FILENAME).is_file():
            paths.append(path)
    if data not in registry.BUILT_IN["data source"]:
        paths.append(_get_path(data))
    return [path for path in paths if path.exists()]


def check_output_paths(
    outputs: Iterable[tuple[str, Path | None]],
    inputs: Iterable[Path],
    png_directory: Path | None = None,
) -> None:
    """Raise an `InputError` unless each option's output is safe to write.

    `png_directory` is the output of `--adversarial`, if that is a directory.
    """
    # Identities cover hard links and case-insensitive file systems. A directory's entries are
    # included, since they may be links to elsewhere.
    input_by_identity = {
        identity: path
        for path in inputs
        for entry in (path, *(path.iterdir() if path.is_dir() else ()))
        if (identity := _get_identity(entry))
    }
    option_by_target: dict[object, str] = {}
    for option, path in outputs:
        if path is None:
            continue
        target = path.resolve()
        is_directory = option == "--adversarial" and png_directory is not None
        if png_directory and png_directory.resolve() in target.parents:
            raise InputError(f"{option} {path} is inside the directory of --adversarial")
        if (target.is_dir() and not is_directory) or not target.parent.is_dir():
            raise InputError(
                f"{option} {path} is a directory, or its parent directory does not exist"
            )
        if option != "--adversarial" and _is_stream(path):
            continue
        # A link inside an input counts, wherever it points.
        lexical_parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
        for location in (target, *target.parents, *lexical_parents):
            if input_path := input_by_identity.get(_get_identity(location) or (-1, -1)):
                raise InputError(
                    f"{option} {path} would overwrite or change the input {input_path}; "
                    "choose a path outside it"
                )
        other_option = option_by_target.setdefault(_get_identity(target) or target, option)
        if other_option != option:
            raise InputError(f"{option} {path} would overwrite the output of {other_option}")
        if is_directory:
            validate_png_directory(path)
        elif target.exists() and not _is_earlier_output(option, target):
            raise InputError(
                f"{option} {path} would overwrite a file that is not an earlier output of "
                f"{option}; delete it or choose another path"
            )
        write_target = target if target.exists() and option != "--adversarial" else target.parent
        if not os.access(write_target, os.W_OK):
            raise InputError(f"{option} {path}: {write_target} is not writable")


def _get_path(name: str) -> Path:
    file = name.rpartition(":")[0]
    return Path(file if registry.is_reference(name) and file.endswith(".py") else name).expanduser()


def _get_identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _is_stream(path: Path) -> bool:
    """Return whether writing to `path` replaces no stored data, as with /dev/stdout or a pipe."""
    return path.is_char_device() or path.is_fifo() or path == Path("/dev/stdout")


def _is_earlier_output(option: str, path: Path) -> bool:
    """An empty file, as from `mktemp`, counts too: no data can be lost."""
    is_readable = path.is_file() and os.access(path, os.R_OK)
    return is_readable and (path.stat().st_size == 0 or RECOGNIZERS[option](path))


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def _is_result(path: Path) -> bool:
    with suppress(ValueError, RecursionError):
        if _read_header(path).startswith(b'{"format": '):
            return RESULT_KEYS.issubset(json.loads(path.read_bytes()))
    return False


def _is_report(path: Path) -> bool:
    return REPORT_HEADER.match(_read_header(path)) is not None


def _is_adversarial_file(path: Path) -> bool:
    from unmask.data.sources.npz import is_written_by_unmask  # NumPy would slow down --help

    return is_written_by_unmask(path)


def _is_distance_table(path: Path) -> bool:
    return _read_header(path).startswith(b"index,label,norm,distance\n")


def _is_curve(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        return _read_header(path).startswith(b"defence,norm,eps,")
    return FIGURE_CREATOR.search(path.read_bytes()) is not None


def _is_unedited_model_info(path: Path) -> bool:
    """Once its author has filled in the paper's details, an entry holds the user's data."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        entry = json.loads(_read_header(path))
        is_edited = any(entry[key] for key in ("link", "name", "authors", "venue", "architecture"))
        return " of Unmask " in entry["footnote"] and not is_edited
    return False


RECOGNIZERS: dict[str, Callable[[Path], bool]] = {
    "--json": _is_result,
    "--report": _is_report,
    "--distances": _is_distance_table,
    "--curve": _is_curve,
    "--robustbench": _is_unedited_model_info,
    "--adversarial": _is_adversarial_file,
}
