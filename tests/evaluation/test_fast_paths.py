"""Reduced precision, graph replay and several devices check themselves, and lose no strength.

A CPU stands in for the GPU: with bfloat16 autocast, and with a substitute for a CUDA graph.
"""

import pytest
import torch
from conftest import Linear

import unmask
from unmask.errors import InputError
from unmask.evaluation import acceleration
from unmask.evaluation.audit import phases
from unmask.models.adapter import accelerator
from unmask.models.adapter.accelerator import Accelerator, Precision
from unmask.models.adapter.model_adapter import GradientMode
from unmask.models.adapter.probing import adapt_model
from unmask.models.cuda_graph import CaptureError

EPS = 0.02


class RepeatingGraph:
    """Calls the function again on static input buffers, and so replays it faithfully."""

    replay_count = 0

    def __init__(self, function, inputs):
        self.function, self.inputs = function, [tensor.detach().clone() for tensor in inputs]
        self.output = function(*self.inputs)

    def __call__(self, *inputs):
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            assert buffer.shape == tensor.shape
            buffer.data.copy_(tensor)
        return self.replay()

    def replay(self):
        RepeatingGraph.replay_count += 1
        self.output = self.function(*self.inputs)
        return self.output


class FrozenGraph(RepeatingGraph):
    """Returns the captured output for every input, as if the model had computed it in Python."""

    def replay(self):
        return self.output


class UncapturableGraph:
    def __init__(self, function, inputs):
        raise CaptureError("the model synchronizes")


@pytest.fixture
def use_graph_type(monkeypatch):
    monkeypatch.setattr(accelerator, "CALLS_BEFORE_CAPTURE", 2)
    monkeypatch.setattr(RepeatingGraph, "replay_count", 0)
    return lambda graph_type: monkeypatch.setitem(acceleration.GRAPH_TYPES, "cpu", graph_type)


@pytest.fixture
def bfloat16_search(monkeypatch):
    monkeypatch.setitem(acceleration.SUPPORTED_PRECISIONS, "cpu", {Precision.BFLOAT16})
    monkeypatch.setattr(phases, "SEARCH_PRECISIONS", [Precision.BFLOAT16])


def audit_exactly(model, linear, eps=EPS, **options):
    """Audit, and require the closed-form robust set."""
    result = unmask.audit(model, linear.images, linear.labels, eps, **options)
    assert torch.equal(result.robust, linear.compute_robust_mask(eps))
    return result


@pytest.mark.parametrize(
    ("graph_type", "clause"),
    [
        (RepeatingGraph, "float32; CUDA graphs"),
        (FrozenGraph, "no CUDA graphs: the replayed gradients differ"),
        (UncapturableGraph, "no CUDA graphs: the model synchronizes"),
    ],
)
def test_graph_is_used_only_if_it_matches_eager_calls(use_graph_type, graph_type, clause):
    linear = Linear(count=100)
    arguments = "apgd-t", linear, linear.images, linear.labels, EPS
    expected = unmask.attack(*arguments, steps=10, min_batch_size=32)
    use_graph_type(graph_type)
    result = unmask.attack(*arguments, steps=10, min_batch_size=32)
    assert clause in result.execution
    torch.testing.assert_close(result.adversarial, expected.adversarial)
    assert (RepeatingGraph.replay_count > 100) == (graph_type is RepeatingGraph)
    assert clause in audit_exactly(linear, linear, min_batch_size=128).execution


def test_randomized_model_is_not_replayed(use_graph_type):
    use_graph_type(FrozenGraph)
    linear = Linear(count=20)
    noisy_model = unmask.logit_noise(linear, std=0.01)
    result = unmask.attack("pgd", noisy_model, linear.images, linear.labels, EPS, steps=3)
    assert "no CUDA graphs or copies of a randomized model" in result.execution


def test_accelerator_gives_eager_gradients_for_interleaved_passes(use_graph_type):
    """Two passes share a graph's buffers, are padded, and are split over two replicas."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(64, 3)
    )
    images = torch.rand(2, 11, 1, 6, 6, requires_grad=True)
    mode = GradientMode(use_logits=True, smoothing=torch.linspace(0.01, 0.5, 11))

    def compute_gradients(adapter):
        first, second = (adapter.forward(batch, mode)[1] for batch in images)
        return torch.autograd.grad(1e-9 * (first * second).sum(), images)[0]

    with adapt_model(model, images[0].detach(), min_batch_size=4) as adapter:
        expected = compute_gradients(adapter)
        adapter.accelerator = Accelerator(adapter, [adapter.device] * 2, RepeatingGraph)
        for _ in range(5):
            torch.testing.assert_close(compute_gradients(adapter), expected, rtol=1e-4, atol=1e-16)
        paths = adapter.accelerator.describe_paths()
    assert paths == ["search in float32", "CUDA graphs", "2 devices"]


@pytest.mark.parametrize("seed", range(3))
def test_reduced_precision_finds_exact_robust_set(bfloat16_search, monkeypatch, seed):
    monkeypatch.setattr(acceleration, "MAX_MARGIN_ERROR", 0.1)  # bfloat16 has only 8 bits
    linear = Linear(count=1000, seed=seed)
    assert linear.compute_worst_margins(EPS).abs().min() < 0.01  # within the rounding error
    assert "search in bfloat16" in audit_exactly(linear, linear).execution


def test_reduced_precision_is_refused_if_rounding_hides_the_perturbation(bfloat16_search):
    linear = Linear(count=100)
    result = audit_exactly(linear, linear, eps=0.001)
    assert "search in float32; no bfloat16: margins differ" in result.execution


def test_reduced_precision_is_refused_if_the_model_raises(bfloat16_search):
    linear = Linear(count=100)

    def model(images):
        logits = linear(images)
        assert logits.dtype == torch.float32, "needs float32"
        return logits

    assert "raised AssertionError: needs float32" in audit_exactly(model, linear).execution


def test_audit_splits_wide_batches_over_devices():
    linear = Linear(count=200)
    batch_sizes = []
    linear.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = audit_exactly(linear, linear, device="cpu, cpu", min_batch_size=25)
    assert "2 devices" in result.execution
    assert batch_sizes.count(100) >= 4  # both halves of the initial PGD's steps


def test_audit_uses_one_device_if_a_copy_differs(monkeypatch):
    linear, copies = Linear(count=100), iter([Linear(seed=0), Linear(seed=1)])
    monkeypatch.setattr(accelerator, "copy_to_device", lambda *_: next(copies))
    result = audit_exactly(linear, linear, device=["cpu", "cpu"])
    assert "one device, since the copy on cpu gives other logits" in result.execution


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": ["cpu", "meta"]}, "must be of one type"),
        ({"device": "cpu,gpu"}, "device 'gpu' cannot be used"),
        ({"min_batch_size": 0}, "min_batch_size 0 must be at least 1"),
        ({"min_batch_size": 2.5}, "an integer"),
        ({"min_batch_size": 64, "batch_size": 8}, "must not exceed batch_size 8"),
    ],
)
def test_invalid_execution_option_is_refused(options, message):
    linear = Linear(count=10)
    with pytest.raises(InputError, match=message):
        unmask.audit(linear, linear.images, linear.labels, EPS, **options)
