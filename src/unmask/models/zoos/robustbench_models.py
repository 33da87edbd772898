"""RobustBench's models, through its own loader. They normalize their own input."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from unmask import registry
from unmask.errors import InputError, format_suggestion
from unmask.models.preprocessing import Preprocessing
from unmask.models.state_dict import WeightsFile, read_content
from unmask.models.zoos.robustbench_files import MODEL_DIRECTORY, parse_robustbench_name


def load_robustbench_model(
    name: str, weights: WeightsFile | None
) -> tuple[nn.Module, Preprocessing | None]:
    if weights is not None:
        raise InputError("write robustbench/DATA/NORM/NAME, without weights: it loads its own")
    dataset, threat_model, model_name = parse_robustbench_name(name)
    robustbench = import_robustbench()
    preprocessing = get_robustbench_preprocessing(dataset, threat_model, model_name)
    with _redirect_weights_files(robustbench.utils.download_gdrive_new) as directory:
        return robustbench.load_model(model_name, directory, dataset, threat_model), preprocessing


def import_robustbench() -> Any:
    if "autoattack" not in sys.modules and importlib.util.find_spec("autoattack") is None:
        # RobustBench 1.1.1 installs pyautoattack but imports it under its older name.
        for module in ("autoattack", "autoattack.state"):
            sys.modules[module] = importlib.import_module(f"py{module}")
    try:
        return importlib.import_module("robustbench")
    except ImportError as error:
        raise InputError(
            f"RobustBench's loader is missing ({error}); docs/audit.md says how to install it"
        ) from error


def get_robustbench_preprocessing(
    dataset: str, threat_model: str, model_name: str
) -> Preprocessing | None:
    """Return the transform of RobustBench's own benchmark, or None if it does not resize."""
    robustbench = import_robustbench()
    keys = []
    models = robustbench.model_zoo.model_dicts
    for kind, name in (("data set", dataset), ("threat model", threat_model)):
        known = {key.value: key for key in models}
        if name not in known:
            raise InputError(
                f"RobustBench has no {kind} '{name}'; {format_suggestion(name, known)}"
            )
        keys.append(known[name])
        models = models[known[name]]
    if model_name not in models:
        hint = format_suggestion(model_name, models)
        raise InputError(f"RobustBench has no {dataset}/{threat_model}/{model_name}; {hint}")
    transform = robustbench.data.get_preprocessing(*keys, model_name, None)
    return Preprocessing.from_compose(transform) if len(transform.transforms) > 1 else None


@contextmanager
def _redirect_weights_files(download: Callable[[str, Path], None]) -> Iterator[Path]:
    """Yield an empty model directory, whose files are read from `registry.local_path` instead.

    The loader finds every file missing there and requests its download, which is the only
    point at which its path can be replaced.
    """
    from unittest.mock import patch

    local_paths: dict[Path, Path] = {}

    def download_if_missing(file_id: str, requested_path: str | Path) -> None:
        user_path = MODEL_DIRECTORY / Path(requested_path).relative_to(directory)
        local_paths[Path(requested_path)] = path = registry.get_local_path(user_path)
        if path.is_file():
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            download(file_id, path)
        except Exception as error:  # gdown and its HTTP client have their own types
            raise InputError(
                f"{user_path} is missing, and its download from Google Drive (id {file_id}) "
                f"failed: {' '.join(str(error).split())}"
            ) from error

    def read_checkpoint(requested_path: str | Path, **_: object) -> Any:
        try:
            return read_content(local_paths.get(Path(requested_path), Path(requested_path)))
        except InputError as error:
            raise InputError(
                f"{error}. If its download was incomplete, delete the file to download it again"
            ) from error

    with (
        TemporaryDirectory() as directory,
        patch("robustbench.utils.download_gdrive_new", download_if_missing),
        # Many of its files are in the format that PyTorch no longer opens safely.
        patch("torch.load", read_checkpoint),
    ):
        yield Path(directory)
