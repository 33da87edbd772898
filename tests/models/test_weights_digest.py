"""`compute_weights_digest` changes with every stored value, and with nothing else."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from unmask.models.digest import compute_weights_digest
from unmask.models.normalization import Normalized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class WithExtraState(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state


def create_cyclic_list(value):
    items = [value]
    items.append(items)
    return items


def create_quantized_linear(value):
    layer = nn.Linear(2, 2, bias=False)
    nn.init.constant_(layer.weight, value)
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)).state_dict()


STATE_FACTORIES = {
    "bfloat16": lambda value: torch.full((2, 3), value, dtype=torch.bfloat16),
    "scalar": torch.tensor,
    "column": lambda value: torch.full((1, 3), value)[:, 1],
    "conjugate": lambda value: torch.tensor([value * 1j]).conj(),
    "empty": lambda value: torch.empty(0, value),
    "meta": lambda value: torch.empty(value, device="meta"),
    "dtype": lambda value: torch.zeros(2, dtype=torch.int32 if value == 1 else torch.float32),
    "shape": lambda value: torch.zeros(4).view(value, -1),
    "name": lambda value: {f"weight{value}": torch.zeros(1)},
    "sparse coo": lambda value: (value * torch.eye(3)).to_sparse(),
    "sparse csr": lambda value: (value * torch.eye(3)).to_sparse_csr(),
    "nested": lambda value: torch.nested.nested_tensor([torch.ones(value), torch.ones(3)]),
    "per tensor": lambda value: torch.quantize_per_tensor(torch.zeros(2), value, 0, torch.qint8),
    "per channel": lambda value: torch.quantize_per_channel(
        torch.zeros(2, 2), torch.tensor([1.0, value]), torch.zeros(2).long(), 0, torch.qint8
    ),
    "quantized layer": create_quantized_linear,
    "long array": lambda value: np.insert(np.zeros(5000), 2500, value),
    "object": lambda value: Namespace(path=Path(str(value)), tags={"a", "b"}, function=lambda: 0),
    "unpicklable": lambda value: [value, (item for item in ())],
    "cycle": create_cyclic_list,
}


@pytest.mark.parametrize("create_state", STATE_FACTORIES.values(), ids=STATE_FACTORIES)
def test_digest_depends_only_on_values(create_state):
    modules = [WithExtraState(create_state(value)) for value in (1, 1, 2)]
    first, same, other = map(compute_weights_digest, modules)
    assert first == same != other


def test_digest_covers_non_persistent_buffers():
    network = nn.Linear(2, 2)
    digests = {compute_weights_digest(Normalized(network, mean, 1)) for mean in (0.4, 0.5, 0.5)}
    assert len(digests) == 2


def test_digest_ignores_memory_layout_and_bound_method():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LazyLinear(2))
    expected = compute_weights_digest(network)
    network[0].to(memory_format=torch.channels_last)
    assert compute_weights_digest(network.forward) == expected
    assert compute_weights_digest(lambda images: images) != expected
