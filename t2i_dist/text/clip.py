"""OpenAI's CLIP ViT-B/32, built by open_clip, one tower at a time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import open_clip
import torch
from open_clip.layers import QuickGELU
from open_clip.transformer import TextTransformer, VisionTransformer
from safetensors import safe_open
from torch import Tensor, nn

from t2i_dist import weights
from t2i_dist.text.features import MAX_TOKENS, TOKEN_BLOCK, Features

TOKENS_A_BATCH = {"cpu": 1024, "cuda": 32768}


def _load(tower: nn.Module, prefix: str, device: torch.device) -> Any:
    """Give a tower on the meta device its weights, and leave the other tower's on disk."""
    with safe_open(weights.CLIP.path(), "pt") as file:
        state = {name: file.get_tensor(prefix + name).float() for name in tower.state_dict()}
    tower.load_state_dict(state, assign=True)
    return tower.requires_grad_(False).eval().to(device)


def image_tower(device: torch.device) -> nn.Module:
    """Maps normalised [B, 3, 224, 224] images to [B, 512]."""
    with torch.device("meta"):
        tower = VisionTransformer(224, 32, 768, 12, 12, 4.0, output_dim=512, act_layer=QuickGELU)
    return _load(tower, "visual.", device)


class TextEncoder:
    def __init__(self, device: torch.device) -> None:
        with torch.device("meta"):
            tower = TextTransformer(act_layer=QuickGELU)
        tower.attn_mask = tower.build_causal_mask()  # not among the weights
        self.tower = _load(tower, "", device)
        self.tokenizer = open_clip.SimpleTokenizer()
        self.device = device

    def tokenize(self, caption: str) -> tuple[list[int], bool]:
        """The caption's tokens between their marks, and whether its end had to be cut."""
        words = self.tokenizer.encode(caption)
        kept = words[: MAX_TOKENS - 2]
        return [self.tokenizer.sot_token_id, *kept, self.tokenizer.eot_token_id], kept != words

    @torch.inference_mode()
    def encode(self, tokens: Sequence[list[int]]) -> list[Features]:
        """The tower is causal, so captions of one length run together with no padding at all."""
        by_length = defaultdict(list)
        for place, caption in enumerate(tokens):
            by_length[len(caption)].append(place)
        found: dict[int, Features] = {}
        for length, places in by_length.items():
            count = TOKENS_A_BATCH[self.device.type] // length
            for start in range(0, len(places), count):
                batch = places[start : start + count]
                features = self._run(torch.tensor([tokens[place] for place in batch]))
                found.update(zip(batch, features.half().cpu().numpy(), strict=True))
        return [found[place] for place in range(len(tokens))]

    def _run(self, tokens: Tensor) -> Tensor:
        found = self.tower.forward_intermediates(
            tokens.to(self.device), indices=[TOKEN_BLOCK - 1], normalize_intermediates=True
        )
        return torch.cat([found["text_features"][:, None], *found["text_intermediates"]], dim=1)
