"""The Calibrated CNN (Lee, Lee, Lee and Shin 2018): low confidence on the samples of a GAN.

    classifier:  CE(f(x), y)  + weight KL(uniform ‖ p(G(z)))
    generator:   -log D(G(z)) + weight KL(uniform ‖ p(G(z)))

The three networks are updated simultaneously, whereas the authors' code alternates. The
`max-softmax` wrapper gives the result a reject class.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    smoothed_cross_entropy,
)

LATENT_SIZE = 100
GAN_RESOLUTION = 32


def calibrated(*, weight: float = 1.0, width: int = 64) -> Recipe:
    """`width` scales the GAN, whose hidden layers have 2, 4 and 8 times `width` channels."""

    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        gan = batch.companion
        assert isinstance(gan, _Gan)
        fake_images = gan.generate_images(batch)
        # Separate forward passes, so that batch norm does not mix real and fake statistics.
        classification_loss = smoothed_cross_entropy(model(batch.images), batch.labels)
        # The KL term, up to a constant.
        confidence_loss = -F.log_softmax(model(fake_images).float(), 1).mean()
        classifier_loss = classification_loss + weight * confidence_loss
        return classifier_loss + gan.compute_loss(batch.images, fake_images)

    return Recipe(compute_loss, companion=partial(_Gan, width=width))


class _Gan(nn.Module):
    """A 32×32 DCGAN (Radford et al. 2016). Images are resized to and from the data set's size."""

    def __init__(self, shape: tuple[int, int, int], width: int) -> None:
        super().__init__()
        channel_count = shape[0]
        self.image_size = shape[1:]
        self.generator = nn.Sequential(
            *_build_block(nn.ConvTranspose2d(LATENT_SIZE, 8 * width, 4, bias=False), 0),
            *_build_block(nn.ConvTranspose2d(8 * width, 4 * width, 4, 2, 1, bias=False), 0),
            *_build_block(nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1, bias=False), 0),
            nn.ConvTranspose2d(2 * width, channel_count, 4, 2, 1),
            nn.Sigmoid(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(channel_count, 2 * width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            *_build_block(nn.Conv2d(2 * width, 4 * width, 4, 2, 1, bias=False), 0.2),
            *_build_block(nn.Conv2d(4 * width, 8 * width, 4, 2, 1, bias=False), 0.2),
            nn.Conv2d(8 * width, 1, 4),
        )

    def generate_images(self, batch: Batch) -> Tensor:
        shape = (len(batch.images), LATENT_SIZE, 1, 1)
        latents = torch.randn(shape, generator=batch.generator, device=batch.images.device)
        images: Tensor = self.generator(latents).float()
        images = F.interpolate(images, self.image_size, mode="bilinear")
        return images.contiguous()

    def compute_loss(self, real_images: Tensor, fake_images: Tensor) -> Tensor:
        """Return the critic's loss plus the generator's. Each trains only its own network."""
        size = (GAN_RESOLUTION, GAN_RESOLUTION)
        real_images = F.interpolate(real_images, size, mode="bilinear")
        fake_images = F.interpolate(fake_images, size, mode="bilinear")
        frozen_weights = {name: weight.detach() for name, weight in self.critic.named_parameters()}
        generator_logits = functional_call(self.critic, frozen_weights, fake_images)
        signed_logits = [
            -self.critic(real_images),
            self.critic(fake_images.detach()),
            -generator_logits,
        ]
        return F.softplus(torch.stack(signed_logits).float()).sum(0).mean()


def _build_block(layer: nn.Conv2d | nn.ConvTranspose2d, negative_slope: float) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(layer.out_channels), nn.LeakyReLU(negative_slope)]
