"""A diffusers `AutoencoderKL` as a `Codec`. Its weights stay in the hub's cache, or its folder."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from t2i_dist.config import Name, Section
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.models.layers import Sides, crop, shrunk
from t2i_dist.runtime import hardware, hub

WEIGHTS = "diffusion_pytorch_model.safetensors"
PIXELS_AT_ONCE = {"cpu": 2**16, "cuda": 2**21}  # it has 128 channels or more at full resolution


class PretrainedSettings(Section):
    identity: Name
    factor: Annotated[int, Field(ge=1, le=64)]
    latent_channels: Annotated[int, Field(ge=1, le=64)]


def describe(identity: str) -> PretrainedSettings | None:
    """From its config alone. None for any other kind of model."""
    config = hub.configs(identity).get("config.json", {})
    if config.get("_class_name") != "AutoencoderKL":
        return None
    hub.require_extra("A pretrained autoencoder", "diffusers")
    factor, channels = 2 ** (len(config["block_out_channels"]) - 1), config["latent_channels"]
    return PretrainedSettings(identity=identity, factor=factor, latent_channels=channels)


def download(identity: str) -> Path:
    hub.require_extra("A pretrained autoencoder", "diffusers")
    if not ((folder := hub.folder(identity, WEIGHTS, "config.json")) / WEIGHTS).is_file():
        raise UserError(f"{identity} has no {WEIGHTS}.")
    return folder


@cache
def load(identity: str, device: torch.device) -> Any:
    folder = download(identity)
    from diffusers import AutoencoderKL

    network: Any = AutoencoderKL.from_pretrained(folder, use_safetensors=True)
    return network.requires_grad_(False).eval().to(device, memory_format=torch.channels_last)


class PretrainedCodec:
    """Grey images go in as three equal channels, and come out as their mean."""

    def __init__(self, settings: PretrainedSettings, channels: int) -> None:
        self.settings, self.channels = settings, channels

    def latent_shape(self, shape: Shape) -> Shape:
        height, width = shrunk(shape.sides, self.settings.factor)
        return replace(shape, height=height, width=width, channels=self.settings.latent_channels)

    def encode(self, images: Tensor) -> Tensor:
        network, factor = load(self.settings.identity, images.device), self.settings.factor
        down, across = (-side % factor for side in images.shape[2:])
        images = F.pad(images, (0, across, 0, down), "replicate").expand(-1, 3, -1, -1)
        with hardware.autocast(images.device, hardware.uses_bf16("auto", images.device)):
            parts = images.split(_at_once(images.shape[2:], images.device))
            return torch.cat([network.encode(part).latent_dist.mean for part in parts]).float()

    def decode(self, latents: Tensor, sides: Sides) -> Tensor:
        network = load(self.settings.identity, latents.device)
        parts = latents.split(_at_once(sides, latents.device))
        images = crop(torch.cat([network.decode(part).sample for part in parts]), sides).float()
        return images if self.channels == 3 else images.mean(1, keepdim=True)


def _at_once(sides: tuple[int, ...], device: torch.device) -> int:
    return max(1, PIXELS_AT_ONCE[device.type] // (sides[0] * sides[1]))
