"""Where RobustBench's weights files are. The driver imports this module, so it needs no PyTorch."""

import re
from pathlib import Path

from unmask.errors import InputError, format_suggestion

MODEL_DIRECTORY = Path("models")  # RobustBench's default, relative to the working directory
# RobustBench's directory for each threat model, by lower-case name.
THREAT_MODELS = {
    "linf": "Linf",
    "l2": "L2",
    "corruptions": "corruptions",
    "corruptions_3d": "corruptions",
}


def parse_robustbench_name(name: str) -> tuple[str, str, str]:
    """Split `DATA/NORM/NAME`, with the threat model spelled as RobustBench's directory."""
    parts = name.split("/")
    if len(parts) != 3 or not all(parts):
        raise InputError(f"model 'robustbench/{name}' must be written robustbench/DATA/NORM/NAME")
    dataset, threat_model, model_name = parts
    if threat_model.lower() not in THREAT_MODELS:
        hint = format_suggestion(threat_model, dict.fromkeys(THREAT_MODELS.values()))
        raise InputError(f"RobustBench has no threat model '{threat_model}'; {hint}")
    return dataset, THREAT_MODELS[threat_model.lower()], model_name


def get_robustbench_weights_paths(name: str) -> list[Path]:
    """Return the existing weights files of `robustbench/DATA/NORM/NAME`, under `MODEL_DIRECTORY`.

    An ensemble has one file per member. Any other model name has none.
    """
    library, _, rest = name.partition("/")
    if library != "robustbench":
        return []
    try:
        dataset, threat_model, model_name = parse_robustbench_name(rest)
    except InputError:  # the loader reports it, unless `name` is the path of a user's file
        return []
    pattern = re.compile(rf"{re.escape(model_name)}\.pt(_m\d+\.pt)?")
    paths = (MODEL_DIRECTORY / dataset / threat_model).glob("*.pt")
    return sorted(path for path in paths if pattern.fullmatch(path.name) and path.is_file())
