"""The best linear denoiser for a set's spectrum (Wiener's filter), for a network to improve on.

A photograph's power falls steeply with frequency. A small network takes much of a short run to
learn that, and a few numbers measured from the set give it at once.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from t2i_dist.data.shape import Shape

SMALLEST_VARIANCE = 1e-6
ESTIMATE_GAIN = 2.0  # brings the estimate near unit variance


def _cosines(count: int) -> Tensor:
    """The orthonormal DCT. Of three colours, it makes brightness and two differences."""
    places = torch.arange(count, dtype=torch.float32)
    waves = (math.pi / count * (places + 0.5) * places[:, None]).cos()
    return waves / waves.norm(dim=1, keepdim=True)


class Spectrum(nn.Module):
    """Coefficients are [B, H, W * C], in fp32."""

    down: Tensor
    across: Tensor
    variance: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("down", _cosines(shape.height))
        self.register_buffer("across", torch.kron(_cosines(shape.width), _cosines(shape.channels)))
        self.register_buffer("variance", torch.ones(shape.height, shape.width * shape.channels))
        self.channels = shape.channels

    def _analyse(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return self.down @ (images.float().permute(0, 2, 3, 1).flatten(2) @ self.across.T)

    def _compose(self, coefficients: Tensor) -> Tensor:
        with torch.autocast(coefficients.device.type, enabled=False):
            rows = self.down.T @ (coefficients @ self.across)
        return rows.unflatten(2, (-1, self.channels)).permute(0, 3, 1, 2)

    def calibrate(self, centred: Tensor) -> None:
        self.variance.copy_(self._analyse(centred).double().square().mean(0) + SMALLEST_VARIANCE)

    def _deviations(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """Of each coefficient: in the noisy image, and in the linear estimate's error."""
        noisy = ((1 - time).square() * self.variance + time.square()).sqrt()
        return noisy, time * self.variance.sqrt() / noisy

    def balance(self, errors: Tensor, time: Tensor, power: float) -> Tensor:
        """The errors' coefficients, with the faint frequencies raised towards the strong ones.

        At a `power` of 1, the linear estimate's errors would be alike in all. Their total stays.
        """
        _, missed = self._deviations(time.view(-1, 1, 1))
        weights = missed**-power
        before, after = (x.square().mean((1, 2), True) for x in (missed, missed * weights))
        return (self._analyse(errors) * weights * (before / after).sqrt())[:, None]

    def forward(self, centred: Tensor, time: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        """The clean image, from a noisy one. Neither holds the data's mean.

        The `network` gets the image whitened, beside the linear estimate. It gives what that
        estimate misses, at unit variance in each frequency.
        """
        time = time.view(-1, 1, 1)
        noisy, missed = self._deviations(time)
        white = self._analyse(centred) / noisy
        estimate = self._compose(white * ((1 - time) * self.variance / noisy))
        correction = network(torch.cat([self._compose(white), ESTIMATE_GAIN * estimate], 1))
        return estimate + self._compose(self._analyse(correction) * missed)
