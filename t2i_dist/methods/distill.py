"""A generator of one to four steps, from a flow model: DMD2 (Yin et al., 2024).

The student starts as the teacher. A critic, another copy, keeps learning to denoise the student's
images. Where the critic's guess differs from the teacher's, the student's distribution differs
from the teacher's, and that difference is its gradient. The DCGAN's discriminator adds what the
teacher itself gets wrong about real images.
"""

import copy
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from t2i_dist.config import Sampling, Weight
from t2i_dist.data.batch import Batch
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.methods.flow import Flow, add_noise, denoising_loss, per_image
from t2i_dist.methods.gan import Adversary, DiscriminatorSettings
from t2i_dist.models.text_reader import Conditioning
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

# The student ends in tanh(sharpness · x), or its noise would show in flat black and white areas.
SOFTEST, SHARPEST = 1.2, 2.8  # for a set with no pixel at either end of the range, and with all


class DistillSettings(DiscriminatorSettings):
    student_steps: Annotated[int, Field(ge=1, le=4)] = 1
    # Pure noise is passed off as this time. At 1, the teacher would ignore it and draw the mean.
    first_time: Annotated[float, Field(gt=0, le=1)] = 0.75
    teacher_guidance: Weight = 1.9
    adversarial_weight: Weight = 0.06
    critic_rate: Annotated[float, Field(gt=0)] = 5.0


class Distill(Method):
    Settings = DistillSettings
    teachers = ("flow",)
    training_only = ("teacher.denoiser.network", "critic", "discriminator")
    sampler_options = ()

    def __init__(self, settings: DistillSettings, shape: Shape, teacher: Flow) -> None:
        super().__init__()
        self.settings, self.shape, self.teacher = settings, shape, teacher
        # All share the teacher's frozen reader, so the student understands the same sentences.
        self.student = copy.deepcopy(teacher.backbone)
        self.student.register_buffer("sharpness", torch.ones(()))
        self.critic = copy.deepcopy(teacher.backbone)
        self.phases = [
            Phase("student", self.student_loss),
            Phase("critic", self.critic_loss, rate=settings.critic_rate),
        ]
        if settings.adversarial_weight:
            self.discriminator = Adversary(settings, teacher.settings.text_width, shape)
            rate = settings.discriminator_rate
            self.phases.append(Phase("discriminator", self.discriminator_loss, rate=rate))

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(batch)
        taught = self.teacher.backbone.state_dict()
        extreme = (batch.images.abs() >= 1).double().mean()
        sharpness = SOFTEST + (SHARPEST - SOFTEST) * extreme
        self.student.load_state_dict({**taught, "sharpness": sharpness})
        self.critic.load_state_dict(taught)

    def _draw(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        return (
            self.student(noisy, time, conditioning) * self.student.get_buffer("sharpness")
        ).tanh()

    def _inputs(self, conditioning: Conditioning, noise: Noise) -> tuple[Tensor, Tensor]:
        """What each of the student's steps is given: images [steps, B, C, H, W], and times."""
        count, first = self.settings.student_steps, self.settings.first_time
        inputs = [first * noise.image(*self.shape.image)]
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
        conditioning = teacher.condition(batch.text)
        inputs, times = self._inputs(conditioning, noise)
        step = (noise.uniform() * settings.student_steps).long()
        rows = torch.arange(len(step), device=step.device)
        fakes = self._draw(inputs[step, rows], times[step, rows], conditioning)
        batch.kept.update(fakes=fakes.detach(), conditioning=conditioning)
        with torch.no_grad():
            time = self.teacher.times(noise)
            noisy = add_noise(fakes, time, noise)
            real = teacher.backbone(noisy, time, conditioning)
            if settings.teacher_guidance != 1:
                against = teacher.condition(batch.empty).expand(len(fakes))
                real = teacher.backbone(noisy, time, against).lerp(real, settings.teacher_guidance)
            scale = per_image((fakes - real).abs().mean((1, 2, 3))).clamp(min=1e-3)
            target = fakes - (self.critic(noisy, time, conditioning) - real) / scale
        losses = {"distribution": (fakes - target).square().mean() / 2}
        if settings.adversarial_weight:
            fooled = self.discriminator.generator_loss(fakes, conditioning.summary, batch)
            losses |= {name: settings.adversarial_weight * term for name, term in fooled.items()}
        return losses

    def critic_loss(self, batch: Batch) -> Losses:
        fakes, conditioning = batch.kept["fakes"], batch.kept["conditioning"]
        time = self.teacher.times(batch.noise)
        return {"critic": denoising_loss(self.critic, fakes, time, conditioning, batch.noise)}

    def discriminator_loss(self, batch: Batch) -> Losses:
        return self.discriminator.loss(
            batch.kept["fakes"], batch.kept["conditioning"].summary, batch
        )

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        conditioning = self.teacher.condition(text)
        inputs, times = self._inputs(conditioning, noise)
        return self._draw(inputs[-1], times[-1], conditioning)
