"""OpenAI's CLIP ViT-B/32, built by open_clip, one tower at a time.

open_clip takes seconds to import, so only building a tower does that.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from t2i_dist.runtime import weights
from t2i_dist.text.base import TextEncoder, TextSpec
from t2i_dist.text.features import Features
from t2i_dist.text.tree import Tree, batches

# Token features are read half-way up the tower's 12 blocks. Higher up, a token's own identity fades
# into its context, and a "7" in a new sentence is no longer recognised. The pooled vector, from the
# top, supplies the meaning of the whole.
TOKEN_BLOCK = 6
CLIP = TextSpec(f"ViT-B-32-quickgelu/openai/block-{TOKEN_BLOCK}", 512, 77, True, start_marks=1)
QUICK_GELU = 1.702  # it is x · sigmoid(1.702 x), or silu(1.702 x) / 1.702


def _load(tower: nn.Module, prefix: str, device: torch.device) -> Any:
    """Give a tower on the meta device its weights, and leave the other tower's on disk."""
    with safe_open(weights.CLIP.path(), "pt") as file:
        state = {name: file.get_tensor(prefix + name).float() for name in tower.state_dict()}
    tower.load_state_dict(state, assign=True)
    return tower.requires_grad_(False).eval().to(device)


def image_tower(device: torch.device) -> nn.Module:
    """Maps normalised [B, 3, 224, 224] images to [B, 512]."""
    from open_clip.layers import QuickGELU
    from open_clip.transformer import VisionTransformer

    with torch.device("meta"):
        tower = VisionTransformer(224, 32, 768, 12, 12, 4.0, output_dim=512, act_layer=QuickGELU)
    return _load(tower, "visual.", device)


def _attend(attention: Any, x: Tensor, tree: Tree) -> Tensor:
    """Causal self-attention along each caption's path, from nodes [N, 512] to nodes."""
    projected = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
    heads = F.embedding(tree.paths, projected).unflatten(2, (3, attention.num_heads, -1))
    query, key, value = heads.permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return mixed[tree.owners, :, tree.depths].flatten(1)


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    """With the activation's constant in the two products, so that it makes one pass in place."""
    first, second = mlp.c_fc, mlp.c_proj
    hidden = torch.addmm(first.bias, x, first.weight.T, beta=QUICK_GELU, alpha=QUICK_GELU)
    hidden = F.silu(hidden, inplace=True)
    return torch.addmm(second.bias, hidden, second.weight.T, alpha=1 / QUICK_GELU)


class Clip(TextEncoder):
    spec, bears_bf16 = CLIP, True

    @classmethod
    def download(cls) -> Path:
        return weights.CLIP.path()

    def __init__(self, device: torch.device) -> None:
        from open_clip import SimpleTokenizer
        from open_clip.layers import QuickGELU
        from open_clip.transformer import TextTransformer

        super().__init__(device)
        with torch.device("meta"):
            tower = TextTransformer(act_layer=QuickGELU)
        tower.attn_mask = None  # not among the weights
        self.tower = _load(tower, "", device)
        self.tokenizer = SimpleTokenizer()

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
        tower, blocks = self.tower, self.tower.transformer.resblocks
        x = tower.token_embedding(tree.tokens) + tower.positional_embedding[tree.depths]
        for number, block in enumerate(blocks, 1):
            mixed = _attend(block.attn, block.ln_1(x), tree)
            if number == len(blocks):  # only each first end mark, the highest token, is read
                ends = tree.paths.gather(1, tree.tokens[tree.paths].argmax(1, True))[:, 0]
                x, mixed = x[ends], mixed[ends]
            x += block.attn.out_proj(mixed)
            x += _feed_forward(block.mlp, block.ln_2(x))
            if number == TOKEN_BLOCK:
                per_token = tower.ln_final(x)[tree.paths]
        pooled = tower.ln_final(x) @ tower.text_projection
        return torch.cat([pooled[:, None], per_token], dim=1).half()
