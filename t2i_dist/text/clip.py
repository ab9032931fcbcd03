"""OpenAI's CLIP ViT-B/32, one tower at a time.

open_clip's models take seconds to import, so the text tower runs on the bare weights.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from t2i_dist.runtime import imports, weights
from t2i_dist.text.base import TextEncoder, TextSpec
from t2i_dist.text.features import Features
from t2i_dist.text.tree import Tree, batches

# Token features are read half-way up the tower's 12 blocks. Higher up, a token's own identity fades
# into its context, and a "7" in a new sentence is no longer recognised. The pooled vector, from the
# top, supplies the meaning of the whole.
TOKEN_BLOCK, BLOCKS, HEADS = 6, 12, 8
CLIP = TextSpec(f"ViT-B-32-quickgelu/openai/block-{TOKEN_BLOCK}", 512, 77, True, start_marks=1)
QUICK_GELU = 1.702  # it is x · sigmoid(1.702 x), or silu(1.702 x) / 1.702


def _read(device: torch.device, visual: bool) -> dict[str, Tensor]:
    """One tower's weights. The other's stay on disk."""
    with safe_open(weights.CLIP.path(), "pt") as file:
        names = [name for name in file.keys() if name.startswith("visual.") == visual]  # noqa: SIM118
        return {n.removeprefix("visual."): file.get_tensor(n).to(device).float() for n in names}


def image_tower(device: torch.device) -> nn.Module:
    """Maps normalised [B, 3, 224, 224] images to [B, 512]."""
    from open_clip.layers import QuickGELU
    from open_clip.transformer import VisionTransformer

    with torch.device("meta"):
        tower = VisionTransformer(224, 32, 768, 12, 12, 4.0, output_dim=512, act_layer=QuickGELU)
    tower.load_state_dict(_read(device, visual=True), assign=True)
    return tower.requires_grad_(False).eval()


def _attend(projected: Tensor, tree: Tree) -> Tensor:
    """Causal self-attention along each caption's path, from nodes [N, 3 · 512] to nodes."""
    heads = F.embedding(tree.paths, projected.float()).unflatten(2, (3, HEADS, -1))
    query, key, value = heads.permute(2, 0, 3, 1, 4)
    with torch.autocast(heads.device.type, enabled=False):  # on short paths, bf16 is slower
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return mixed[tree.owners, :, tree.depths].flatten(1)


class Clip(TextEncoder):
    spec, bears_bf16 = CLIP, True

    @classmethod
    def download(cls) -> Path:
        return weights.CLIP.path()

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.tokenizer = imports.part("open_clip.tokenizer").SimpleTokenizer()
        self.weights = _read(device, visual=False)
        for name, weight in self.weights.items():  # so that the activation is one pass, in place
            if ".c_fc." in name or name.endswith(".c_proj.weight"):
                self.weights[name] = weight * QUICK_GELU ** (1 if ".c_fc." in name else -1)

    @cached_property
    def narrow(self) -> dict[str, Tensor]:
        """In bf16, or autocast would convert them in every call."""
        return {name: w.bfloat16() for name, w in self.weights.items() if ".resblocks." in name}

    def _linear(self, x: Tensor, name: str) -> Tensor:
        own = self.narrow if torch.is_autocast_enabled(self.device.type) else self.weights
        return F.linear(x, own[f"{name}weight"], own[f"{name}bias"])

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, weight.shape, weight, bias)

    def tokenize(self, caption: str) -> tuple[list[int], bool]:
        words = self.tokenizer.encode(caption)
        kept = words[: CLIP.length - 2]
        return [self.tokenizer.sot_token_id, *kept, self.tokenizer.eot_token_id], kept != words

    @torch.inference_mode()
    def encode(self, tokens: Sequence[list[int]]) -> list[Features]:
        found: dict[int, Features] = {}
        for places in batches(tokens, self.tokens_a_batch):
            padded = self._run(Tree.of([tokens[place] for place in places], self.device))
            for place, rows in zip(places, padded.cpu().numpy(), strict=True):
                found[place] = rows[: 1 + len(tokens[place])].copy()
        return [found[place] for place in range(len(tokens))]

    def _run(self, tree: Tree) -> Tensor:
        """The tower's forward pass, once for each node and never for padding. [B, 1 + L, 512]."""
        x = self.weights["token_embedding.weight"][tree.tokens]
        x += self.weights["positional_embedding"][tree.depths]
        for number in range(1, 1 + BLOCKS):
            block = f"transformer.resblocks.{number - 1}"
            projected = self._linear(self._norm(x, f"{block}.ln_1"), f"{block}.attn.in_proj_")
            mixed = _attend(projected, tree)
            if number == BLOCKS:  # only each first end mark, the highest token, is read
                ends = tree.paths.gather(1, tree.tokens[tree.paths].argmax(1, True))[:, 0]
                x, mixed = x[ends], mixed[ends]
            x += self._linear(mixed, f"{block}.attn.out_proj.")
            hidden = self._linear(self._norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc.")
            x += self._linear(F.silu(hidden, inplace=True), f"{block}.mlp.c_proj.")
            if number == TOKEN_BLOCK:
                per_token = self._norm(x, "ln_final")[tree.paths]
        pooled = self._norm(x, "ln_final") @ self.weights["text_projection"]
        return torch.cat([pooled[:, None], per_token], dim=1).half()
