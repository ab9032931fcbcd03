"""The peer: a diffusers U-Net, trained under Accelerate and sampled by DPM-Solver.

On a labelled set it is told the class, which is easier than reading a caption. On any other it
attends to the CLIP features, standardised as ours are. Its batches come from our loader, in memory.
"""

from functools import partial
from itertools import count
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DConditionModel, UNet2DModel
from torch import Tensor, nn

from benchmarks import accelerated
from t2i_dist import config
from t2i_dist.data.batch import Batch, to_pixels
from t2i_dist.data.loader import Loader
from t2i_dist.data.prepared import EMPTY_CAPTION, NO_LABEL, Prepared
from t2i_dist.data.shape import Shape
from t2i_dist.evaluation.subjects import asked_rows
from t2i_dist.models.text_reader import Standardise
from t2i_dist.runtime import hardware
from t2i_dist.text.features import Text

NOISING = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
SAMPLING_STEPS = 16


class Tuning(NamedTuple):
    """The defaults did best in ten minutes of one core on CIFAR-10."""

    width: int = 16
    batch: int = 16
    lr: float = 3e-3


def _unet(shape: Shape, width: int) -> nn.Module:
    shared = {
        "in_channels": shape.channels,
        "out_channels": shape.channels,
        "block_out_channels": (width, 2 * width, 2 * width),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    if not shape.captioned:
        return UNet2DModel(
            down_block_types=["DownBlock2D"] * 3,
            up_block_types=["UpBlock2D"] * 3,
            add_attention=False,
            num_class_embeds=1 + len(shape.classes),
            **shared,
        )
    return UNet2DConditionModel(
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=shape.text.width,
        **shared,
    )


class Peer:
    def __init__(self, data: Prepared, tuning: Tuning) -> None:
        torch.manual_seed(0)
        self.data, self.tuning, self.device = data, tuning, hardware.default_device()
        self.batch_size = 32 if self.device.type == "cpu" else 1000  # in sampling
        settings = config.Data(caption_dropout=0.1, bare_labels=1)
        self.loader = Loader(data.train, settings, 0, tuning.batch, self.device)
        self.standardise = Standardise(data.shape.text).to(self.device)
        self.standardise.calibrate(self.loader.batch(1, range(1024)).text)
        self.unet = _unet(data.shape, tuning.width)
        self.unet.to(self.device, memory_format=torch.channels_last)

    def _predict(
        self, unet: nn.Module, x: Tensor, times: Tensor, text: Text, labels: Tensor
    ) -> Tensor:
        if not self.data.shape.captioned:
            return unet(x, times, labels - NO_LABEL).sample.float()
        tokens, mask = self.standardise.tokens(text)
        return unet(x, times, tokens, encoder_attention_mask=mask).sample.float()

    def _loss(self, unet: nn.Module, batch: Batch) -> Tensor:
        noise = torch.randn_like(batch.images)
        times = torch.randint(len(NOISING), (len(noise),), device=self.device)
        noisy = NOISING.add_noise(batch.images, noise, times)
        guess = self._predict(unet, noisy, times, batch.text, batch.labels)
        return F.mse_loss(guess, NOISING.get_velocity(batch.images, noise, times))

    def train(self, seconds: float) -> Self:
        self.loader.keep_in_memory()
        batches = map(partial(self.loader.batch, rows=range(self.tuning.batch)), count(1))
        self.steps = accelerated.train(self.unet, self._loss, batches, self.tuning.lr, seconds)
        return self

    @torch.no_grad()
    def sample(self, rows: np.ndarray, guidance: float, steps: int) -> Tensor:
        """uint8 [B, H, W, C], for the captions of these test images."""
        test, shape = self.data.test, self.data.shape
        captions = np.concatenate([test.first_captions(rows), np.full(len(rows), EMPTY_CAPTION)])
        text = Text.pad(self.data.features(captions)).to(self.device)
        labels = np.concatenate([test.samples["label"][rows], np.full(len(rows), NO_LABEL)])
        asked = text, torch.from_numpy(labels).to(self.device)
        solver = DPMSolverMultistepScheduler.from_config(NOISING.config)
        solver.set_timesteps(steps)
        x = torch.randn(len(rows), shape.channels, *shape.sides, device=self.device)
        for moment in solver.timesteps:
            with hardware.autocast(self.device, hardware.uses_bf16("auto", self.device)):
                own, plain = self._predict(self.unet, torch.cat([x, x]), moment, *asked).chunk(2)
            x = solver.step(plain.lerp(own, guidance), moment, x).prev_sample
        return to_pixels(x)


class Sampled:
    """The peer's images for the prompts that our models are asked, as the evaluator takes them."""

    captioned = True

    def __init__(self, peer: Peer, guidance: float, steps: int, count: int) -> None:
        self.peer, self.guidance, self.steps, self.count = peer, guidance, steps, count
        self.batch_size, self.rows = peer.batch_size, asked_rows(peer.data, count)
        self.labels = peer.data.test.samples["label"][self.rows]

    def pixels(self, rows: np.ndarray) -> Tensor:
        return self.peer.sample(self.rows[rows], self.guidance, self.steps)

    def captions(self, rows: np.ndarray) -> list[str]:
        return self.peer.data.strings(self.peer.data.test.first_captions(self.rows[rows]))
