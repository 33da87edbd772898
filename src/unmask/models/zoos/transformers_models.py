"""Image classifiers of Hugging Face `transformers`, from the Hub or a directory.

No code from a repository runs, and only safetensors weights are read.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from unmask.errors import InputError
from unmask.models.optional_imports import import_optional
from unmask.models.preprocessing import Preprocessing
from unmask.models.state_dict import WeightsFile

CONFIG_FILENAME = "config.json"
DOWNLOAD_PATTERNS = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
CHECK_IMAGE_SIZES = ((48, 64), (64, 48))
NORMALIZATION_DECIMALS = 5
NORMALIZATION_TOLERANCE = 1e-3


class TransformersClassifier(nn.Module):
    """Returns the logits of `model`, which takes BGR images if `flips_channels`."""

    def __init__(self, model: nn.Module, flips_channels: bool) -> None:
        super().__init__()
        self.model, self._flips_channels = model, flips_channels

    def forward(self, images: Tensor) -> Tensor:
        pixel_values = images.flip(1) if self._flips_channels else images
        logits: Tensor = self.model(pixel_values=pixel_values, return_dict=True).logits
        return logits


def load_transformers_model(
    name: str, weights: WeightsFile | None
) -> tuple[nn.Module, Preprocessing | None]:
    """Load `ID` or `ID@REVISION` from the Hub or its cache."""
    if weights is not None:
        raise InputError("a transformers model includes its weights; omit weights")
    import_optional("transformers", "transformers")
    from huggingface_hub import snapshot_download

    # `from_pretrained` would ask a web service to convert a repository without safetensors.
    repository, _, revision = name.partition("@")
    directory = snapshot_download(
        repository, revision=revision or None, allow_patterns=DOWNLOAD_PATTERNS
    )
    return load_transformers_directory(Path(directory), f"transformers/{name}")


def load_transformers_directory(
    directory: Path, name: str
) -> tuple[nn.Module, Preprocessing | None]:
    """Load the output of `save_pretrained`. It has no preprocessing without an image processor."""
    transformers = import_optional("transformers", "transformers")
    if not any(directory.glob("model*.safetensors")):
        raise InputError(f"{name} has no model.safetensors; pickled weights are not loaded")
    options = {"trust_remote_code": False, "local_files_only": True}
    try:
        _check_config(directory, name)
        # A configuration could name an attention kernel to download.
        model, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
            directory,
            use_safetensors=True,
            attn_implementation="eager",
            output_loading_info=True,
            **options,
        )
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise InputError(
                f"{name} is not a trained classifier: it lacks {', '.join(missing_keys[:3])}"
            )
        if not any(directory.glob("*processor_config.json")):
            return TransformersClassifier(model, False).eval(), None
        processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
        flips_channels = bool(getattr(processor, "do_flip_channel_order", False))
        if flips_channels:  # in the model, so that it applies to arrays as well as to files
            processor.do_flip_channel_order = False
        classifier = TransformersClassifier(model, flips_channels)
        return classifier.eval(), _create_preprocessing(processor, name)
    except InputError:
        raise
    except Exception as error:  # the library has no common exception type
        raise InputError(f"cannot load {name}: {' '.join(str(error).split())}") from error


def _check_config(directory: Path, name: str) -> None:
    """Reject a configuration that selects code or weights outside the library and `directory`."""
    config = json.loads((directory / CONFIG_FILENAME).read_text())
    if (
        "auto_map" in config
        or "quantization_config" in config
        or "transformers_weights" in config
        or (directory / "adapter_config.json").exists()
    ):
        raise InputError(
            f"{name} requires custom code, a quantizer or an adapter; if you trust it, load it in "
            "a function and specify file.py:name as the model"
        )


def _create_preprocessing(processor: Any, name: str) -> Preprocessing:
    """Split `processor` into its resize and crop, and a normalization measured on its outputs."""

    def process_image(image: Image.Image) -> Tensor:
        pixel_values: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
        return pixel_values.double()

    black, white = (
        process_image(Image.new("RGB", CHECK_IMAGE_SIZES[0], color)).flatten(1).median(1).values
        for color in ("black", "white")
    )
    std = 1 / (white - black)
    mean = -black * std
    transform, sizes = partial(_resize_and_crop, processor), set()
    for size in CHECK_IMAGE_SIZES:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        pixels = torch.tensor(np.asarray(transform(image)) / 255)
        actual = ((pixels - mean) / std).permute(2, 0, 1)
        sizes.add((pixels.shape[0], pixels.shape[1]))
        is_equal = torch.allclose(actual, process_image(image), atol=NORMALIZATION_TOLERANCE)
        if len(sizes) > 1 or not is_equal:
            raise InputError(
                f"the image processor of {name} is not a resize to one size followed by a "
                "normalization; apply it in a function and specify file.py:name as the model"
            )
    mean_values, std_values = (
        tuple(round(value, NORMALIZATION_DECIMALS) + 0.0 for value in values.tolist())
        for values in (mean, std)
    )
    # `transformers.image_utils.load_image` rotates by the EXIF tag.
    return Preprocessing(transform, sizes.pop(), mean_values, std_values, True)


def _resize_and_crop(processor: Any, image: Image.Image) -> Image.Image:
    options = {"include_top": False} if hasattr(processor, "include_top") else {}  # EfficientNet
    outputs = processor(
        image.convert("RGB"), do_rescale=False, do_normalize=False, return_tensors="pt", **options
    )
    pixels = outputs["pixel_values"][0].float().round().clamp(0, 255).to(torch.uint8)
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())
