"""What `prepare` did with every file, and a contact sheet of what training will see."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np

from t2i_dist.data import merging, order, prepared, sharding
from t2i_dist.data.merging import Sample
from t2i_dist.data.readers import Source
from t2i_dist.data.readers.leftovers import leftovers, suffix
from t2i_dist.data.showcase import drawn_captions
from t2i_dist.runtime import files, pictures

SHEET, SKIPPED, MERGED = "contact-sheet.png", "skipped.jsonl", "merged.jsonl"
SHEET_ROWS, SHEET_COLUMNS = 9, 4


@dataclass
class Account:
    """Each record and file of a source is kept, merged into an equal picture, or skipped."""

    kept: Counter[str] = field(default_factory=Counter)  # by split
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by suffix
    captions: Counter[int] = field(default_factory=Counter)  # images, by their number of captions
    overlaps: list[int] = field(default_factory=list)  # test rows
    merged: int = 0
    conflicts: int = 0
    padded: int = 0
    from_folder: int = 0

    def counting(self, source: Source, folder: Path) -> Iterator[list[Sample]]:
        """The samples of each part in `folder`. What was merged or skipped is listed there.

        The account is whole once they have all been taken.
        """
        with (folder / SKIPPED).open("w") as skipped, (folder / MERGED).open("w") as merged:
            self._count_skipped(source, folder, skipped)
            yield from self._count_kept(folder, merged)

    def _count_skipped(self, source: Source, folder: Path, listed: TextIO) -> None:
        for part in sharding.finished_parts(folder):
            for name, reason in part["skipped"]:
                self.skipped[reason] += 1
                print(json.dumps({"name": name, "reason": reason}), file=listed)
        for name, reason, is_sample in leftovers(source):
            if is_sample:
                self.skipped[reason] += 1
            else:
                self.ignored[suffix(name)] += 1
            print(json.dumps({"name": name, "reason": reason}), file=listed)

    def _count_kept(self, folder: Path, listed: TextIO) -> Iterator[list[Sample]]:
        # By the stored pixels, which also finds pictures that only resizing made equal.
        trained: set[str] = set()
        tested: list[str] = []
        for samples in merging.samples(folder):
            self.kept.update(sample.split for sample in samples)
            self.captions.update(len(sample.captions) for sample in samples)
            for entry, split, _, copies, labels, captions in samples:
                (trained.add if split == "train" else tested.append)(entry.stored)
                self.merged += len(copies)
                self.conflicts += len(labels) > 1
                self.padded += entry.is_padded
                self.from_folder += entry.from_folder and captions[0] == entry.captions[0]
                for copy in copies:
                    print(json.dumps({"name": copy.name, "into": entry.name}), file=listed)
            yield samples
        self.overlaps = [row for row, stored in enumerate(tested) if stored in trained]

    def lines(self, data: prepared.Prepared, out: Path) -> list[str]:
        kept, captioned = self.kept, self.captions.total() - self.captions[0]
        suffixes = ", ".join(name for name, _ in self.ignored.most_common(4))
        mean = sum(count * images for count, images in self.captions.items()) / max(1, captioned)
        sizes = zip(data.buckets, data.train.bucket_sizes, strict=True)
        shapes = ", ".join(f"{count:,} of {w}×{h}" for (h, w), count in sizes if count)
        lines = [
            (
                True,
                f"Kept {kept['train']:,} training and {kept['test']:,} test images, {data.shape}.",
            ),
            (len(data.buckets) > 1, f"Buckets: {shapes}."),
            (
                data.in_place,
                f"No picture was copied, so the source must stay: {out / prepared.TARS}",
            ),
            (
                not kept["test"],
                "No image is held out, so scores that need test images are not available. "
                "A larger --test-share holds out more.",
            ),
            (
                self.overlaps,
                f"{len(self.overlaps):,} test images are also training images. "
                "Novelty leaves them out.",
            ),
            (self.padded, f"Padded {self.padded:,} images with {data.manifest['background']}."),
            (
                self.merged,
                f"Merged {self.merged:,} with an equal picture, listed in {out / MERGED}.",
            ),
            (
                self.conflicts,
                f"  {self.conflicts:,} images have copies with another label, and keep the first.",
            ),
            (not self.skipped, "Skipped 0."),
            (self.skipped, f"Skipped {self.skipped.total():,}, listed in {out / SKIPPED}:"),
            *((True, f"  {count:,}: {reason}") for reason, count in self.skipped.most_common()),
            (self.ignored, f"Other files left out: {self.ignored.total():,} ({suffixes})."),
            (
                captioned,
                f"Captions per image: {mean:.1f} on average, {max(self.captions)} at most. "
                "Training draws one each time.",
            ),
            (
                self.from_folder,
                f"{self.from_folder:,} images have no caption, and take their folder's name.",
            ),
        ]
        return [line for applies, line in lines if applies]


def write_sheet(data: prepared.Prepared) -> None:
    """Some training images, each with a caption drawn from all of its own, as training draws."""
    places = np.arange(min(len(data.train), SHEET_ROWS * SHEET_COLUMNS))
    rows = order.samples_at(places, len(data.train), 0)
    captions = data.strings(drawn_captions(data, rows))
    images = (data.train.own_images(row)[0] for row in rows[:, None])
    cells = [(text, [image]) for text, image in zip(captions, images, strict=True)]
    columns = [pictures.grid(cells[n : n + SHEET_ROWS]) for n in range(0, len(cells), SHEET_ROWS)]
    files.write(data.folder / SHEET, pictures.png(pictures.beside(columns)))
