"""From a text encoder's features to the few numbers that a small generator is conditioned on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.data.shape import Shape
from t2i_dist.models.layers import Linear, Memo
from t2i_dist.text.base import TextSpec
from t2i_dist.text.clip import CLIP
from t2i_dist.text.features import Text

HEADS = 4
LABEL_WEIGHT = 0.1
POOLED_SHARE = 0.3  # it varies with the wording as much as with the subject, so it starts slowly


class Conditioning(NamedTuple):
    summary: Tensor  # [B, width]
    context: Tensor  # [B, L, width], for cross-attention
    mask: Tensor  # [B, L]
    logits: Tensor | None  # [B, classes + 1]
    memo: Memo | None = None  # a sampler's

    def expand(self, count: int) -> "Conditioning":
        """For `count` images, from as many captions or from one."""
        summary, mask = self.summary.expand(count, -1), self.mask.expand(count, -1)
        return Conditioning(summary, self.context.expand(count, -1, -1), mask, None)

    def label_loss(self, labels: Tensor) -> dict[str, Tensor]:
        """A term for a method's loss. The label -1 stands for the last class, "none"."""
        if self.logits is None:
            return {}
        return {"label": LABEL_WEIGHT * F.cross_entropy(self.logits, labels % self.logits.shape[1])}


class Standardise(nn.Module):
    """Centres and scales text features, which otherwise all point nearly the same way.

    CLIP's pooled vectors of "0" to "9" have cosines above 0.95. The statistics are buffers, so they
    travel with the model. Start marks are the same in every caption, and are dropped.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.first = text.start_marks
        self.register_buffer("mean", torch.zeros(2, text.width))  # of pooled vectors, and of tokens
        self.register_buffer("scale", torch.ones(2))

    def calibrate(self, text: Text) -> None:
        tokens = text.tokens[:, self.first :][text.mask[:, self.first :]]
        for kind, rows in enumerate([text.pooled, tokens]):
            rows = rows.double()  # so that the number of threads cannot move the sums
            self.mean[kind] = rows.mean(0)
            # The floor is for sets whose captions are all alike: new prompts must stay in range.
            spread = (rows - rows.mean(0)).square().mean().sqrt()
            self.scale[kind] = 1 / spread.maximum(0.1 * rows.square().mean().sqrt())

    def pooled(self, text: Text) -> Tensor:
        return (text.pooled - self.mean[0]) * self.scale[0]

    def tokens(self, text: Text) -> tuple[Tensor, Tensor]:
        """[B, L, width] without the start marks, and their mask."""
        tokens = text.tokens[:, self.first :].float().sub_(self.mean[1]).mul_(self.scale[1])
        return tokens, text.mask[:, self.first :]


class TextReader(nn.Module):
    """Projects each token to `width`, and pools them by attention into a summary.

    With classes, it learns to tell which one a caption asks for, or none, and the summary gets that
    class's own vector: a generator's loss alone teaches reading far more slowly. Unless the set is
    `captioned`, that vector is the whole summary, since the wording says nothing more of the image.
    """

    def __init__(self, width: int, shape: Shape, gain: float = 1.0) -> None:
        """A small initial `gain` keeps unseen words from adding noise."""
        super().__init__()
        classes = len(shape.classes)
        self.standardise = Standardise(shape.text)
        self.narrow = Linear(shape.text.width, width, gain)
        self.salience = Linear(width, HEADS, gain=0.1, bias=False)
        self.pooled = Linear(shape.text.width, width, bias=False) if shape.captioned else None
        self.classify = Linear(width, classes + 1) if classes else None
        self.table = Linear(classes + 1, width, (classes + 1) ** 0.5, False) if classes else None

    def forward(self, text: Text) -> Conditioning:
        tokens, mask = self.standardise.tokens(text)
        context = F.silu(self.narrow(tokens))
        weights = self.salience(context).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        attended = (weights[..., None] * context.unflatten(-1, (HEADS, -1))).sum(1).flatten(1)
        parts, logits = [], None
        if self.pooled:
            parts += [attended, POOLED_SHARE * self.pooled(self.standardise.pooled(text))]
        if self.classify and self.table:
            logits = self.classify(attended).float()
            parts.append(self.table(logits.detach().softmax(1)))
        if not self.pooled:  # an image's gradient is then noise, and makes it misread new words
            context = context.detach()
        return Conditioning(sum(parts[1:], parts[0]), context, mask, logits)


class PooledReader(nn.Module):
    """The paper's: a projection of the pooled vector alone."""

    def __init__(self, width: int, text: TextSpec = CLIP) -> None:
        super().__init__()
        self.standardise = Standardise(text)
        self.project = Linear(text.width, width)

    def forward(self, text: Text) -> Conditioning:
        summary = F.leaky_relu(self.project(self.standardise.pooled(text)), 0.2)
        return Conditioning(summary, summary[:, None], text.mask[:, :1], None)


class LinearReader(nn.Module):
    """An affine map of each token, for a backbone that does all of its own reading."""

    def __init__(self, width: int, text: TextSpec) -> None:
        super().__init__()
        self.standardise, self.narrow = Standardise(text), Linear(text.width, width)

    def forward(self, text: Text) -> Conditioning:
        tokens, mask = self.standardise.tokens(text)
        context = self.narrow(tokens)
        summary = (context * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return Conditioning(summary, context, mask, None)


type Reader = TextReader | PooledReader | LinearReader


class Conditioned(nn.Module):
    """A network and its reader, trained as one. The reader runs once, and the network often."""

    def __init__(self, reader: Reader, network: nn.Module) -> None:
        super().__init__()
        self.reader, self.network = reader, network

    def forward(self, *inputs: object) -> Tensor:
        return self.network(*inputs)
