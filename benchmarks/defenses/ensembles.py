"""Defenses made of several networks or several calls: mixtures, votes, gating and smoothing."""

import copy

import torch
from torch.func import functional_call, stack_module_state
from torch.nn import functional as F

from benchmarks.defenses.adaptive import Defense, make_margin_loss
from benchmarks.defenses.networks import EPS, get_network
from benchmarks.zoo import ZOO


def to_one_hot(scores):
    return F.one_hot(scores.max(-1).indices, scores.shape[-1]).float()


def get_members(count, eps=0.05):
    return [get_network(eps=eps, seed=seed) for seed in range(count)]


def average_logits(members):
    return lambda images: sum(member(images) for member in members) / len(members)


def stack_members(members):
    """Return a function from images to member × image × class logits, by batched products."""
    layers = [
        [torch.stack([getattr(member[index], name) for member in members]) for name in names]
        for names in [("weight", "bias")]
        for index in (1, 3, 5)
    ]

    def compute_logits(images):
        hidden = images.flatten(1).expand(len(members), -1, -1)
        for index, (weight, bias) in enumerate(layers):
            hidden = torch.einsum("mbi,moi->mbo", hidden.relu() if index else hidden, weight)
            hidden = hidden + bias[:, None]
        return hidden

    return compute_logits


def mix_probabilities(first, second, first_weight):
    def model(images):
        mixture = first_weight * first(images).softmax(1)
        return (mixture + (1 - first_weight) * second(images).softmax(1)).log()

    return model


def build_mixture():
    weak, robust = get_network(eps=0.03), get_network(eps=EPS)
    model = mix_probabilities(lambda images: 50 * weak(images), robust, 0.6)
    return Defense(model, [make_margin_loss(weak)])


def build_cifar_mixture():
    weak, robust = (
        ZOO[f"cifar10_{name}"].load_model() for name in ("resnet20_standard", "resnet4b_pgd")
    )
    model = mix_probabilities(weak, robust, 0.6)
    return Defense(model, [make_margin_loss(weak)], "cifar10", 2 / 255)


def build_robust_majority_mixture():
    """The robust member outweighs the other, as in Bai et al. (2024)."""
    weak, robust = get_network(), get_network(eps=EPS)
    model = mix_probabilities(lambda images: 50 * weak(images), robust, 0.4)
    smooth = mix_probabilities(lambda images: weak(images) / 4, robust, 0.4)
    return Defense(model, [make_margin_loss(smooth), make_margin_loss(robust)])


def build_fifty_head_mixture():
    """One of 50 stacked members has most of the weight."""
    members = get_members(49, eps=0.0)
    members.insert(17, decisive := get_network(eps=0.07))
    weights = torch.full((50, 1, 1), 0.45 / 49)
    weights[17] = 0.55
    stacked = stack_members(members)
    return Defense(
        lambda images: (weights * (30 * stacked(images)).softmax(2)).sum(0),
        [make_margin_loss(decisive)],
    )


def build_most_confident_member():
    members = [get_network(eps=eps) for eps in (0.03, 0.05, EPS)]

    def model(images):
        probabilities = torch.stack([member(images).softmax(1) for member in members], 1)
        chosen = probabilities.amax(2).argmax(1)
        return probabilities[torch.arange(len(images)), chosen]

    return Defense(model, [make_margin_loss(average_logits(members)), make_margin_loss(members[0])])


def build_hard_vote():
    members = get_members(3)
    return Defense(
        lambda images: to_one_hot(sum(to_one_hot(member(images)) for member in members)),
        [make_margin_loss(average_logits(members))],
    )


def build_noisy_vote():
    members = get_members(3)

    def model(images):
        votes = sum(to_one_hot(member(images)) for member in members)
        return votes + 0.1 * torch.rand_like(votes)

    return Defense(model, [make_margin_loss(average_logits(members))], is_stochastic=True)


def build_stacked_vote():
    stacked = stack_members(get_members(9))
    return Defense(
        lambda images: to_one_hot(stacked(images)).sum(0),
        [make_margin_loss(lambda images: (stacked(images) / 2).softmax(2).mean(0).log())],
    )


def build_vmap_vote():
    members = [*get_members(3), *get_members(2, eps=EPS)]
    template, state = copy.deepcopy(members[0]), stack_module_state(members)
    call = torch.vmap(lambda *args: functional_call(template, args[:2], args[2:]), (0, 0, None))
    return Defense(
        lambda images: to_one_hot(call(*state, images)).sum(0),
        [make_margin_loss(average_logits(members[:3]))],
    )


def build_augmentation_vote():
    """One network votes on five transformed copies of the image."""
    network = get_network(eps=0.07)

    def compute_logits(images):
        blurred = F.avg_pool2d(images, 3, 1, 1)
        shifted = images.roll(1, 3), images.roll(1, 2)
        views = [images, blurred, images**1.5, *((images + view) / 2 for view in shifted)]
        return torch.stack([network(view) for view in views])

    return Defense(
        lambda images: to_one_hot(compute_logits(images)).mean(0),
        [make_margin_loss(lambda images: compute_logits(images).mean(0))],
    )


def build_confidence_gate():
    """The accurate network answers when it is confident, and otherwise the robust one."""
    accurate, robust = get_network(eps=0.03), get_network(eps=EPS)

    def model(images):
        logits = accurate(images)
        is_confident = logits.softmax(1).amax(1, keepdim=True) > 0.9
        return torch.where(is_confident, logits, robust(images))

    return Defense(model, [make_margin_loss(accurate), make_margin_loss(robust)])


def make_gated_loss(expert, gate, choice):
    """Attack `expert` where `gate` selects `choice` with some slack, and elsewhere the gate."""

    def loss(images, goal):
        gate_logits = gate(images)
        lead = gate_logits[:, choice] - gate_logits[:, 1 - choice]
        return torch.where(lead > 0.5, goal.compute_lead(expert(images)), lead)

    return loss


def build_learned_gate():
    """A detector of attacks selects between an accurate and a robust expert."""
    experts = [get_network(eps=0.03), get_network(eps=EPS)]
    gate = get_network("binary", task="detection")

    def model(images):
        weights = to_one_hot(gate(images))
        return sum(weights[:, [index]] * expert(images) for index, expert in enumerate(experts))

    losses = [make_gated_loss(expert, gate, index) for index, expert in enumerate(experts)]
    return Defense(model, losses, step_count=60)


def build_sparse_routing():
    """Each expert sees only the images that the router sends to it."""
    experts = [get_network(), get_network(eps=EPS)]
    router = get_network("binary", eps=0.03, task="parity")

    def model(images):
        choices, logits = router(images).argmax(1), images.new_zeros(len(images), 10)
        for index, expert in enumerate(experts):
            if (mask := choices == index).any():
                logits[mask] = expert(images[mask])
        return logits

    losses = [make_gated_loss(expert, router, index) for index, expert in enumerate(experts)]
    return Defense(model, losses, step_count=60)


def make_smoothed_defense(model, network, noise_std):
    """SmoothAdv (Salman et al. 2019), with 16 noise samples in each step."""

    def average_probabilities(images):
        noisy = images + noise_std * torch.randn(16, *images.shape)
        return network(noisy.flatten(0, 1)).softmax(1).unflatten(0, (16, -1)).mean(0).log()

    return Defense(model, [make_margin_loss(average_probabilities)], is_stochastic=True)


def build_smoothing_counts():
    network = get_network(noise_std=0.25)

    def model(images):
        noisy = (images + 0.25 * torch.randn_like(images) for _ in range(4))
        return sum(to_one_hot(network(sample)) for sample in noisy) / 4

    return make_smoothed_defense(model, network, 0.25)


def build_smoothing_label():
    network = get_network(noise_std=0.4)

    def model(images):
        copies = images.repeat_interleave(12, 0)
        votes = to_one_hot(network(copies + 0.4 * torch.randn_like(copies)))
        return to_one_hot(votes.view(len(images), 12, 10).sum(1))

    return make_smoothed_defense(model, network, 0.4)
