"""From CLIP's features to the few numbers that a small generator is conditioned on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.layers import Linear
from t2i_dist.text.features import WIDTH, Text

HEADS = 4
LABEL_WEIGHT = 0.1
POOLED_SHARE = 0.3  # it varies with the wording as much as with the subject, so it starts slowly


class Reading(NamedTuple):
    summary: Tensor  # [B, width]
    context: Tensor  # [B, L, width], for cross-attention
    mask: Tensor  # [B, L]
    logits: Tensor | None  # [B, classes + 1]

    def label_loss(self, labels: Tensor) -> dict[str, Tensor]:
        """A term for a method's loss. The label -1 stands for the last class, "none"."""
        if self.logits is None:
            return {}
        return {"label": LABEL_WEIGHT * F.cross_entropy(self.logits, labels % self.logits.shape[1])}


class Standardise(nn.Module):
    """Centres and scales CLIP's features, which otherwise all point nearly the same way.

    The pooled vectors of "0" to "9" have cosines above 0.95. The statistics are buffers, so they
    travel with the model. The start mark is the same in every caption, and is dropped.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(2, WIDTH))  # of pooled vectors, and of tokens
        self.register_buffer("scale", torch.ones(2))

    def calibrate(self, text: Text) -> None:
        for kind, rows in enumerate([text.pooled, text.tokens[:, 1:][text.mask[:, 1:]]]):
            rows = rows.double()  # so that the number of threads cannot move the sums
            self.mean[kind] = rows.mean(0)
            # The floor is for sets whose captions are all alike: new prompts must stay in range.
            spread = (rows - rows.mean(0)).square().mean().sqrt()
            self.scale[kind] = 1 / spread.maximum(0.1 * rows.square().mean().sqrt())

    def pooled(self, text: Text) -> Tensor:
        return (text.pooled - self.mean[0]) * self.scale[0]

    def tokens(self, text: Text) -> tuple[Tensor, Tensor]:
        """[B, L - 1, 512], and their mask."""
        tokens = text.tokens[:, 1:].float().sub_(self.mean[1]).mul_(self.scale[1])
        return tokens, text.mask[:, 1:]


class TextReader(nn.Module):
    """Narrows each token, and sums a caption up by attending to the tokens that matter.

    With classes, it learns to tell which one a caption asks for, or none, and the summary gets that
    class's own vector: a generator's loss alone teaches reading far more slowly. Unless the set is
    `captioned`, that vector is the whole summary, since the wording says nothing more of the image.
    """

    def __init__(self, width: int, classes: int, captioned: bool, gain: float = 1.0) -> None:
        """Random first weights respond to words never seen; a small `gain` leaves few of them."""
        super().__init__()
        self.standardise = Standardise()
        self.narrow = Linear(WIDTH, width, gain)
        self.salience = Linear(width, HEADS, gain=0.1, bias=False)
        self.pooled = Linear(WIDTH, width, bias=False) if captioned else None
        self.classify = Linear(width, classes + 1) if classes else None
        self.table = Linear(classes + 1, width, (classes + 1) ** 0.5, False) if classes else None

    def forward(self, text: Text) -> Reading:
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
        return Reading(sum(parts[1:], parts[0]), context, mask, logits)


class PooledReader(nn.Module):
    """The paper's: a projection of the pooled vector alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.standardise = Standardise()
        self.project = Linear(WIDTH, width)

    def forward(self, text: Text) -> Reading:
        summary = F.leaky_relu(self.project(self.standardise.pooled(text)), 0.2)
        return Reading(summary, summary[:, None], text.mask[:, :1], None)


class Conditioned(nn.Module):
    """A network and its reader, trained as one. The reader runs once, and the network often."""

    def __init__(self, reader: TextReader | PooledReader, network: nn.Module) -> None:
        super().__init__()
        self.reader, self.network = reader, network

    def forward(self, *inputs: object) -> Tensor:
        return self.network(*inputs)
