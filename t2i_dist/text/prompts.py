"""Prompts to features, through the user's cache: CLIP is loaded only for a prompt that is new."""

import io
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from t2i_dist.errors import UserError
from t2i_dist.runtime import files
from t2i_dist.text.features import ENCODER, MAX_CHARACTERS, MAX_TOKENS, Features

if TYPE_CHECKING:
    from t2i_dist.text.clip import TextEncoder


def check(prompt: str) -> None:
    if not isinstance(prompt, str):
        raise UserError(f"A prompt must be text, and {prompt!r} is not.")
    if len(prompt) > MAX_CHARACTERS:
        raise UserError(
            f"A prompt has {len(prompt):,} characters, and the limit is {MAX_CHARACTERS:,}."
        )


class Prompts:
    def __init__(self, device: torch.device, known: Mapping[str, Features]) -> None:
        """`known` are features that came with a model."""
        self.device, self.known = device, known

    @cached_property
    def encoder(self) -> "TextEncoder":
        from t2i_dist.text.clip import TextEncoder  # importing open_clip takes seconds

        return TextEncoder(self.device)

    def features(self, prompts: Sequence[str]) -> list[Features]:
        found = {prompt: self._recall(prompt) for prompt in prompts}
        if new := [prompt for prompt, entry in found.items() if entry is None]:
            tokens, cuts = zip(*map(self.encoder.tokenize, new), strict=True)
            for prompt, features, cut in zip(new, self.encoder.encode(tokens), cuts, strict=True):
                found[prompt] = features, cut
                buffer = io.BytesIO()
                np.savez(buffer, features=features, cut=cut)
                with suppress(OSError):  # a read-only home folder only costs time
                    files.write(_path(prompt), buffer.getvalue())
        entries = {prompt: entry for prompt, entry in found.items() if entry}
        for prompt in (prompt for prompt, (_, cut) in entries.items() if cut):
            warnings.warn(
                f"The prompt {prompt[:40]!r}... was cut to CLIP's {MAX_TOKENS} tokens.",
                stacklevel=2,
            )
        return [entries[prompt][0] for prompt in prompts]

    def _recall(self, prompt: str) -> tuple[Features, bool] | None:
        """The features, and whether the prompt was cut."""
        if prompt in self.known and len(self.known[prompt]) <= MAX_TOKENS:
            return self.known[prompt], False
        if not _path(prompt).is_file():
            return None
        with np.load(_path(prompt)) as entry:
            return entry["features"], bool(entry["cut"])


def _path(prompt: str) -> Path:
    return files.cache_folder() / "prompts" / f"{files.fingerprint([ENCODER, prompt])[:32]}.npz"
