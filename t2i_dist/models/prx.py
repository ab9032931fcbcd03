"""Our transformer's weights in diffusers' `PRXTransformer2DModel`, which gives the velocity."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from t2i_dist.models import transformer
from t2i_dist.models.text_reader import LinearReader
from t2i_dist.models.transformer import Block, Transformer, TransformerSettings

OUTER = {"stem": "img_in", "time.0": "time_in.in_layer", "time.2": "time_in.out_layer"}
OUTER |= {"modulate": "final_layer.adaLN_modulation.1", "head": "final_layer.linear"}


def build(settings: TransformerSettings, channels: int, text_width: int) -> Any:
    """Of the same size as ours, with first weights."""
    from diffusers import PRXTransformer2DModel

    return PRXTransformer2DModel(
        in_channels=channels,
        patch_size=settings.patch,
        context_in_dim=text_width,
        hidden_size=settings.width,
        mlp_ratio=settings.hidden_ratio,
        num_heads=settings.width // settings.head_width,
        depth=settings.depth,
        axes_dim=[settings.head_width // 2] * 2,
        theta=transformer.ROPE_PERIOD,
        time_factor=transformer.TIME_FACTOR,
        time_max_period=transformer.TIME_PERIOD,
    )


def _block(block: Block) -> dict[str, Tensor]:
    def paired(rows: Tensor) -> Tensor:
        """Their RoPE pairs a head's neighbouring channels, and ours its two halves."""
        return rows.unflatten(0, (-1, 2, block.head_width // 2)).transpose(1, 2).flatten(0, 2)

    width, text_width = block.query.in_features, block.text.in_features
    text_key, text_value = F.pad(block.text.weight, (0, width - text_width)).chunk(2)
    image = [paired(block.query.weight), paired(block.key.weight), block.value.weight]
    norms = (f"attention.{name}.weight" for name in ("norm_q", "norm_k", "norm_added_k"))
    return {
        "attention.img_qkv_proj.weight": torch.cat(image),
        "attention.txt_kv_proj.weight": torch.cat([paired(text_key), text_value]),
        **dict(zip(norms, map(paired, block.gains), strict=True)),
        "attention.to_out.0.weight": block.out.weight,
        "gate_proj.weight": block.gate.weight,
        "up_proj.weight": block.up.weight,
        "down_proj.weight": block.down.weight,
        "modulation.lin.weight": block.modulate.weight,
        "modulation.lin.bias": block.modulate.bias,
    }


@torch.no_grad()
def convert(network: Transformer, reader: LinearReader) -> Any:
    """It takes the text encoder's tokens as they are: the reader is folded into its first layer."""
    settings, own = network.settings, network.state_dict()
    state = {
        f"{theirs}.{kind}": own[f"{ours}.{kind}"]
        for ours, theirs in OUTER.items()
        for kind in ("weight", "bias")
    }
    weight, spare = reader.narrow.weight * reader.standardise.scale[1], settings.width
    bias = reader.narrow.bias - weight @ reader.standardise.mean[1]
    spare -= settings.text_width
    state |= {
        "txt_in.weight": F.pad(weight, (0, 0, 0, spare)),
        "txt_in.bias": F.pad(bias, (0, spare)),
    }
    for number, block in enumerate(network.blocks):
        assert isinstance(block, Block)
        state |= {f"blocks.{number}.{name}": value for name, value in _block(block).items()}
    converted = build(settings, len(network.mean), weight.shape[1])
    converted.load_state_dict(state)
    return converted.eval()
