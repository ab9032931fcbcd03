"""The text tower of any open_clip model, read through open_clip's own forward pass."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from t2i_dist.errors import UserError
from t2i_dist.runtime import hub
from t2i_dist.text.base import PretrainedEncoder, TextSpec
from t2i_dist.text.features import Features
from t2i_dist.text.tree import by_length

CONFIG = "open_clip_config.json"


def _tower_settings(identity: str) -> dict[str, Any] | None:
    return hub.configs(identity).get(CONFIG, {}).get("model_cfg", {}).get("text_cfg")


class OpenClipTower(PretrainedEncoder):
    """Tokens come from half-way up, as the default CLIP's do, and the pooled vector from the top.

    The pooled vector is cut or padded to the tokens' width.
    """

    kind = "open_clip"

    @classmethod
    def describe(cls, identity: str) -> TextSpec | None:
        if (tower := _tower_settings(identity)) is None:
            return None
        if "hf_model_name" in tower:
            raise UserError(
                f"{identity} wraps the language model {tower['hf_model_name']}, and has no text "
                "tower of open_clip's own. Choose another --text."
            )
        if "hf_tokenizer_name" in tower:
            hub.require_extra(f"The tokenizer of {identity}", "transformers")
        sizes = tower.get("width", 512), tower.get("context_length", 77)
        return TextSpec(f"{cls.kind}:{identity}", *sizes, pooled=True)

    @classmethod
    def download(cls) -> Path:
        folder = hub.folder(cls.identity(), "open_clip_model.safetensors", *hub.VOCABULARIES)
        if not (folder / "open_clip_model.safetensors").is_file():
            raise UserError(f"{cls.identity()} has no open_clip_model.safetensors.")
        return folder

    def __init__(self, device: torch.device) -> None:
        import open_clip

        super().__init__(device)
        name = f"local-dir:{self.download()}"
        self.tokenizer: Any = open_clip.get_tokenizer(name)
        self.network: Any = open_clip.create_model(name).requires_grad_(False).eval()
        self.network.visual = None
        self.network.to(device)
        self.block = (_tower_settings(self.identity()) or {}).get("layers", 12) // 2 - 1
        self.padding = int(self.tokenizer([""])[0, -1])

    def tokenize(self, caption: str) -> tuple[list[int], bool]:
        """The tokenizer cuts without a word, so a caption that fills the tower counts as cut."""
        tokens = np.trim_zeros(self.tokenizer([caption])[0].numpy() - self.padding, "b")
        kept = (tokens + self.padding).tolist() or [self.padding]
        return kept, len(kept) == self.spec.length

    @torch.inference_mode()
    def encode(self, tokens: Sequence[list[int]]) -> list[Features]:
        """At the tower's full length, since some towers attend to their padding."""
        padded = [[*each, *[self.padding] * (self.spec.length - len(each))] for each in tokens]
        found: dict[int, Features] = {}
        for places in by_length(padded, self.tokens_a_batch):
            outputs = self.network.forward_intermediates(
                text=torch.tensor([padded[place] for place in places], device=self.device),
                text_indices=[max(0, self.block)],
                normalize=False,
                normalize_intermediates=True,
            )
            pooled, [states] = outputs["text_features"], outputs["text_intermediates"]
            pooled = F.pad(pooled, (0, self.spec.width - pooled.shape[1]))
            batch = torch.cat([pooled[:, None], states], 1).half().cpu().numpy()
            for place, rows in zip(places, batch, strict=True):
                found[place] = rows[: 1 + len(tokens[place])].copy()
        return [found[place] for place in range(len(tokens))]
