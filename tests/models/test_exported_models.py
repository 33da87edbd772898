"""Each exported form of a network gives the outputs and the audit result of the module."""

import copy
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F

import unmask
from unmask.errors import InputError
from unmask.models.adapter.probing import adapt_model_on_device, compute_model_logits
from unmask.models.digest import compute_weights_digest
from unmask.models.loading import load_model
from unmask.models.normalization import Normalized

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
EPS = 0.06
IMAGE_COUNT = 48


class Masked(nn.Module):
    """Rounds its input and saturates its softmax, so that standard gradients are zero."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        with torch.no_grad():
            images = (images * 64).round() / 64
        return (self.network(images) * 1000).softmax(1)


class Lambda(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, images):
        return self.function(self.network, images)


@pytest.fixture(scope="module")
def small_digits(digit_tensors):
    images, labels = digit_tensors
    return F.avg_pool2d(images[:, :, 2:-2, 2:-2], 3), labels


@pytest.fixture(scope="module")
def batch(small_digits):
    return tuple(tensor[::4][:IMAGE_COUNT] for tensor in small_digits)


@pytest.fixture(scope="module")
def network(small_digits):
    images, labels = small_digits
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(8 * 6 * 6, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


def export_program(model, batch_size=None):
    dynamic_shapes = None if batch_size else ({0: torch.export.Dim.DYNAMIC},)
    example = torch.rand(batch_size or 2, 1, 8, 8)
    return torch.export.export(model, (example,), dynamic_shapes=dynamic_shapes)


def save_pt2(program, directory):
    torch.export.save(program, directory / "model.pt2")
    return directory / "model.pt2"


def save_onnx(model, directory, batch_size=None, shape=(1, 8, 8), **options):
    axes = None if batch_size else {"images": {0: "batch"}}
    path, example = directory / "model.onnx", torch.rand(batch_size or 2, *shape)
    torch.onnx.export(
        model.eval(),
        example,
        path,
        input_names=["images"],
        dynamic_axes=axes,
        dynamo=False,
        **options,
    )
    return path


def replace_members(path, replacements):
    """Rewrite each member of an archive whose name ends in a key of `replacements`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            for suffix, replace_content in replacements.items():
                content = replace_content(content) if name.endswith(suffix) else content
            archive.writestr(name, content)


def wrap_in_function(module):
    return lambda images: module(images)


def require_four_images(network, images):
    return network(images + torch.zeros(4, 1, 1, 1))


FORMS = {
    "dict": lambda model, _: lambda images: {"logits": model(images), "input": images.flatten(1)},
    "program": lambda model, _: export_program(model),
    "static module": lambda model, _: Normalized(export_program(model, 1).module(), 0, 1),
    "function": lambda model, _: wrap_in_function(export_program(model, 4).module()),
    "unscalable": lambda model, _: export_program(Lambda(model, require_four_images), 4),
    "pt2": lambda model, path: load_model(save_pt2(export_program(model, 4), path)).model,
    "decomposed pt2": lambda model, path: (
        load_model(save_pt2(export_program(model).run_decompositions(), path)).model
    ),
    "onnx": lambda model, path: load_model(save_onnx(model, path)).model,
    "static onnx": lambda model, path: load_model(save_onnx(model, path, 1)).model,
}


@pytest.fixture(scope="module", params=["plain", "masked"])
def reference(request, network, batch):
    model = network if request.param == "plain" else Masked(network).eval()
    result = unmask.audit(model, *batch, EPS)
    assert 0.1 < result.robust_accuracy < result.clean_accuracy - 0.1
    assert result.masking_suspected == (request.param == "masked")
    return model, result


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_audit_result_of_the_module(reference, batch, tmp_path, form):
    model, expected = reference
    result = unmask.audit(FORMS[form](model, tmp_path), *batch, EPS)
    assert result.broken_by.count("") == expected.broken_by.count("")
    assert (result.verdict, result.is_reliable) == (expected.verdict, True)
    assert result.tally.is_obstructed == expected.tally.is_obstructed
    with torch.no_grad():
        is_correct = model(result.adversarial).argmax(1) == batch[1]
    assert is_correct.tolist() == list(map(bool, result.robust))


def test_exported_models_serve_as_surrogate_and_stand_in(network, batch, tmp_path):
    def black_box(images):
        return torch.from_numpy(network(images.detach()).detach().numpy())

    expected = unmask.audit(network, *batch, EPS)
    result = unmask.audit(
        black_box,
        *batch,
        EPS,
        surrogate=export_program(network, 1),
        stand_in=load_model(save_onnx(network, tmp_path)).model,
    )
    assert result.robust_accuracy == expected.robust_accuracy


def test_the_official_autoattack_runs_on_a_structured_static_program(network, batch):
    program = export_program(Lambda(network, lambda model, images: (model(images), images)), 1)
    images, labels = (tensor[:4] for tensor in batch)
    assert unmask.attack("autoattack", program, images, labels, 0.5).robust_accuracy == 0


def test_an_exported_module_is_unchanged_afterwards(network, batch):
    module = export_program(network, 4).module()
    attributes = dict(vars(module))
    with adapt_model_on_device(module, batch[0]) as adapter:
        assert adapter.properties.static_batch_size is None
    assert vars(module) == attributes
    with pytest.raises((AssertionError, RuntimeError)):
        module(batch[0])


@pytest.mark.parametrize("layer_index", [1, 4], ids=["batch_norm", "dropout"])
def test_a_program_in_training_mode_is_rejected(network, batch, tmp_path, layer_index):
    model = copy.deepcopy(network)
    model[layer_index].train()
    program = export_program(model)
    with pytest.raises(InputError, match="training mode"):
        unmask.audit(program, *batch, EPS)
    with pytest.raises(InputError, match="training mode"):
        load_model(save_pt2(program, tmp_path))


def test_a_program_with_deliberate_dropout_is_randomized(network, batch, tmp_path):
    model = Lambda(network, lambda model, images: model(F.dropout(images, 0.2, training=True)))
    loaded = load_model(save_pt2(export_program(model.eval()), tmp_path))
    with adapt_model_on_device(loaded.model, batch[0]) as adapter:
        assert adapter.properties.is_stochastic


def test_pt2_supports_branches_lists_and_named_outputs(network, batch, tmp_path):
    def classify(model, images):
        left, right = images.clamp(max=float("inf")).chunk(2, 3)
        images = torch.cat([left, right], 3) * torch.tensor([0.9])
        images = torch.cond(images.sum() > 0, lambda x: x + 0.1, lambda x: x - 1, (images,))
        return {"features": images.flatten(1).max(1).values, "logits": model(images)}

    model = Lambda(network, classify).eval()
    loaded = load_model(save_pt2(export_program(model), tmp_path))
    assert loaded.input_shape == (1, 8, 8)
    assert torch.allclose(loaded.model(batch[0])["logits"], model(batch[0])["logits"])
    with pytest.raises(InputError, match="exported for images of shape 1×8×8, not 3×8×8"):
        compute_model_logits(loaded.model, torch.rand(8, 3, 8, 8))


def test_the_digest_of_a_pt2_file_covers_its_graph(network, tmp_path):
    def compute_digest(scale):
        model = Lambda(network, lambda model, images: model(images * scale))
        return compute_weights_digest(load_model(save_pt2(export_program(model), tmp_path)).model)

    assert compute_digest(0.5) == compute_digest(0.5) != compute_digest(0.6)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_a_pt2_file_runs_none_of_its_code(network, batch, tmp_path):
    marker_path, pickled = tmp_path / "marker", io.BytesIO()
    torch.save(CreatesFile(marker_path), pickled)
    source = f"open({str(marker_path)!r}, 'w')"

    def insert_source(content):
        program = json.loads(content.replace(b"Symbol(", f"{source} and Symbol(".encode()))
        return json.dumps(program | {"guards_code": [source]})

    path = save_pt2(export_program(network), tmp_path)
    replace_members(path, {"model.pt": lambda _: pickled.getvalue(), "model.json": insert_source})
    assert torch.allclose(load_model(path).model(batch[0]), network(batch[0]))
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("member", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "pickled object"),
        ("model.json", b"torch.ops.aten.relu_.default", b"torch.load", "operator torch.load"),
        ("model.json", b"aten.relu_.default", b"aten.from_file.default", "operator .*from_file"),
        ("model.json", b"aten.relu_.default", b"aten.save.default", "operator .*save"),
        ("model.json", b"graph_module", b"other", "not a valid archive"),
    ],
)
def test_unsupported_pt2_content_is_rejected(network, tmp_path, member, old, new, message):
    path = save_pt2(export_program(network), tmp_path)
    replace_members(path, {member: lambda content: content.replace(old, new)})
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_onnx_with_nhwc_input_a_static_batch_and_external_data(network, batch, tmp_path):
    def classify(model, images):
        return model[4:](model[:3](images.permute(0, 3, 1, 2)).reshape(4, -1))

    path = save_onnx(Lambda(network, classify), tmp_path, 4, (8, 8, 1))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    loaded = load_model(path)
    assert (loaded.input_shape, loaded.files) == ((1, 8, 8), (tmp_path / "weights.bin",))
    assert loaded.model.static_batch_size is None and not loaded.model.is_black_box
    images = batch[0][:7]
    assert torch.allclose(compute_model_logits(loaded.model, images), network(images), atol=1e-4)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin"):
        load_model(path)


def test_a_static_onnx_transformer_runs_at_any_batch_size(batch, tmp_path):
    sizes = {"img_size": 8, "patch_size": 4, "in_chans": 1, "embed_dim": 8, "num_heads": 2}
    model = VisionTransformer(**sizes, depth=1, num_classes=10).eval()
    torch.onnx.export(export_program(model, 1), f=tmp_path / "model.onnx", verbose=False)
    loaded = load_model(tmp_path / "model.onnx").model
    assert loaded.static_batch_size is None and not loaded.is_black_box
    assert torch.allclose(compute_model_logits(loaded, batch[0]), model(batch[0]), atol=1e-5)


def test_onnx_predictions_are_those_of_the_runtime(network, batch, tmp_path):
    model = load_model(save_onnx(network, tmp_path)).model
    model.network.register_forward_hook(lambda module, inputs, outputs: -outputs)
    result = unmask.attack("pgd", model, *batch, 0.001)
    assert result.clean_predictions == network(batch[0]).argmax(1).tolist()
    assert result.robust_accuracy > 0.8


def quantize_onnx(network, images, directory, quantization_format):
    class CalibrationReader(quantization.CalibrationDataReader):
        batches = iter([{"images": np.ascontiguousarray(images)}])

        def get_next(self):
            return next(self.batches, None)

    path = directory / "int8.onnx"
    quantization.quantize_static(
        save_onnx(network, directory), path, CalibrationReader(), quantization_format
    )
    return path


def test_int8_onnx_gets_the_gradients_of_its_float_network(network, batch, tmp_path):
    path = quantize_onnx(network, batch[0].numpy(), tmp_path, quantization.QuantFormat.QDQ)
    model = load_model(path).model
    result = unmask.audit(model, *batch, EPS)
    assert result.is_reliable and not result.masking_suspected
    expected = unmask.audit(network, *batch, EPS)
    assert result.robust_accuracy <= expected.robust_accuracy + 1 / IMAGE_COUNT
    assert (model(result.adversarial).argmax(1) == batch[1]).sum() == sum(result.robust)


def test_onnx_without_gradients_is_a_black_box(network, batch, tmp_path):
    path = quantize_onnx(network, batch[0].numpy(), tmp_path, quantization.QuantFormat.QOperator)
    with pytest.warns(UserWarning, match="black box.*QLinear"):
        model = load_model(path).model
    with pytest.warns(UserWarning, match="black-box figure"):
        result = unmask.audit(model, *(tensor[:12] for tensor in batch), EPS)
    assert result.robust_accuracy < result.clean_accuracy - 0.1
    assert (result.verdict, result.masking_suspected) == ("inconclusive", False)


def test_ambiguous_onnx_outputs_are_rejected(network, tmp_path):
    model = Lambda(network, lambda model, images: (model[:4](images), model(images)))
    with pytest.raises(InputError, match="ambiguous among the ONNX outputs first, second"):
        load_model(save_onnx(model, tmp_path, output_names=["first", "second"]))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"package onnxruntime.*\[onnx\]"):
        load_model(tmp_path / "model.onnx")
