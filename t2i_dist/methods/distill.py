"""A generator of one to four steps, from a flow model: DMD2 (Yin et al., 2024).

The student starts as the teacher. A critic, another copy, keeps learning to denoise the student's
images. Where the critic's guess differs from the teacher's, the student's distribution differs
from the teacher's, and that difference is its gradient. A discriminator adds what the teacher
itself gets wrong about real images. The student of a latent model works on latents throughout.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from t2i_dist.config import Sampling, Weight
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.methods.flow import Flow, add_noise, denoising_loss, per_image
from t2i_dist.methods.gan import Adversary, DiscriminatorSettings
from t2i_dist.methods.latent import Latent
from t2i_dist.methods.projected import ProjectedAdversary, ProjectedSettings, cheap_side
from t2i_dist.models.perception import Perceive
from t2i_dist.models.text_reader import Conditioning
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

# A student of digits ends in tanh(sharpness · x), or its noise would show in their flat areas.
SOFTEST, SHARPEST = 1.2, 2.8  # for a set with no pixel at either end of the range, and with all


class DistillSettings(DiscriminatorSettings):
    student_steps: Annotated[int, Field(ge=1, le=4)] = 1  # the student's sampling steps
    # Pure noise is passed off as this time. At 1, the teacher would ignore it and draw the mean.
    first_time: Annotated[float, Field(gt=0, le=1)] = 0.75
    teacher_guidance: Weight = 1.9  # the classifier-free guidance that is distilled
    adversarial_weight: Weight = 0.06  # of the discriminator's loss; 0 for no discriminator
    critic_rate: Annotated[float, Field(gt=0)] = 5.0  # times the optimizer's rates
    squash: bool = True  # end in a tanh; never on latents, which have no bounds
    projected: bool = False  # the discriminator on a frozen ResNet, in place of the DCGAN's


def _projected(settings: DistillSettings, text_width: int, shape: Shape) -> ProjectedAdversary:
    """The teacher already gives variety and follows captions, so this judges only the look."""
    own = ProjectedSettings(
        discriminator_width=settings.discriminator_width,
        perceived_side=cheap_side(shape),
        spacing_weight=0,
        matching_weight=0,
        caption_weight=0,
    )
    return ProjectedAdversary(own, text_width, shape)


class Distill(Method):
    Settings = DistillSettings
    teachers = ("flow", "latent")
    training_only = ("teacher.denoiser.network", "critic", "discriminator")

    def __init__(self, settings: DistillSettings, shape: Shape, teacher: Flow) -> None:
        super().__init__()
        self.settings, self.shape, self.teacher = settings, teacher.shape, teacher
        self.encode, self.sampler_options = teacher.encode, ("size",) * teacher.backbone.any_size
        self.squashes = settings.squash and not isinstance(teacher, Latent)
        # All share the teacher's frozen reader, so the student understands the same sentences.
        self.student = copy.deepcopy(teacher.backbone)
        self.student.register_buffer("sharpness", torch.ones(()))
        self.critic = copy.deepcopy(teacher.backbone)
        self.phases = [
            Phase("student", self.student_loss),
            Phase("critic", self.critic_loss, rate=settings.critic_rate),
        ]
        self.discriminator: Adversary | ProjectedAdversary
        if settings.adversarial_weight:
            width = teacher.settings.text_width
            if not settings.projected:
                self.discriminator = Adversary(settings, width, self.shape)
            elif isinstance(teacher, Latent):
                raise UserError("model.projected is for pixels, and not for latents.")
            else:
                self.discriminator = _projected(settings, width, shape)
            rate = settings.discriminator_rate
            self.phases.append(Phase("discriminator", self.discriminator_loss, rate=rate))

    @classmethod
    def takes_any_size(cls, values: Mapping[str, Any]) -> bool:
        """It trains on its teacher's set, so it meets buckets only where the teacher took them."""
        return True

    @classmethod
    def uses_resnet(cls, values: Mapping[str, Any]) -> bool:
        return bool(values["projected"] and values["adversarial_weight"])

    def take_resnet(self, perceive: Perceive) -> None:
        self.discriminator.perceive = perceive

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(batch)
        if isinstance(judge := getattr(self, "discriminator", None), ProjectedAdversary):
            judge.calibrate(self._resized(batch.images))
        taught = self.teacher.backbone.state_dict()
        extreme = (batch.images.abs() >= 1).double().mean()
        sharpness = SOFTEST + (SHARPEST - SOFTEST) * extreme
        self.student.load_state_dict({**taught, "sharpness": sharpness})
        self.critic.load_state_dict(taught)

    def _draw(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        clean = self.student(noisy, time, conditioning)
        if self.squashes:
            return (clean * self.student.get_buffer("sharpness")).tanh()
        return clean.clamp(-self.teacher.bound, self.teacher.bound)  # so it may overshoot white

    def _resized(self, images: Tensor) -> Tensor:
        """The discriminator takes one shape, whichever the bucket."""
        if images.shape[2:] == self.shape.sides:
            return images
        return F.interpolate(images, self.shape.sides, mode="bilinear")

    def _real(self, batch: Batch) -> Batch:
        """As the discriminator sees it."""
        if isinstance(self.teacher, Latent):
            batch = self.teacher.normalised(batch)
        return replace(batch, images=self._resized(batch.images))

    def _inputs(
        self, conditioning: Conditioning, noise: Noise, sides: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """What each of the student's steps is given: images [steps, B, C, H, W], and times."""
        count, first = self.settings.student_steps, self.settings.first_time
        inputs = [first * noise.image(self.shape.channels, *sides)]
        inputs[0] = inputs[0] + (1 - first) * self.student.mean
        times = [
            inputs[0].new_full((len(inputs[0]),), first * (1 - n / count)) for n in range(count)
        ]
        for time, following in pairwise(times):
            with torch.no_grad():
                clean = self._draw(inputs[-1], time, conditioning)
            inputs.append(add_noise(clean, following, noise))
        return torch.stack(inputs), torch.stack(times)

    def student_loss(self, batch: Batch) -> Losses:
        settings, teacher, noise = self.settings, self.teacher, batch.noise
        conditioning, sides = teacher.condition(batch.text), batch.images.shape[2:]
        inputs, times = self._inputs(conditioning, noise, sides)
        step = (noise.uniform() * settings.student_steps).long()
        rows = torch.arange(len(step), device=step.device)
        fakes = self._draw(inputs[step, rows], times[step, rows], conditioning)
        batch.kept.update(fakes=fakes.detach(), conditioning=conditioning)
        with torch.no_grad():
            time = teacher.times(noise, sides)
            noisy = add_noise(fakes, time, noise)
            real = teacher.backbone(noisy, time, conditioning)
            if settings.teacher_guidance != 1:
                against = teacher.condition(batch.empty).expand(len(fakes))
                real = teacher.backbone(noisy, time, against).lerp(real, settings.teacher_guidance)
            scale = per_image((fakes - real).abs().mean((1, 2, 3))).clamp(min=1e-3)
            target = fakes - (self.critic(noisy, time, conditioning) - real) / scale
        losses = {"distribution": (fakes - target).square().mean() / 2}
        if settings.adversarial_weight:
            shown = self._resized(fakes), conditioning.summary, self._real(batch)
            fooled = self.discriminator.generator_loss(*shown)
            losses |= {name: settings.adversarial_weight * term for name, term in fooled.items()}
        return losses

    def critic_loss(self, batch: Batch) -> Losses:
        fakes, conditioning = batch.kept["fakes"], batch.kept["conditioning"]
        time = self.teacher.times(batch.noise, fakes.shape[2:])
        return {"critic": denoising_loss(self.critic, fakes, time, conditioning, batch.noise)}

    def discriminator_loss(self, batch: Batch) -> Losses:
        if isinstance(self.discriminator, ProjectedAdversary):
            return self.discriminator.loss(batch)
        fakes, summary = self._resized(batch.kept["fakes"]), batch.kept["conditioning"].summary
        return self.discriminator.loss(fakes, summary, self._real(batch))

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        teacher, conditioning = self.teacher, self.teacher.condition(text)
        inputs, times = self._inputs(conditioning, noise, teacher.drawn_sides(sampling))
        drawn = self._draw(inputs[-1], times[-1], conditioning)
        return teacher.decoded(drawn, sampling) if isinstance(teacher, Latent) else drawn
