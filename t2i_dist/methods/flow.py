"""Flow matching: straight paths x(t) = (1 - t) · image + t · noise, from t = 0 to 1.

The U-Net predicts the clean image, and the velocity (x - image) / t follows from it. A thin
network need not then carry the noise through its layers (Li and He, "Back to Basics").
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Sampling
from t2i_dist.data.loader import Batch
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.models.text_reader import Conditioned, Reading, TextReader
from t2i_dist.models.unet import UNet, UNetSettings
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

SMALLEST_DIVISOR = 0.05  # bounds the weight of nearly clean images in the loss
Denoiser = Callable[[Tensor, float], Tensor]


class FlowSettings(UNetSettings):
    # Training times are sigmoid(time_mean + time_std · normal); a higher mean is more noise.
    time_mean: float = 0.6
    time_std: Annotated[float, Field(gt=0)] = 0.9


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def add_noise(images: Tensor, time: Tensor, noise: Noise) -> Tensor:
    return images.lerp(noise.image(*images.shape[1:3]), per_image(time))


def denoising_loss(
    unet: nn.Module, images: Tensor, time: Tensor, reading: Reading, noise: Noise
) -> Tensor:
    """The mean squared error of the velocity."""
    error = unet(add_noise(images, time, noise), time, reading) - images
    return (error / per_image(time.clamp(min=SMALLEST_DIVISOR))).square().mean()


def read_negative(reader: nn.Module, negative: Text, count: int) -> Reading:
    """One caption's reading, for `count` images."""
    summary, context, mask, _ = reader(negative)
    return Reading(
        summary.expand(count, -1), context.expand(count, -1, -1), mask.expand(count, -1), None
    )


def integrate(denoise: Denoiser, x: Tensor, steps: int) -> Tensor:
    """From noise to an image by two-step Adams-Bashforth: second order, for one call a step."""
    previous = None
    for time, following in pairwise(1 - step / steps for step in range(steps + 1)):
        velocity = (x - denoise(x, time)) / time
        slope = velocity if previous is None else previous.lerp(velocity, 1.5)
        x, previous = x + (following - time) * slope, velocity
    return x


class Flow(Method):
    Settings = FlowSettings
    bound = 1.0  # of clean values

    def __init__(self, settings: FlowSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        reader = TextReader(settings.text_width, len(shape.classes), shape.captioned, gain=0.1)
        self.unet = Conditioned(reader, UNet(shape.size, shape.channels, settings))
        self.phases = [Phase("unet", self.loss)]

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(batch)
        self.unet.get_buffer("network.mean").copy_(
            batch.images.double().mean((0, 2, 3))[:, None, None]
        )

    def times(self, noise: Noise) -> Tensor:
        return (self.settings.time_mean + self.settings.time_std * noise.normal()).sigmoid()

    def loss(self, batch: Batch) -> Losses:
        reading = self.unet.reader(batch.text)
        flow = denoising_loss(
            self.unet, batch.images, self.times(batch.noise), reading, batch.noise
        )
        return {"flow": flow, **reading.label_loss(batch.labels)}

    def held_out_loss(self, batch: Batch) -> Tensor:
        return self.loss(batch)["flow"]

    def denoiser(self, text: Text, negative: Text, sampling: Sampling) -> Denoiser:
        """With classifier-free guidance, in `guided_times` only (Kynkäänniemi et al., 2024).

        At higher noise it would cost variety, and at lower noise it changes nothing but the cost.
        """
        first, last = sampling.guided_times
        reading = self.unet.reader(text)
        against = read_negative(self.unet.reader, negative, len(text.mask))

        def denoise(x: Tensor, time: float) -> Tensor:
            times = x.new_full((len(x),), time)
            clean = self.unet(x, times, reading)
            # A step gets the share of guidance that its stretch of time has in the interval.
            half = 0.5 / sampling.steps
            share = (min(last, time + half) - max(first, time - half)) / (2 * half)
            if sampling.guidance != 1 and share > 0:
                clean = clean.lerp(self.unet(x, times, against), (1 - sampling.guidance) * share)
            return clean.clamp(-self.bound, self.bound)

        return denoise

    def solve(self, denoise: Denoiser, noise: Noise, sampling: Sampling) -> Tensor:
        """A `temperature` a little above 1 gives back the variety that guidance takes."""
        start = sampling.temperature * noise.image(self.shape.channels, self.shape.size)
        return integrate(denoise, start, sampling.steps)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.solve(self.denoiser(text, negative, sampling), noise, sampling)
