"""The options of `prepare`, and the hash by which it recognises a set that it has made."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from PIL import ImageColor

from t2i_dist.data.images import Colour, Fit
from t2i_dist.data.readers import Lines, Source
from t2i_dist.data.readers.labels import read_classes
from t2i_dist.data.readers.pairing import without_repeats
from t2i_dist.errors import UserError
from t2i_dist.runtime import files
from t2i_dist.text import encoders
from t2i_dist.text.features import MAX_CHARACTERS

SMALLEST, LARGEST = 8, 512
FOR_READERS = ("classes", "image_column", "caption_column", "label_column", "lines", "caption")
IN_FORMAT_1 = ("size", "channels", "classes", "image_column", "caption_column", "label_column")
CHOICES = {
    "fit": get_args(Fit.__value__),
    "lines": get_args(Lines.__value__),
    "channels": (1, 3),
    "features": ("store", "live"),
}


@dataclass(frozen=True)
class Options:
    size: tuple[int, int] | None = None  # height and width
    text: str = "clip"
    channels: int | None = None
    fit: Fit = "auto"
    background: str = "white"
    test_share: float | None = None  # None keeps the source's split, if it has one
    caption: str | None = None
    lines: Lines | None = None
    classes: Path | None = None
    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    in_place: bool = False
    features: Literal["store", "live"] = "store"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (*choices, getattr(Options, name)):
                raise UserError(f"{name} is one of {', '.join(map(str, choices))}, not {value!r}.")
        if self.size is not None and not all(SMALLEST <= n <= LARGEST for n in self.size):
            raise UserError(
                f"--size must be from {SMALLEST} to {LARGEST} pixels a side, "
                f"not {self.size[1]}×{self.size[0]}."
            )
        if self.test_share is not None and not 0 <= self.test_share < 1:
            raise UserError("--test-share must be from 0 to under 1, such as 0.1 for a tenth.")
        if len(self.caption or "") > MAX_CHARACTERS:
            raise UserError(f"--caption must have at most {MAX_CHARACTERS:,} characters.")
        parse_colour(self.background)
        encoders.by_name(self.text)

    def check_for_pairs(self) -> None:
        of_files = {*FOR_READERS, "in_place"} - {"caption"}
        if unfit := sorted(of_files & self.changed.keys()):
            raise UserError(f"{unfit[0]} is for a source on disk. Leave it out for an iterable.")

    @property
    def for_readers(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FOR_READERS}

    @property
    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults, so that a new option changes no set's hash."""
        values = asdict(self) | {"features": Options.features}  # it may change in mid-job
        return {k: v for k, v in values.items() if v != getattr(Options, k)}

    def job(self, signature: str) -> str:
        """Of the source's `signature` and these options."""
        classes = {"classes": read_classes(self.classes)} if self.classes else {}
        return files.fingerprint([signature, self.changed | classes])

    def format_1_jobs(self, source: Source, stored: Sequence[str], is_mnist: bool) -> Iterator[str]:
        """What format 1's release may have written for this command. `stored` are its classes.

        It read fewer layouts, so it may have used other files of the same source.
        """
        size = self.size or (None, None)
        if self.changed.keys() - set(IN_FORMAT_1) or size[0] != size[1]:
            return
        listing, classes = source.listing, source.classes
        if not classes or (not self.classes and set(map(without_repeats, stored)) == set(classes)):
            classes = tuple(stored)
        chosen = {name: getattr(self, name) for name in IN_FORMAT_1}
        chosen |= {"size": size[0], "classes": classes}
        texts = [name for names in listing.caption_files.values() for name in names]
        for names in (source.files, listing.images, listing.images + texts, *listing.opened[:1]):
            yield files.fingerprint([1, is_mnist or listing.signature(names), chosen])


def sides_of(size: int | tuple[int, int]) -> tuple[int, int]:
    """The height and the width, from a side or from (width, height)."""
    try:
        width, height = size if isinstance(size, tuple | list) else (size, size)
        return operator.index(height), operator.index(width)
    except (TypeError, ValueError):
        raise UserError(f"size is a side in pixels, or (width, height), not {size!r}.") from None


def parse_colour(text: str) -> Colour:
    try:
        red, green, blue, *alpha = ImageColor.getrgb(text)
        if max(red, green, blue) <= 255 and alpha in ([], [255]):
            return red, green, blue
    except ValueError:
        pass
    raise UserError(f"--background {text!r} is not an opaque colour, such as black or '#808080'.")
