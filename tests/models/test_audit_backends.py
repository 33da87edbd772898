"""PyTorch's precision switches, and stand-ins for several GPUs and for Apple's MPS."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import Linear
from torch import backends, nn
from torch.utils._pytree import tree_leaves

import unmask
from unmask.models.binarized import fit_readout
from unmask.models.data_parallel import get_single_thread_device_ids

EPS = 0.01
CALLER_SETTINGS = {
    "default": lambda: None,
    "old matmul": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "old cudnn": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "old medium": lambda: torch.set_float32_matmul_precision("medium"),
    "new generic": lambda: setattr(backends, "fp32_precision", "tf32"),
    "new matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "new conv": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "new mkldnn": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
}


class ThreadedDataParallel(nn.DataParallel):
    """PyTorch's own `forward`, on two devices that are both the CPU."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.device_ids, self.output_device = module, [0, 1], 0
        self.src_device_obj = torch.device("cpu")

    def scatter(self, inputs, kwargs, device_ids):
        chunks = inputs[0].chunk(len(device_ids))
        return [(chunk,) for chunk in chunks], [kwargs] * len(chunks)

    def replicate(self, module, device_ids):
        return [module] * len(device_ids)

    def parallel_apply(self, replicas, inputs, kwargs):
        call = torch.set_grad_enabled(torch.is_grad_enabled())(lambda args: self.module(*args))
        with ThreadPoolExecutor(len(replicas)) as executor:
            return list(executor.map(call, inputs))

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


class DetachedLinear(Linear):
    def forward(self, images):
        return super().forward(images.detach())


class MpsTensor(torch.Tensor):
    """Like a tensor on MPS, it cannot become float64 before `cpu` is called."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        output = super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.cpu:
                return output.as_subclass(torch.Tensor)
            if any(isinstance(x, cls) and x.dtype == torch.float64 for x in tree_leaves(output)):
                raise TypeError("the MPS framework doesn't support float64")
        return output


@pytest.fixture
def restore_precision():
    state = backends._get_fp32_precision_state()
    yield
    backends._set_fp32_precision_state(state)


@pytest.mark.usefixtures("restore_precision")
@pytest.mark.parametrize("apply_setting", CALLER_SETTINGS.values(), ids=CALLER_SETTINGS)
def test_audit_uses_ieee_float32_and_restores_switches(apply_setting):
    network, observed = Linear(count=16), set()

    def model(images):
        observed.update(
            owner.fp32_precision
            for backend in (backends.cudnn, backends.mkldnn)
            for owner in (backend.conv, backend.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
        )
        assert not (backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32)
        assert torch.get_float32_matmul_precision() == "highest"
        with backends.cudnn.flags(enabled=False):
            return network(images)

    expected_robust = network.compute_robust_mask(EPS)
    apply_setting()
    expected_state = backends._get_fp32_precision_state()
    result = unmask.audit(model, network.images, network.labels, EPS)
    assert observed == {"ieee"} and torch.equal(result.robust, expected_robust)
    assert backends._get_fp32_precision_state() == expected_state


@pytest.mark.usefixtures("restore_precision")
def test_audit_restores_unreadable_old_switch_after_error():
    backends.cudnn.conv.fp32_precision = "ieee"  # `allow_tf32` is still True, and now raises
    with pytest.raises(ZeroDivisionError):
        unmask.audit(lambda _: 1 / 0, torch.rand(2, 1, 4, 4), torch.arange(2), EPS)
    backends.cudnn.conv.fp32_precision = "tf32"
    assert backends.cudnn.allow_tf32


@pytest.mark.parametrize("is_function", [False, True])
def test_audit_finds_blocked_gradients_inside_data_parallel(is_function):
    network = DetachedLinear(count=40)
    parallel = ThreadedDataParallel(network)
    model = (lambda images: parallel(images)) if is_function else parallel
    result = unmask.audit(model, network.images, network.labels, EPS)
    assert result.tally.is_obstructed and torch.equal(
        result.robust, network.compute_robust_mask(EPS)
    )
    assert parallel.device_ids == [0, 1]


def test_single_thread_device_ids_are_empty_for_copy_on_other_device():
    parallel = ThreadedDataParallel(nn.Linear(2, 2))
    assert get_single_thread_device_ids(parallel) == [0]
    assert get_single_thread_device_ids(parallel.to("meta")) == []


def test_mps_stand_in_rejects_float64():
    tensor = torch.ones(2).as_subclass(MpsTensor)
    with pytest.raises(TypeError, match="float64"):
        (tensor + 1).double()
    assert tensor.cpu().double().dtype == torch.float64


def test_openmax_needs_no_float64_on_device():
    network = Linear(classes=3)
    logits = [
        unmask.openmax(model).fit(network.images, network.images, network.labels)(network.images)
        for model in (network, lambda images: network(images).as_subclass(MpsTensor))
    ]
    assert torch.equal(logits[0], logits[1].cpu())


def test_fit_readout_needs_no_float64_on_device():
    features, logits = torch.eye(4), torch.arange(3.0)
    readout = fit_readout(features.as_subclass(MpsTensor), logits.as_subclass(MpsTensor), 0.5)
    assert (features @ readout.weight + readout.bias).sign().tolist() == [1, 1, 1, -1]


def test_audit_needs_no_float64_on_device():
    network = Linear(count=20)
    result = unmask.audit(network, network.images.as_subclass(MpsTensor), network.labels, EPS)
    assert result.robust.tolist() == network.compute_robust_mask(EPS).tolist()
