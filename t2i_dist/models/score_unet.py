"""The paper's U-Net, with transformer blocks at the two lowest levels of its encoder."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.cpu_forms import BareConv, OffsetNorm
from t2i_dist.models.layers import (
    Attention,
    Conv,
    FourierFeatures,
    Linear,
    Memo,
    Skip,
    join,
    to_map,
    to_tokens,
)

TIME_WIDTH = 256
GAIN = 3**-0.5  # the variance of torch's default initial weights


class TransformerBlock(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attend_self = Attention(width, width, gain=GAIN)
        self.attend_text = Attention(width, context, gain=GAIN)
        self.mlp = nn.Sequential(
            Linear(width, 3 * width, GAIN), nn.GELU("tanh"), Linear(3 * width, width, GAIN)
        )

    def forward(
        self, image: Tensor, context: Tensor, mask: Tensor | None, memo: Memo | None
    ) -> Tensor:
        x = to_tokens(image)
        normed = self.norms[0](x)
        x = x + self.attend_self(normed, normed)
        x = x + self.attend_text(self.norms[1](x), context, mask, memo)
        return to_map(x + self.mlp(self.norms[2](x)), image.shape[2])


class Stage(nn.Module):
    """An unpadded convolution, the time added, GroupNorm, swish."""

    def __init__(self, inputs: int, outputs: int, stride: int, transposed: bool = False) -> None:
        super().__init__()
        self.conv = BareConv(inputs, outputs, stride, transposed, GAIN)
        self.time = Linear(TIME_WIDTH, outputs, GAIN)
        self.norm = OffsetNorm(32 if outputs % 64 == 0 else 4, outputs, eps=1e-5)

    def forward(self, x: Tensor, time: Tensor, sides: Sequence[int] | None = None) -> Tensor:
        return F.silu(self.norm(self.conv(x, sides), self.time(time)))


class ScoreUNet(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int], skip: Skip, text: nn.Module) -> None:
        """`text` makes the context that is attended to, as wide as its `width`."""
        super().__init__()
        self.skip, self.text = skip, text
        self.time = nn.Sequential(
            FourierFeatures(TIME_WIDTH, 30.0), Linear(TIME_WIDTH, TIME_WIDTH, GAIN), nn.SiLU()
        )
        self.down = nn.ModuleList(
            Stage(inputs, outputs, 2 if level else 1)
            for level, (inputs, outputs) in enumerate(
                zip([channels, *widths], widths, strict=False)
            )
        )
        self.transformers = nn.ModuleList(TransformerBlock(w, text.width) for w in widths[-2:])  # type: ignore[arg-type]
        joined = [width * (2 if skip == "concat" else 1) for width in widths[:-1]] + [widths[-1]]
        self.up = nn.ModuleList(
            Stage(joined[level], widths[level - 1], 2, transposed=True)
            for level in range(len(widths) - 1, 0, -1)
        )
        self.head = Conv(joined[0], channels, 3, 1, 0, transposed=True, gain=GAIN)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        context: Tensor,
        mask: Tensor | None,
        memo: Memo | None = None,
    ) -> Tensor:
        embedding = self.time(time)
        skipped = []
        for level, stage in enumerate(self.down):
            x = stage(x, embedding)
            if (from_end := level - len(self.down)) >= -2:
                x = self.transformers[from_end](x, context, mask, memo)
            skipped.append(x)
        for stage, earlier in zip(self.up, reversed(skipped[:-1]), strict=True):
            x = join(stage(x, embedding, earlier.shape[2:]), earlier, self.skip)
        return self.head(x)
