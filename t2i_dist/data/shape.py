"""What a model takes from its data set."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from t2i_dist.errors import UserError
from t2i_dist.text.base import TextSpec
from t2i_dist.text.clip import CLIP

type Side = Annotated[int, Field(ge=1, le=8192)]


@dataclass(frozen=True)
class Shape:
    height: Side
    width: Side
    channels: Annotated[int, Field(ge=1, le=64)]
    classes: tuple[str, ...] = ()
    captioned: bool = True  # captions say more than the labels do
    text: TextSpec = CLIP

    @property
    def sides(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def image(self) -> tuple[int, int, int]:
        """The dimensions of one image tensor: (C, H, W)."""
        return self.channels, self.height, self.width

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def size(self) -> int:
        """The side, for a method that takes only square images."""
        if self.height != self.width:
            raise UserError(f"This method needs square images, and the set's are {self}.")
        return self.height

    def __str__(self) -> str:
        colour = "grey" if self.channels == 1 else "colour"
        return f"{self.width}×{self.height}, {colour}"
