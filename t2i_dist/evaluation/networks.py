"""The pretrained networks that images are scored with. Each takes uint8 [B, H, W, C] only."""

import io
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.errors import UserError
from t2i_dist.runtime import files, weights
from t2i_dist.text.clip import image_tower

TIMM, ORIGINAL = "timm", "2015"
CLIP_NAME = "CLIP ViT-B/32 (OpenAI)"
INCEPTION_FEATURES = 2048
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def _planes(pixels: Tensor) -> Tensor:
    if pixels.dtype != torch.uint8:
        raise TypeError(f"Images are scored as uint8, not as {pixels.dtype}.")
    return pixels.permute(0, 3, 1, 2)


def _rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def _streamline(network: Any) -> Any:
    """Fold each BatchNorm into its convolution, and go channels-last."""
    for block in list(network.eval().modules()):
        if isinstance(conv := getattr(block, "conv", None), nn.Conv2d):
            block.conv = nn.utils.fuse_conv_bn_eval(conv, block.bn)
            block.bn = nn.ReLU(inplace=True)
    return network.requires_grad_(False).to(memory_format=torch.channels_last)


def inception_name(choice: str) -> str:
    """`choice` is timm, 2015, or the path of the 2015 network's weights."""
    if choice == TIMM:
        return f"InceptionV3 ({weights.INCEPTION.repository})"
    if choice == ORIGINAL:
        return "InceptionV3 (2015, torch-fidelity)"
    if not Path(choice).is_file():
        raise UserError(f"--inception takes timm, 2015 or a file of weights, and {choice} is none.")
    return f"InceptionV3 (2015 layout, weights {files.seal(Path(choice))['sha256'][:8]})"


def original_weights(choice: str = ORIGINAL) -> dict[str, Tensor]:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    if choice != ORIGINAL:
        return torch.load(choice, "cpu", weights_only=True)
    try:
        return torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, weights_only=True)
    except OSError as error:
        raise weights.missing("the 2015 Inception", "t2i-dist fetch --inception-2015") from error


class TimmInception(nn.Module):
    """Returns 2,048 pooled features, followed by the logits."""

    side = 299

    def __init__(self) -> None:
        from timm.models.inception_v3 import InceptionV3

        super().__init__()
        with torch.device("meta"):
            network = InceptionV3()
        state = safetensors.torch.load_file(weights.INCEPTION.path())
        network.load_state_dict({name: state[name] for name in network.state_dict()}, assign=True)
        self.network = _streamline(network)

    def forward(self, pixels: Tensor) -> Tensor:
        images = F.interpolate(_planes(pixels) / 127.5 - 1, self.side, mode="bilinear")
        features = self.network.forward_features(_rgb(images)).float().mean((2, 3))
        with torch.autocast(features.device.type, enabled=False):
            return torch.cat([features, self.network.fc(features)], 1)


class OriginalInception(nn.Module):
    """The TensorFlow network of published scores, with its own resizing and unbiased logits."""

    def __init__(self, choice: str) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

        super().__init__()
        checked = io.BytesIO()  # torch-fidelity would unpickle anything, so it gets our copy
        try:
            torch.save(original_weights(choice), checked)
            checked.seek(0)
            network = FeatureExtractorInceptionV3("2015", ["2048", "logits_unbiased"], checked)
        except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError):
            raise UserError(
                f"{choice} does not hold the plain weights of the 2015 Inception."
            ) from None
        self.network = _streamline(network)

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):  # published scores are fp32's
            return torch.cat(self.network(_rgb(_planes(pixels))), 1)


def inception(choice: str) -> nn.Module:
    return TimmInception() if choice == TIMM else OriginalInception(choice)


class ClipImages(nn.Module):
    """Returns CLIP's image vectors [B, 512]."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.tower = image_tower(device)
        self.mean, self.std = (
            torch.tensor(v, device=device).view(3, 1, 1) for v in (CLIP_MEAN, CLIP_STD)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        images = F.interpolate(_planes(pixels) / 255, 224, mode="bicubic", antialias=True)
        return self.tower((_rgb(images).clamp(0, 1) - self.mean) / self.std)
