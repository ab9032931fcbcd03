"""Finding the images that a table names: from its folder, by name, or by another machine's path."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from t2i_dist.data.readers.files import folder_of, stem
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import MISSING
from t2i_dist.data.readers.splits import file_split, folder_split

AMBIGUOUS = "several images have this name"

type Found = tuple[str, str | None]
"""An image's name from the source's root, and its fault."""


class Finder:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing

    def find(self, table: str, written: Sequence[str]) -> list[Found]:
        # One folder serves the whole table, or a missing train/1.png would become test/1.png.
        exists, probes = self.listing.exists, written[:: len(written) // 100 + 1]
        bases = (folder_of(table), "", "..", str(Path.cwd()))
        hits = [sum(exists(_join(base, path)) for path in probes) for base in bases]
        if not any(hits[:2]):
            searched = self._search(written, table)
            if not any(hits) or any(fault is None for _, fault in searched):
                return searched
        base = bases[hits.index(max(hits[:2]) or max(hits))]
        names = (_join(base, path) for path in written)
        return [(name, None if exists(name) else MISSING) for name in names]

    def _search(self, written: Sequence[str], table: str) -> list[Found]:
        """By the end of each path. All the paths of one folder lose the same leading part."""
        paths = {path: posixpath.normpath(path) for path in written}
        shared: Counter[str] = (
            Counter()
        )  # for each written folder, the parts that its best match has
        candidates = {}
        for path in paths.values():
            candidates[path] = self._closest(path, table)
            shared[folder_of(path)] = max(shared[folder_of(path)], candidates[path][0])
        # An image goes to the path that fits it best, so a missing folder takes no namesakes.
        claims: dict[str, list[tuple[int, str]]] = {}
        for path, (parts, names) in candidates.items():
            if len(names) == 1 and parts == shared[folder_of(path)]:
                claims.setdefault(names[0], []).append((parts, folder_of(path)))

        def settle(path: str) -> Found:
            parts, names = candidates[path]
            if not names or parts < shared[folder_of(path)]:
                return path, MISSING
            rivals = {f for n, f in claims.get(names[0], ()) if n >= parts} - {folder_of(path)}
            return (path, AMBIGUOUS) if len(names) > 1 or rivals else (names[0], None)

        return [settle(paths[path]) for path in written]

    def _closest(self, path: str, table: str) -> tuple[int, list[str]]:
        """The images that share the most trailing parts with `path`, and how many that is."""
        parts = path.split("/")
        for count in range(min(len(parts), self._depth), 0, -1):
            if names := self._by_ending.get("/".join(parts[-count:])):
                break
        else:
            return 0, []
        # Only the last folders of a foreign path, such as /scratch/test/x/y/, say which split.
        if own := folder_split("/".join(parts[-3:])):
            names = [name for name in names if folder_split(name) in (None, own)]
        if len(names) > 1 and (split := file_split(table)):
            names = [name for name in names if folder_split(name) == split] or names
        return count, names

    @cached_property
    def _depth(self) -> int:
        return max((ending.count("/") + 1 for ending in self._by_ending), default=0)

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """`a/b.png` under `a/b.png`, `b.png`, `a/b` and `b`: tables of ids leave the suffix out."""
        images: dict[str, list[str]] = {}
        for name in self._images():
            parts = name.split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                images.setdefault(ending, []).append(name)
                images.setdefault(stem(ending), []).append(name)
        return images

    def _images(self) -> list[str]:
        listing = self.listing
        if not listing.single:
            return listing.images
        # COCO keeps its images beside the folder of annotations.
        prefix = "../" if listing.root.name.lower() == "annotations" else ""
        around = Listing(listing.root / prefix, listing.ignore, listing.scratch.folder)
        while around.archives and not around.images:
            around.open_archives()
        listing.members |= {prefix + name: member for name, member in around.members.items()}
        return [prefix + name for name in around.images]


def _join(base: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(base, path))
