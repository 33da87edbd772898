"""Run an ONNX file with ONNX Runtime, and differentiate a PyTorch conversion of it."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from unmask.errors import InputError
from unmask.models.cuda_graph import format_error_summary
from unmask.models.exported.static_batch import (
    GraphModel,
    call_in_batches,
    create_check_images,
    have_close_outputs,
)
from unmask.models.file_type import check_is_binary
from unmask.models.isolation import Model
from unmask.models.optional_imports import import_optional
from unmask.models.outputs import extract_scores

INPUT_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
}
CHANNEL_COUNTS = (1, 3)
CHECK_IMAGE_COUNT = 5
APPROXIMATION_TOLERANCE = 0.25  # of the standard deviation of the scores; above int8's error
ERROR_LOG_SEVERITY = 4  # ONNX Runtime's failures are exceptions too

_is_searching = ContextVar("is_searching", default=False)


class OnnxModel(GraphModel):
    """An ONNX classifier. Its outputs are ONNX Runtime's, unless gradients are required.

    Attributes:
        network: The conversion to PyTorch; None for a black box.
        external_paths: The files of the tensors that are stored outside the model's file.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        onnx, runtime = (import_optional(name, "onnx") for name in ("onnx", "onnxruntime"))
        check_is_binary(path)
        try:
            proto = onnx.load(path, format="protobuf", load_external_data=False)
            self.external_paths = _list_external_paths(onnx, proto, path.parent)
            # It rejects locations outside the directory.
            onnx.load_external_data_for_model(proto, str(path.parent))
            session = _create_session(runtime, path)
        except Exception as error:  # protobuf, ONNX and ONNX Runtime share no exception type
            raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from error
        self._get_session = lambda: session  # shared between copies; it cannot be pickled
        self._read_input(path, session.get_inputs())
        digest = hashlib.sha256()
        for file_path in (path, *self.external_paths):
            with file_path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        self.register_digest(digest.digest())
        self.network: nn.Module | None = None
        self._is_exact = False
        if reason := self._convert_network(proto):
            self.network, self.is_black_box = None, True
            self.static_batch_size = None
            warnings.warn(f"{path} is evaluated as a black box: {reason}", stacklevel=2)

    def forward(self, images: Tensor) -> Tensor:
        self.check_image_shape(images)
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        if self.network is None or not (needs_gradient or _is_searching.get()):
            return self._run_runtime(images)
        scores: Tensor = call_in_batches(self._run_network, images, self.static_batch_size)
        if not self._is_exact:  # the conversion supplies only the gradient
            scores = scores.clone()
            with _hide_operators():
                scores.data.copy_(self._run_runtime(images))
        return scores

    def _read_input(self, path: Path, inputs: Any) -> None:
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_DTYPES:
            found = ", ".join(f"{node.name} {node.type} {node.shape}" for node in inputs)
            raise InputError(
                f"{path} must have one input, of float N×C×H×W or N×H×W×C images; it has {found}"
            )
        self._input_name, self._input_dtype = inputs[0].name, INPUT_DTYPES[inputs[0].type]
        batch_size, *shape = (size if isinstance(size, int) else None for size in inputs[0].shape)
        self._is_nhwc = shape[2] in CHANNEL_COUNTS and shape[0] not in CHANNEL_COUNTS
        self.image_shape = (shape[2], *shape[:2]) if self._is_nhwc else tuple(shape)
        self._file_batch_size = batch_size

    def _convert_network(self, proto: Any) -> str | None:
        """Set `network` to a conversion that reproduces the scores, or return why there is none."""
        from unmask.models.exported.onnx_conversion import convert_model

        batch_size = self._file_batch_size
        image_count = batch_size + 2 if batch_size else CHECK_IMAGE_COUNT
        images = create_check_images(max(CHECK_IMAGE_COUNT, image_count), self.image_shape)
        expected = self._run_runtime(images)
        reason = None
        # First with the batch size as a variable, which is much faster.
        for static_batch_size in dict.fromkeys([None, batch_size]):
            self.static_batch_size = static_batch_size
            try:
                self.network, is_quantized = convert_model(
                    proto, None if static_batch_size else batch_size
                )
                with torch.no_grad():
                    actual = call_in_batches(self._run_network, images, static_batch_size)
            except InputError:
                raise
            except Exception as error:  # the converter raises any type for an unsupported graph
                reason = f"its conversion to PyTorch failed ({format_error_summary(error)})"
                continue
            self._is_exact = not is_quantized and have_close_outputs(expected, actual)
            if have_close_outputs(expected, actual, APPROXIMATION_TOLERANCE):
                return None
            reason = "its conversion to PyTorch gives other outputs than ONNX Runtime"
        return reason

    def _run_network(self, images: Tensor) -> Tensor:
        assert self.network is not None
        outputs = self.network(images.permute(0, 2, 3, 1) if self._is_nhwc else images)
        return self._select_scores(outputs if isinstance(outputs, list) else [outputs])

    def _run_runtime(self, images: Tensor) -> Tensor:
        session = self._get_session()

        def run_batch(batch: Tensor) -> Tensor:
            batch = batch.permute(0, 2, 3, 1) if self._is_nhwc else batch
            try:
                arrays = session.run(None, {self._input_name: batch.contiguous().numpy()})
            except Exception as error:  # its exceptions derive from `Exception` directly
                raise InputError(f"ONNX Runtime fails: {' '.join(str(error).split())}") from error
            return self._select_scores(
                [array if isinstance(array, list) else torch.from_numpy(array) for array in arrays]
            )

        with _hide_operators():
            inputs = images.detach().to("cpu", self._input_dtype)
            scores: Tensor = call_in_batches(run_batch, inputs, self._file_batch_size)
            return scores.to(images.device)

    def _select_scores(self, outputs: list[Any]) -> Tensor:
        if len(outputs) == 1:
            return extract_scores(outputs[0])
        names = [output.name for output in self._get_session().get_outputs()]
        try:
            return extract_scores(dict(zip(names, outputs, strict=True)))
        except InputError as error:
            raise InputError(
                f"the class scores are ambiguous among the ONNX outputs {', '.join(names)}; "
                "name that output 'logits', or keep only it with onnx.utils.extract_model"
            ) from error


class SearchModel(nn.Module):
    """Calls `model` with each `OnnxModel` in it running its conversion, even without gradients."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        token = _is_searching.set(True)
        try:
            return self.model(images)
        finally:
            _is_searching.reset(token)


@contextmanager
def _hide_operators() -> Iterator[None]:
    """Bypass BPDA and the recorder, which would intercept the conversions from and to NumPy."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _create_session(runtime: Any, path: Path) -> Any:
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = ERROR_LOG_SEVERITY
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would take the cores from PyTorch.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _list_external_paths(onnx: Any, proto: Any, directory: Path) -> tuple[Path, ...]:
    helper = onnx.external_data_helper
    tensors = filter(helper.uses_external_data, helper._get_all_tensors(proto))
    locations = {helper.ExternalDataInfo(tensor).location for tensor in tensors}
    return tuple(directory / location for location in sorted(locations))
