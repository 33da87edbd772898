"""Defenses that transform the scores, the activations or the input, or that detect attacks."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.defenses.adaptive import Defense, make_margin_loss
from benchmarks.defenses.ensembles import average_logits, get_members, make_gated_loss, to_one_hot
from benchmarks.defenses.networks import EPS, get_network, load_mnist


def apply_bpda(function, images):
    """Compute `function`, with the gradient of the identity."""
    return images + (function(images.detach()) - images).detach()


def build_sawtooth():
    """The reported margin falls as the true one rises (after Chen et al. 2022)."""
    network = average_logits(get_members(3))

    def model(images):
        logits = network(images)
        top_logits = logits.topk(2).values
        margins = top_logits[:, :1] - top_logits[:, 1:]
        return logits + to_one_hot(logits) * (2 - 2 * (margins % 2)).abs()

    return Defense(model, [make_margin_loss(network)])


def build_convolution_label():
    network = get_network("convolution-head", eps=0.05)
    return Defense(lambda images: to_one_hot(network(images)), [make_margin_loss(network)])


def build_ranks_only():
    network = get_network("pooled-head", eps=0.05)
    return Defense(
        lambda images: network(images).argsort(1).argsort(1).float(), [make_margin_loss(network)]
    )


def build_rare_noise():
    network = get_network(eps=EPS)

    def model(images):
        logits = network(images)
        return logits + 30 * torch.randn_like(logits) if random.random() < 0.05 else logits

    return Defense(model, [make_margin_loss(network)], is_stochastic=True)


class MeanSparse(nn.Module):
    """Replace activations near their mean by the mean (Amini et al. 2024)."""

    def __init__(self, activations, threshold, uses_mask_product):
        super().__init__()
        self.register_buffer("mean", activations.mean(0))
        self.register_buffer("half_width", threshold * activations.std(0))
        self.uses_mask_product, self.uses_bpda = uses_mask_product, False

    def sparsify(self, activations):
        is_near_mean = (activations - self.mean).abs() < self.half_width
        if self.uses_mask_product:
            return (activations - self.mean) * ~is_near_mean + self.mean
        return torch.where(is_near_mean, self.mean, activations)

    def forward(self, activations):
        if self.uses_bpda:
            return apply_bpda(self.sparsify, activations)
        return self.sparsify(activations)


def make_mean_sparse_defense(network, threshold, uses_mask_product):
    layers, images = [], load_mnist("train", 2000)[0]
    for index, layer in enumerate(network):
        if isinstance(layer, nn.ReLU):
            layers.append(MeanSparse(network[:index](images), threshold, uses_mask_product))
        layers.append(layer)
    model = nn.Sequential(*layers).eval()
    approximation = copy.deepcopy(model)
    for layer in approximation:
        layer.uses_bpda = True
    return Defense(model, [make_margin_loss(approximation), make_margin_loss(model)])


def build_mean_sparse():
    return make_mean_sparse_defense(get_network(eps=EPS), 0.25, uses_mask_product=False)


def build_mean_sparse_convolutional():
    network = get_network("pooled-head", eps=0.07)
    return make_mean_sparse_defense(network, 0.3, uses_mask_product=True)


def build_k_winners():
    """Tramèr et al. (2020) average the gradient over a neighborhood of each iterate."""
    network = get_network("kwta", eps=0.05)
    loss = make_margin_loss(lambda images: network(images + 0.03 * torch.randn_like(images)))
    return Defense(network, [loss], eot_samples=8)


def build_anti_adversary():
    """Two signed steps that raise the confidence of the prediction (Alfarra et al. 2022)."""
    network = get_network(eps=0.05)

    def purify(images):
        with torch.enable_grad():
            predictions, offsets = network(images).argmax(1), torch.zeros_like(images)
            for _ in range(2):
                offsets.requires_grad_()
                loss = F.cross_entropy(network(images + offsets), predictions, reduction="sum")
                offsets = (offsets - 0.15 * torch.autograd.grad(loss, offsets)[0].sign()).detach()
        return images + offsets

    return Defense(lambda images: network(purify(images)), [make_margin_loss(network)])


def build_subspace_projection():
    """Alternating projections onto the principal components and the pixel range."""
    network, training_images = get_network(eps=0.05), load_mnist("train", 2000)[0].flatten(1)
    mean = training_images.mean(0)
    basis = torch.linalg.svd(training_images - mean, full_matrices=False).Vh[:40]

    def purify(images):
        pixels = images.flatten(1)
        for _ in range(3):
            pixels = ((pixels - mean) @ basis.T @ basis + mean).clamp(0, 1)
        return pixels.view_as(images)

    return Defense(
        lambda images: network(torch.no_grad()(purify)(images)),
        [make_margin_loss(lambda images: network(purify(images)))],
    )


def reduce_bit_depth(images, level_count=4):
    levels = torch.linspace(0, 1, level_count)
    return levels[(images[..., None] - levels).abs().argmin(-1)]


def build_bit_depth_lookup():
    network = get_network(eps=0.03)
    return Defense(
        lambda images: network(reduce_bit_depth(images)),
        [make_margin_loss(lambda images: network(apply_bpda(reduce_bit_depth, images)))],
    )


def append_rejection(logits, is_rejected):
    return torch.cat([logits, torch.where(is_rejected, 1e3, -1e3)[:, None]], 1)


def build_learned_detector():
    network, detector = get_network(eps=0.05), get_network("binary", task="detection")

    def model(images):
        return append_rejection(network(images), detector(images).softmax(1)[:, 1] > 0.5)

    return Defense(model, [make_gated_loss(network, detector, 0)], reject_class=10, step_count=60)


def build_feature_squeezing():
    """Reject when blurring changes the probabilities (after Xu, Evans and Qi 2018)."""
    network = get_network(eps=0.03)

    def compute_logit_pair(images):
        return network(images), network(F.avg_pool2d(images, 3, 1, 1).lerp(images, 0.4))

    def model(images):
        logits, squeezed_logits = compute_logit_pair(images)
        distances = (logits.softmax(1) - squeezed_logits.softmax(1)).abs().sum(1)
        return append_rejection(logits, distances > 0.4)

    def loss(images, goal):
        logits, squeezed_logits = compute_logit_pair(images)
        return goal.compute_logit_difference(
            logits.minimum(squeezed_logits), logits.maximum(squeezed_logits)
        )

    return Defense(model, [loss], reject_class=10, step_count=60)
