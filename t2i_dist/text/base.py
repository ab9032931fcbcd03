"""What the rest of the package knows of a text encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field

from t2i_dist.errors import UserError
from t2i_dist.text.features import Features

TOKENS_A_BATCH = {"cpu": 2048, "cuda": 65536}


@dataclass(frozen=True)
class TextSpec:
    """An encoder's identity. Prepared sets and model files store it."""

    name: str  # changes whenever the features would
    width: Annotated[int, Field(ge=1, le=2**15)]
    length: Annotated[int, Field(ge=1, le=2**15)]  # the most tokens, with the marks
    pooled: bool = False  # whether it makes a vector for the whole caption
    start_marks: Annotated[int, Field(ge=0, le=8)] = 0  # leading tokens that never vary

    def require(self, other: "TextSpec", own: str, theirs: str) -> None:
        """Refuse features from another encoder. `own` and `theirs` name the two owners."""
        if other != self:
            raise UserError(
                f"{own} uses the text encoder {self.name}, and {theirs} uses {other.name}. "
                "Prepare the set with the same --text."
            )


class TextEncoder:
    """A frozen encoder. Building one loads its weights, so that is put off until it is needed."""

    spec: ClassVar[TextSpec]
    bears_bf16: ClassVar[bool] = False  # its features keep a cosine of 0.999 under autocast

    def __init__(self, device: torch.device) -> None:
        self.device, self.tokens_a_batch = device, TOKENS_A_BATCH[device.type]

    @classmethod
    def download(cls) -> Path | None:
        """Where its weights are, if it has any."""
        return None

    def tokenize(self, caption: str) -> tuple[list[int], bool]:
        """The tokens, and whether the end was cut. Even "" has one beyond its start marks."""
        raise NotImplementedError

    def encode(self, tokens: Sequence[list[int]]) -> list[Features]:
        """For each caption, its pooled vector if `spec.pooled`, and then a row a token."""
        raise NotImplementedError

    def features(self, tokens: Sequence[list[int]]) -> list[Features]:
        """`encode`, with the tokens' mean standing in where there is no pooled vector."""
        found = self.encode(tokens)
        if not self.spec.pooled:
            found = [np.vstack([rows.mean(0, np.float32), rows]) for rows in found]
        return [rows.astype(np.float16, copy=False) for rows in found]


class PretrainedEncoder(TextEncoder):
    """A family of encoders, of which the user names one. Its spec's name is `KIND:IDENTITY`."""

    kind: ClassVar[str]

    @classmethod
    def describe(cls, identity: str) -> TextSpec | None:
        """From the model's configs alone. None if it is not of this family."""
        raise NotImplementedError

    @classmethod
    def member(cls, spec: TextSpec) -> "type[PretrainedEncoder]":
        return type(cls.__name__, (cls,), {"spec": spec})

    @classmethod
    def identity(cls) -> str:
        return cls.spec.name.partition(":")[2]
