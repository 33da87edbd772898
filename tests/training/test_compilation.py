"""Training with `compile`. AOTAutograd's eager backend replaces Inductor, which takes minutes."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.defenses.recipes.madry import madry
from unmask.errors import UnmaskError
from unmask.models.checkpoint import ModelConfig
from unmask.training.config import Training
from unmask.training.trainer import Trainer, train_classifier

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), dtype=np.uint8)
DATASET = ImageDataset(PIXELS, np.arange(16) % 2, ("ant", "bee"))
MODEL_CONFIG = ModelConfig.from_dataset(DATASET, "small-cnn", {"width": 2})
ARGUMENTS = (MODEL_CONFIG, madry(ThreatModel(0.03), steps=2), DATASET)
CONFIG = Training(2, 8, "sgd", precision="float32", compile=True)


@pytest.fixture
def use_backend(monkeypatch):
    compile_function = partial(torch.compile, dynamic=False)

    def set_backend(backend):
        monkeypatch.setattr(
            torch, "compile", lambda function, **_: compile_function(function, backend=backend)
        )

    yield set_backend
    torch.compiler.reset()


def test_compiled_attack_computes_no_weight_gradients(use_backend):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    gradient_counts = []

    def compile_backward(graph_module, _):
        (outputs,) = graph_module.graph.output_node().args
        gradient_counts.append(sum(output is not None for output in outputs))
        return make_boxed_func(graph_module)

    def compile_forward(graph_module, _):
        return make_boxed_func(graph_module)

    use_backend(aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward))
    model, _ = train_classifier(*ARGUMENTS, CONFIG)
    expected_model, _ = train_classifier(*ARGUMENTS, replace(CONFIG, compile=False))
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict())
    assert gradient_counts == [1, len(list(model.parameters()))]  # the attack, then the update
    assert "forward" not in vars(model)


def test_compiler_failure_names_the_setting(use_backend):
    def fail_compilation(*_):
        raise RuntimeError("no C++ compiler")

    use_backend(fail_compilation)
    with pytest.raises(UnmaskError, match=r"torch.compile failed .* unset train.compile"):
        train_classifier(*ARGUMENTS, CONFIG)


@pytest.mark.slow
def test_inductor_training_resumes_bit_for_bit():
    original, resumed = Trainer(*ARGUMENTS, CONFIG), Trainer(*ARGUMENTS, CONFIG)
    original.train_epoch()
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    expected_metrics = original.train_epoch()
    torch.compiler.reset()
    assert resumed.train_epoch() == expected_metrics
    actual, expected = resumed.model.state_dict(), original.model.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
