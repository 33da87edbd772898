"""What `unmask init --preset` writes as `params.yaml`."""

from pathlib import Path

PRESETS_DIRECTORY = Path(__file__).resolve().parent


def list_preset_names() -> list[str]:
    return sorted(each.stem for each in PRESETS_DIRECTORY.glob("*.yaml"))
