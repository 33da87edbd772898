"""The networks inside the benchmark's defenses, trained on first use by a plain PyTorch loop."""

import zlib
from functools import cache, partial

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from benchmarks import zoo
from unmask.data.sources.npz import open_npz
from unmask.data.tensors import to_tensors

EPS = 0.1


@cache
def load_mnist(split, image_count):
    """Return MNIST images, pooled to 14×14, and their labels."""
    dataset = open_npz(zoo.DATA_DIRECTORY / "mnist" / f"{split}.npz").take_first(image_count).load()
    images, labels = to_tensors(dataset)
    return F.avg_pool2d(images, 2).contiguous(), labels


class KWinnersTakeAll(nn.Module):
    """Keep the largest `fraction` of the activations (Xiao, Zhong and Zheng 2020)."""

    def __init__(self, fraction=0.15):
        super().__init__()
        self.fraction = fraction

    def forward(self, activations):
        winner_count = int(self.fraction * activations.shape[1])
        threshold = activations.topk(winner_count).values[:, -1:]
        return activations * (activations >= threshold).to(activations)


def build_mlp(activation=nn.ReLU, output_count=10):
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(196, 96), activation()),
        *(nn.Linear(96, 64), activation()),
        nn.Linear(64, output_count),
    )


def build_convolution_head():
    return nn.Sequential(nn.Conv2d(1, 64, 14), nn.ReLU(), nn.Conv2d(64, 10, 1), nn.Flatten())


def build_pooled_head():
    """Class maps followed by global average pooling, as in Network in Network."""
    return nn.Sequential(
        *(nn.Conv2d(1, 64, 10, 2), nn.ReLU()),
        *(nn.Conv2d(64, 10, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


ARCHITECTURES = {
    "mlp": build_mlp,
    "kwta": partial(build_mlp, KWinnersTakeAll),
    "binary": partial(build_mlp, output_count=2),
    "convolution-head": build_convolution_head,
    "pooled-head": build_pooled_head,
}


def apply_fgsm(network, images, labels, eps):
    points = (images + eps * torch.empty_like(images).uniform_(-1, 1)).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(network(points), labels), points)
    points = points.detach() + 1.25 * eps * gradient.sign()
    return points.clamp(images - eps, images + eps).clamp(0, 1)


@cache
def get_network(architecture="mlp", eps=0.0, noise_std=0.0, seed=0, task="digit"):
    """Return a trained network in evaluation mode.

    Args:
        eps: Perturbation budget of single-step adversarial training.
        noise_std: Standard deviation of Gaussian noise on the training images.
        task: "digit"; "parity" of the digit; or "detection" of FGSM examples.
    """
    name = f"{architecture}_{task}_eps{eps}_noise{noise_std}_seed{seed}"
    path = zoo.TRAINED_DIRECTORY / "defenses" / f"{name}.safetensors"
    victim = get_network(eps=0.05) if task == "detection" else None
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(zlib.crc32(name.encode()))
        network = ARCHITECTURES[architecture]()
        if not path.exists():
            train_network(network, eps, noise_std, task, victim)
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(network.state_dict(), path)
    network.load_state_dict(load_file(path))
    return network.eval().requires_grad_(False)


def train_network(network, eps, noise_std, task, victim):
    images, digits = load_mnist("train", 12_000)
    optimizer = torch.optim.Adam(network.parameters(), 4e-3)
    for indices in torch.cat([torch.randperm(len(images)) for _ in range(4)]).split(100):
        batch = images[indices] + noise_std * torch.randn_like(images[indices])
        labels = digits[indices] % 2 if task == "parity" else digits[indices]
        if task == "detection":
            batch = torch.cat([batch, apply_fgsm(victim, batch, labels, EPS)])
            labels = torch.arange(2).repeat_interleave(len(indices))
        if eps:
            batch = apply_fgsm(network, batch, labels, eps)
        optimizer.zero_grad()
        F.cross_entropy(network(batch), labels).backward()
        optimizer.step()
