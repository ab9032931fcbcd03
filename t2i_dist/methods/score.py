"""Score matching on a variance-exploding SDE: the paper's diffusion model.

Images are in [0, 1]. At time t they carry noise of std(t) = sqrt((σ^2t - 1) / (2 ln σ)).
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Listed, Sampling, Section, Width
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods import samplers
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.models.layers import Memo, Skip
from t2i_dist.models.score_unet import ScoreUNet
from t2i_dist.models.text_reader import Standardise
from t2i_dist.seeds import Noise
from t2i_dist.text.base import TextSpec
from t2i_dist.text.features import Text

FIRST_TRAINED, LAST_SAMPLED = 1e-5, 1e-3


class ScoreSettings(Section):
    # channels at each level
    widths: Annotated[tuple[Width, ...], Listed, Field(min_length=2)] = (32, 64, 128, 256)
    skip: Skip = "add"  # skip connections: add or concat
    condition: Literal["clip", "table"] = "clip"  # text tokens, or a vector for each class
    sigma: Annotated[float, Field(gt=1)] = 25.0  # of the variance-exploding SDE


class TextTokens(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.width, self.standardise = text.width, Standardise(text)

    def forward(self, text: Text) -> tuple[Tensor, Tensor | None]:
        return self.standardise.tokens(text)


class LabelTable(nn.Module):
    """A learned vector for each class. A prompt picks the class whose name is nearest."""

    width = 256
    names: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.table = nn.Embedding(len(shape.classes), self.width)
        self.register_buffer("names", torch.zeros(len(shape.classes), shape.text.width))

    def forward(self, text: Text) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(self.names.device.type, enabled=False):
            nearest = torch.cdist(text.pooled.float(), self.names).argmin(1)
        return self.table(nearest)[:, None], None


class Score(Method):
    Settings = ScoreSettings
    sampler_options = ("steps",)

    def __init__(self, settings: ScoreSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        if min(shape.sides) < (least := 2 ** len(settings.widths) + 1):
            raise UserError(f"This U-Net needs {least} pixels or more. Shorten model.widths.")
        if settings.condition == "table" and not shape.classes:
            raise UserError("model.condition=table needs a set with labels.")
        self.sigma, self.shape = settings.sigma, shape
        text = TextTokens(shape.text) if settings.condition == "clip" else LabelTable(shape)
        self.unet = ScoreUNet(shape.channels, settings.widths, settings.skip, text)
        self.phases = [Phase("unet", self.loss)]

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(batch)
        if isinstance(table := self.unet.text, LabelTable):
            for label in batch.labels[batch.labels >= 0].unique():
                table.names[label] = batch.text.pooled[batch.labels == label].double().mean(0)

    def std(self, time: Tensor) -> Tensor:
        log = math.log(self.sigma)
        return (torch.expm1(2 * log * time) / (2 * log)).sqrt().view(-1, 1, 1, 1)

    def loss(self, batch: Batch) -> Losses:
        """‖score · std + z‖², summed over pixels. The U-Net's output is score · std."""
        time = FIRST_TRAINED + (1 - FIRST_TRAINED) * batch.noise.uniform()
        z = batch.noise.image(*self.shape.image)
        noisy = (batch.images + 1) / 2 + self.std(time) * z
        scaled_score = self.unet(noisy, time, *self.unet.text(batch.text))
        return {"score": (scaled_score + z).square().sum((1, 2, 3)).mean()}

    def held_out_loss(self, batch: Batch) -> Tensor:
        return self.loss(batch)["score"]

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        context = self.unet.text(text)
        memo: Memo = {}

        def score(x: Tensor, time: Tensor) -> Tensor:
            return self.unet(x, time.expand(len(x)), *context, memo) / self.std(time)

        start = noise.image(*self.shape.image)
        start = self.std(start.new_ones(())) * start
        x = samplers.euler_maruyama(score, start, noise, self.sigma, sampling.steps, LAST_SAMPLED)
        return x * 2 - 1
