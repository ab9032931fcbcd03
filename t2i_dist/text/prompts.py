"""Prompts to features, through the user's cache: only a new prompt loads the encoder."""

import io
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from t2i_dist.errors import UserError
from t2i_dist.runtime import cache, files
from t2i_dist.text import encoders
from t2i_dist.text.base import TextEncoder, TextSpec
from t2i_dist.text.features import MAX_CHARACTERS, Features


def check(prompt: str) -> None:
    if not isinstance(prompt, str):
        raise UserError(f"A prompt must be text, and {prompt!r} is not.")
    if len(prompt) > MAX_CHARACTERS:
        raise UserError(
            f"A prompt has {len(prompt):,} characters, and the limit is {MAX_CHARACTERS:,}."
        )


class Prompts:
    def __init__(self, spec: TextSpec, device: torch.device, known: Mapping[str, Features]) -> None:
        """`known` are features that came with a model."""
        self.spec, self.device, self.known = spec, device, known

    @cached_property
    def encoder(self) -> TextEncoder:
        return encoders.by_spec(self.spec)(self.device)

    def features(self, prompts: Sequence[str]) -> list[Features]:
        found = {prompt: self._recall(prompt) for prompt in prompts}
        if new := [prompt for prompt, entry in found.items() if entry is None]:
            tokens, cuts = zip(*map(self.encoder.tokenize, new), strict=True)
            for prompt, features, cut in zip(new, self.encoder.features(tokens), cuts, strict=True):
                found[prompt] = features, cut
                buffer = io.BytesIO()
                np.savez(buffer, features=features, cut=cut)
                cache.store(self._path(prompt), buffer.getvalue())
        entries = {prompt: entry for prompt, entry in found.items() if entry}
        for prompt in (prompt for prompt, (_, cut) in entries.items() if cut):
            warnings.warn(
                f"The prompt {prompt[:40]!r}... was cut to {self.spec.length} tokens.",
                stacklevel=2,
            )
        return [entries[prompt][0] for prompt in prompts]

    def _recall(self, prompt: str) -> tuple[Features, bool] | None:
        """The features, and whether the prompt was cut."""
        if prompt in self.known and len(self.known[prompt]) <= self.spec.length:
            return self.known[prompt], False
        if (content := cache.recall(self._path(prompt))) is None:
            return None
        with np.load(io.BytesIO(content)) as entry:
            return entry["features"], bool(entry["cut"])

    def _path(self, prompt: str) -> Path:
        key = files.fingerprint([self.spec.name, prompt])[:32]
        return files.cache_folder() / "prompts" / f"{key}.npz"
