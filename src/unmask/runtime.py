"""What a result was computed with.

For our own processes; the library leaves a caller's settings alone.
"""

import atexit
import gc
import os
import platform
import sys
from functools import cache
from importlib.metadata import version

VERSION_VARIABLE = "UNMASK_VERSION"  # a cluster's workers run the driver's code, installed or not


def get_environment_info(device: str) -> dict[str, str]:
    if device.startswith("cuda"):
        import torch

        device = torch.cuda.get_device_name(device)
    own = {"unmask": os.environ.get(VERSION_VARIABLE) or version("unmask")}
    libraries = {name: version(name) for name in ("torch", "numpy")}
    return own | libraries | {"python": platform.python_version(), "device": device}


@cache
def reduce_gc_frequency() -> None:
    """Python's own rate, and its last sweep, add a third to importing PyTorch, Ray and MLflow."""
    gc.set_threshold(100_000)
    atexit.register(_skip_last_sweep)


def _skip_last_sweep() -> None:
    if "triton" not in sys.modules:  # it would print pages about leaks
        gc.freeze()
