"""T5 encoders, through transformers."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from t2i_dist.runtime import hub
from t2i_dist.text.base import PretrainedEncoder, TextSpec
from t2i_dist.text.features import Features
from t2i_dist.text.tree import by_length

KINDS = ("t5", "mt5", "umt5")
LONGEST = 512  # tokens, where the tokenizer states no limit


def clean(caption: str) -> str:
    """In lower case and unescaped, as diffusers' PRXPipeline passes an ordinary prompt on."""
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(caption))).strip().lower()


class T5(PretrainedEncoder):
    kind = "t5"

    @classmethod
    def describe(cls, identity: str) -> TextSpec | None:
        configs = hub.configs(identity)
        if configs.get("config.json", {}).get("model_type") not in KINDS:
            return None
        hub.require_extra("A T5 encoder", "transformers")
        length = configs.get("tokenizer_config.json", {}).get("model_max_length", LONGEST)
        width = configs["config.json"]["d_model"]
        return TextSpec(f"{cls.kind}:{identity}", width, length if length <= 2**15 else LONGEST)

    @classmethod
    def download(cls) -> Path:
        return hub.folder(cls.identity(), "model*.safetensors", *hub.VOCABULARIES)

    def __init__(self, device: torch.device) -> None:
        from transformers import AutoModelForTextEncoding, AutoTokenizer, logging

        super().__init__(device)
        logging.set_verbosity_error()  # it lists the decoder's weights, which are left out
        logging.disable_progress_bar()
        folder = self.download()
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        network = AutoModelForTextEncoding.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        )
        self.network = network.requires_grad_(False).eval().to(device)

    def tokenize(self, caption: str) -> tuple[list[int], bool]:
        *words, end = self.tokenizer(clean(caption)).input_ids
        kept = words[: self.spec.length - 1]
        return [*kept, end], kept != words

    @torch.inference_mode()
    def encode(self, tokens: Sequence[list[int]]) -> list[Features]:
        found: dict[int, Features] = {}
        for places in by_length(tokens, self.tokens_a_batch):
            rows = torch.tensor([tokens[place] for place in places], device=self.device)
            states = self.network(input_ids=rows).last_hidden_state
            found |= zip(places, states.half().cpu().numpy(), strict=True)
        return [found[place] for place in range(len(tokens))]
