"""The options that `unmask audit` and `unmask verify` share, and their error handling."""

import re
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from unmask.epsilon import parse_number
from unmask.errors import InputError, UnmaskError

LIST_OPTIONS = ("--mean", "--std", "--surrogate-mean", "--surrogate-std", "--size")
UNEXPECTED_ERROR_STATUS = 3  # Python's default status, 1, means a failed check

ModelOption = Annotated[
    str,
    Option(
        help="file.py:name, module:name, timm/NAME, torchvision/NAME, transformers/ID, "
        "robustbench/DATA/NORM/NAME, a .pt2 or .onnx file, or the directory of a transformers "
        "model or of one trained by the pipeline."
    ),
]
DataOption = Annotated[
    str, Option(help="An .npz file, an image directory, or a name such as cifar10.")
]
WeightsOption = Annotated[Path | None, Option(help="A safetensors, PyTorch or Lightning file.")]
WeightsEntryOption = Annotated[
    str | None, Option(help="The state dict to load from --weights, such as state_dict_ema.")
]
MeanOption = Annotated[
    str | None, Option(help="The normalization mean: one value, or one per channel.")
]
StdOption = Annotated[str | None, Option(help="The normalization standard deviation, like --mean.")]
SizeOption = Annotated[str | None, Option(help="Resize and crop to this side length, or to HxW.")]
CropOption = Annotated[
    float | None, Option(min=0.1, max=1, help="The fraction of the resized image to keep.")
]
ChannelsOption = Annotated[int | None, Option(help="Convert to grayscale (1) or RGB (3).")]
RejectClassOption = Annotated[
    int | None, Option(help="The index of the output that rejects an input.")
]
BatchSizeOption = Annotated[int | None, Option(min=1)]
DeviceOption = Annotated[
    str | None, Option(help="One, or several: cuda:0,cuda:1. Defaults to a GPU if there is one.")
]
ProgressOption = Annotated[
    bool | None,
    Option(help="Show the progress of a long run on stderr. By default, only in a terminal."),
]


def validate_channels(channels: int | None) -> None:
    if channels not in (None, 1, 3):
        raise InputError(f"--channels {channels} must be 1 or 3")


def report_unexpected_errors[**P](command: Callable[P, None]) -> Callable[P, None]:
    @wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except UnmaskError, typer.Exit:
            raise
        except (Exception, SystemExit) as error:  # a model's file may call sys.exit
            traceback.print_exc()
            raise typer.Exit(UNEXPECTED_ERROR_STATUS) from error

    return run_command


def join_list_arguments(arguments: list[str]) -> list[str]:
    """Rewrite `--mean 0.5 0.4 0.3` as `--mean 0.5,0.4,0.3`."""
    joined: list[str] = []
    for argument in arguments:
        if len(joined) > 1 and joined[-2] in LIST_OPTIONS and not argument.startswith("-"):
            joined[-1] += f",{argument}"
        else:
            joined.append(argument)
    return joined


def parse_numbers(text: str | None) -> list[float] | None:
    if text is None:
        return None
    return [parse_number(token) for token in re.findall(r"[^\s,()\[\]]+", text)]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    dimensions = re.split(r"[x×,\s]+", text.strip().lower())
    if len(dimensions) > 2 or not all(
        dimension.isdecimal() and 0 < int(dimension) <= 4096 for dimension in dimensions
    ):
        raise InputError(
            f"--size {text} must be one or two side lengths of up to 4096 pixels: 224 or 96x128"
        )
    return int(dimensions[0]), int(dimensions[-1])
