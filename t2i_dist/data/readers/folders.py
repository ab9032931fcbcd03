"""Loose image files: with caption files, in a folder for each class, or on their own."""

import contextlib
import re
from collections.abc import Iterator
from itertools import chain, islice

from t2i_dist.data.readers import captions, pairing
from t2i_dist.data.readers.columns import CAPTION
from t2i_dist.data.readers.files import base_name, folder_of, read_start, read_text
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import MASK, TOO_LONG, Mismatch, Options, Record, Source, record
from t2i_dist.data.readers.splits import default_split, folder_split, settle, split_named

# Taking such a folder for the only class would train without captions, unnoticed.
NO_CLASS = re.compile(r"(images?|imgs?|photos?|pictures?|pics|data(set)?|raw|samples)?", re.I)
# Photo libraries keep a file's name under `title`.
JSON_CAPTION = tuple(pattern for pattern in CAPTION if pattern != "title")
JSON_FILES_TRIED = 100


class _Unreadable(Exception):
    """The reason to skip an image for its caption file."""


class _CaptionFiles:
    """An image's text files or, if it has none, the caption in its .json."""

    def __init__(self, listing: Listing, options: Options) -> None:
        self.listing, self.options = listing, options
        self.texts = {} if options.caption_column else listing.caption_files
        self.jsons = pairing.companions(listing.images, listing.named(".json"))
        self.has_json = bool(self.jsons)
        if not any(map(self._try_json, islice(self.jsons.values(), JSON_FILES_TRIED))):
            self.jsons = {}
        first = next(chain.from_iterable(self.texts.values()), None)
        if first and captions.is_boxes(read_start(listing.file(first), 200).decode("latin-1")):
            self.texts = {}

    def names(self, image: str) -> list[str]:
        return self.texts.get(image) or self.jsons.get(image, [])

    def read(self, image: str) -> list[str]:
        if image not in self.texts:
            return self._json(self.jsons.get(image, []))
        texts = map(self._text, self.texts[image])
        return [line for text in texts for line in captions.split_text(text, self.options.lines)]

    def all_texts(self) -> Iterator[tuple[str, list[str]]]:
        for image in self.texts:
            with contextlib.suppress(_Unreadable):
                yield image, self.read(image)

    def _text(self, name: str) -> str:
        if self.listing.size(name) > captions.MAX_TEXT_BYTES:
            raise _Unreadable(TOO_LONG)
        return read_text(self.listing.file(name))

    def _json(self, names: list[str]) -> list[str]:
        try:
            every = [captions.json_fields(self._text(name)) for name in names]
        except ValueError:
            raise _Unreadable(captions.BAD_JSON) from None
        flag = self.options.caption_column
        return [text for f in every for text in captions.values(f, flag, JSON_CAPTION) if text]

    def _try_json(self, names: list[str]) -> bool:
        with contextlib.suppress(_Unreadable):
            return bool(self._json(names))
        return False


def read_captions(listing: Listing, options: Options) -> Source | None:
    if not options.needs_text:
        return None
    layout, images, files = (
        "images with caption files",
        listing.images,
        _CaptionFiles(listing, options),
    )
    if files.has_json and options.caption_column and not files.jsons:
        raise Mismatch(f"The .json files of the images have no field {options.caption_column!r}.")
    if not files.jsons and not listing.caption_files:
        return None
    if not files.jsons or options.image_column or options.label_column:
        options.refuse_columns(layout)
    if not files.jsons and not files.texts:
        return None
    texts = [name for image in images for name in files.names(image)]
    if not files.jsons and not any(found for _, found in files.all_texts()):
        example = listing.file(texts[0])
        raise Mismatch(f"All caption files, such as {example}, are empty or over 1 MiB. Mend them.")
    # This reads them all, so a file in another encoding does not stop a long job near its end.
    doubt = captions.doubt(files.all_texts(), options.lines)
    default, masks = default_split(map(folder_split, images)), pairing.masks(images)
    subjects = _subjects({folder_of(name) for name in images if name not in masks})

    def read(name: str) -> Record:
        try:
            found, fault = files.read(name), None
        except _Unreadable as error:
            found, fault = [], str(error)
        if not found and name in masks:
            fault = MASK
        subject = subjects.get(folder_of(name)) if not found and not fault else None
        split = settle(folder_split(name), default)
        made = record(name, listing.file(name), [subject] if subject else found, None, split, fault)
        return made._replace(from_folder=True) if subject else made

    def records() -> Iterator[Record]:
        return map(read, images)

    return Source(
        layout, (), len(images), listing, images + texts, records, bool(files.texts), doubt
    )


def _subjects(folders: set[str]) -> dict[str, str]:
    """The folders whose name can stand in for a caption: not `images`, `part2` or the only one."""
    subjects = {}
    for folder in folders:
        name = base_name(folder)
        subject = pairing.without_repeats(name)
        is_word = len(folders) > 1 and not re.search(r"\d", name) and not split_named(name)
        if (subject != name or is_word) and not NO_CLASS.fullmatch(subject):
            subjects[folder] = subject
    return subjects


def read_class_folders(listing: Listing, options: Options) -> Source | None:
    """With --caption, the images may lie in any folders."""
    images, masks = listing.images, pairing.masks(listing.images)
    default = default_split(map(folder_split, images))
    folders = _classes({folder_of(name) for name in images if name not in masks}, bool(default))
    classes = {
        folder: name if name in options.classes else pairing.without_repeats(name)
        for folder, name in folders.items()
    }
    named = {name for name in classes.values() if not NO_CLASS.fullmatch(name)}
    is_labelled = bool(named) and not (len(named) == 1 and split_named(*named))
    if not images or (options.needs_text and not is_labelled):
        return None
    layout = "class folders" if options.needs_text else "images"
    options.refuse_columns(layout)
    labels = Labels(classes.values(), options.classes)

    def records() -> Iterator[Record]:
        for name in images:
            label = labels.index(classes.get(folder_of(name), ""))
            split, fault = settle(folder_split(name), default), MASK if name in masks else None
            yield record(name, listing.file(name), (), label, split, fault)

    return Source(layout, labels.names, len(images), listing, images, records)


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
