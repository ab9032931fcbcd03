"""The peer: diffusers' conditional U-Net, trained under Accelerate and sampled by DPM-Solver.

It gets an easier task than ours: its captions are the ten bare digits, and its images and CLIP
features are tensors in memory before its clock starts.
"""

from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DConditionModel
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import accelerated
from t2i_dist.data.batch import to_pixels, to_signed
from t2i_dist.data.prepared import EMPTY_CAPTION, Prepared, Split
from t2i_dist.data.showcase import showcase
from t2i_dist.runtime import hardware
from t2i_dist.text.features import Text

NO_CAPTION = 10


class Tuning(NamedTuple):
    """The defaults did best in `python -m benchmarks.peer --tune 60`."""

    width: int = 16
    batch: int = 16
    lr: float = 4e-3


def _tensors(split: Split) -> tuple[Tensor, Tensor]:
    images = to_signed(torch.from_numpy(split.images(np.arange(len(split)))))
    return images, torch.from_numpy(split.samples["label"].astype(np.int64))


class Peer:
    def __init__(self, data: Prepared, tuning: Tuning) -> None:
        torch.manual_seed(0)
        self.data, self.tuning, self.device = data, tuning, hardware.default_device()
        self.bf16 = hardware.uses_bf16("auto", self.device)
        self.sampling_batch = 32 if self.device.type == "cpu" else 1000
        text = Text.pad(data.features(np.array([*showcase(data)[0], EMPTY_CAPTION])))
        tokens = text.tokens[:, 1:].float()  # centred as ours are, which helps it too
        self.captions = ((tokens - tokens.mean(0)) / tokens.std(0).mean()).to(self.device)
        self.noising = DDPMScheduler(
            beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction"
        )
        self.unet = UNet2DConditionModel(
            sample_size=data.shape.size,
            in_channels=data.shape.channels,
            out_channels=data.shape.channels,
            block_out_channels=(tuning.width, 2 * tuning.width, 4 * tuning.width),
            down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
            attention_head_dim=2,
            cross_attention_dim=data.shape.text.width,
        ).to(self.device, memory_format=torch.channels_last)

    def _loss(self, unet: torch.nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        noise = torch.randn_like(images)
        times = torch.randint(len(self.noising), (len(images),), device=self.device)
        guess = unet(self.noising.add_noise(images, noise, times), times, self.captions[labels])
        return F.mse_loss(guess.sample.float(), self.noising.get_velocity(images, noise, times))

    def train(self, seconds: float) -> int:
        """Returns the steps."""
        loader = DataLoader(TensorDataset(*_tensors(self.data.train)), self.tuning.batch, True)

        def loss(unet: torch.nn.Module, batch: list[Tensor]) -> Tensor:
            images, labels = (each.to(self.device) for each in batch)
            dropped = torch.rand(len(labels), device=self.device) < 0.1
            return self._loss(unet, images, labels.where(~dropped, NO_CAPTION))

        epochs = chain.from_iterable(repeat(loader))
        return accelerated.train(self.unet, loss, epochs, self.tuning.lr, seconds)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        torch.manual_seed(0)
        images, labels = (each[:1024].to(self.device) for each in _tensors(self.data.test))
        batches = zip(images.split(64), labels.split(64), strict=True)
        return float(torch.stack([self._loss(self.unet, *batch) for batch in batches]).mean())

    @torch.no_grad()
    def sample(self, labels: Tensor, guidance: float, steps: int = 16) -> Tensor:
        """uint8 [B, H, W, C]."""
        solver = DPMSolverMultistepScheduler.from_config(self.noising.config)
        solver.set_timesteps(steps)
        captions = self.captions[torch.cat([labels, torch.full_like(labels, NO_CAPTION)])]
        side = self.data.shape.size
        x = torch.randn(len(labels), self.data.shape.channels, side, side, device=self.device)
        for moment in solver.timesteps:
            with hardware.autocast(self.device, self.bf16):
                own, plain = self.unet(torch.cat([x, x]), moment, captions).sample.float().chunk(2)
            x = solver.step(plain.lerp(own, guidance), moment, x).prev_sample
        return to_pixels(x)
