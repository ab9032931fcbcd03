"""Loose image files, with captions beside them or in a folder for each class."""

import re
from collections.abc import Iterator

from t2i_dist.data.readers.files import Listing, read_text
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.source import Mismatch, Options, Record, Source, record
from t2i_dist.data.readers.splits import default_split, folder_split, settle, split_named

# Taking such a folder for the only class would train without captions, unnoticed.
NO_CLASS = re.compile(r"(images?|imgs?|photos?|pictures?|pics|data(set)?|raw|samples)?", re.I)


def read_captions(listing: Listing, options: Options) -> Source | None:
    layout, root, beside = "captions beside images", listing.root, listing.caption_files
    if not beside:
        return None
    options.refuse_columns(layout)
    texts = [name for names in beside.values() for name in names]
    # All are read now, so that a file in another encoding does not stop a long job near its end.
    if not sum(bool(read_text(root / name).strip()) for name in texts):
        raise Mismatch(f"All caption files, such as {root / texts[0]}, are empty. Fill them in.")
    default = default_split(map(folder_split, listing.images))

    def records() -> Iterator[Record]:
        for name in listing.images:
            lines = "\n".join(read_text(root / text) for text in beside.get(name, ())).split("\n")
            yield record(name, root / name, lines, None, settle(folder_split(name), default))

    return Source(layout, (), len(listing.images), root, listing.images + texts, records)


def read_class_folders(listing: Listing, options: Options) -> Source | None:
    layout, root = "class folders", listing.root
    default = default_split(map(folder_split, listing.images))
    classes = _classes({name.rpartition("/")[0] for name in listing.images}, bool(default))
    named = {name for name in classes.values() if not NO_CLASS.fullmatch(name)}
    if not named or (len(named) == 1 and split_named(*named)):
        return None
    options.refuse_columns(layout)
    labels = Labels(classes.values(), options.classes)

    def records() -> Iterator[Record]:
        for name in listing.images:
            label = labels.index(classes[name.rpartition("/")[0]])
            yield record(name, root / name, (), label, settle(folder_split(name), default))

    return Source(layout, labels.names, len(listing.images), root, listing.images, records)


def _classes(folders: set[str], is_split: bool) -> dict[str, str]:
    """Each folder's class: its part at the first level where folders differ, the split aside."""
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    if is_split:
        for parts in paths.values():
            if split := next(filter(split_named, parts), None):
                parts.remove(split)
    deepest = max(map(len, paths.values()), default=0)
    level = 0
    while level < deepest - 1 and len({p[level] for p in paths.values() if p[level:]}) == 1:
        level += 1
    return {folder: parts[level] if parts[level:] else "" for folder, parts in paths.items()}
