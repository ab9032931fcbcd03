"""What the loop and the pipeline know of a way of learning."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from t2i_dist.config import Sampling, Section, validate
from t2i_dist.data.batch import Batch
from t2i_dist.data.shape import Shape
from t2i_dist.models.perception import Perceive
from t2i_dist.models.text_reader import Standardise
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

__all__ = ["Losses", "Method", "Phase", "Shape", "Source"]

type Losses = dict[str, Tensor]
"""Named terms, each a mean over the batch and already weighted. Their sum is minimised."""


class Phase(NamedTuple):
    """One update of one network in a step. All other networks are frozen meanwhile."""

    network: str  # the attribute of the method that holds it
    loss: Callable[[Batch], Losses]
    every: int = 1
    rate: float = 1.0  # times optim.lr
    start: float = 0.0  # the share of the run's steps for which it waits
    momentum: float | None = None  # in place of the first of optim.betas

    def is_due(self, step: int, steps: int) -> bool:
        return step % self.every == 0 and step > self.start * steps


class Source(NamedTuple):
    """A picture that sampling starts from, in place of pure noise (img2img)."""

    image: Tensor  # [1, C, H, W] in [-1, 1]
    strength: float  # the time to which it is noised: 0 keeps all of it, and 1 nothing


class Method(nn.Module):
    """Built as `Method(settings, shape, teacher)`. All state that changes is in its networks."""

    Settings: ClassVar[type[Section]]
    teachers: ClassVar[tuple[str, ...]] = ()  # the methods that it can build on
    shares_teachers_data: ClassVar[bool] = True  # or else the teacher may be from any set
    training_only: ClassVar[tuple[str, ...]] = ()  # parts that the model file leaves out
    trains: ClassVar[bool] = True
    generates: ClassVar[bool] = True
    varies: ClassVar[bool] = False  # it has `vary`
    sampler_options: tuple[str, ...] = ("steps", "guidance", "negative")

    phases: list[Phase]
    encode: Callable[[Tensor], Tensor] | None = None  # if set, batches hold its results

    @classmethod
    def takes_any_size(cls, values: Mapping[str, Any]) -> bool:
        """Whether it can train on buckets and draw other shapes, with these `model.*` settings."""
        return False

    @classmethod
    def uses_resnet(cls, values: Mapping[str, Any]) -> bool:
        """Whether its losses need the frozen ResNet, with these `model.*` settings."""
        return False

    def take_resnet(self, perceive: Perceive) -> None:
        """Called before training, if so. It is a function, so that it is never stored."""

    @classmethod
    def parse_settings(cls, values: Mapping[str, Any]) -> Section:
        """The recipe's `model.*`, checked, with its defaults filled in."""
        return validate(cls.Settings, values, "model.")

    def calibrate(self, batch: Batch) -> None:
        """Set buffers and starting weights from a large batch, before the first step."""
        for phase in self.phases:
            for module in self.get_submodule(phase.network).modules():
                if isinstance(module, Standardise):
                    module.calibrate(batch.text)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        """[B, C, H, W] in [-1, 1]. `negative` has one row: by default, the empty caption."""
        raise NotImplementedError

    def vary(
        self, text: Text, negative: Text, noise: Noise, sampling: Sampling, source: Source
    ) -> Tensor:
        """As `sample`, but each image is a variation of the source."""
        raise NotImplementedError

    def illustrate(self, batch: Batch, sampling: Sampling) -> Tensor:
        """What to show of the training's progress, given real images and their captions."""
        return self.sample(batch.text, batch.empty, batch.noise, sampling)

    def held_out_loss(self, batch: Batch) -> Tensor | None:
        """A loss that falls as the model improves, if the method has one."""
        return None
