"""Telling training from test data by the names of folders and files."""

import re
from collections.abc import Iterable

WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "val", "valid", "validation", "t10k"), "test"),
}
# Stricter than for files, because "bullet train" and "test tube" are classes.
FOLDER = re.compile(rf"(?:images?[-_])?({'|'.join(WORDS)})(?:[-_ ]?(?:\d+|set|images?|data))?")


def split_named(word: str) -> str | None:
    match = FOLDER.fullmatch(word.strip().lower())
    return WORDS[match[1]] if match else None


def folder_split(name: str) -> str | None:
    """By the outermost folder that tells. An image's own name may describe a train."""
    return next(filter(None, map(split_named, name.split("/")[:-1])), None)


def file_split(name: str) -> str | None:
    """For a file of many samples, whose own name counts too: `captions_val2017.json`."""
    words = re.findall(r"t10k|[a-z]+", name.rpartition("/")[2].lower())
    found = {WORDS[word] for word in words if word in WORDS}
    return folder_split(name) or (found.pop() if len(found) == 1 else None)


def default_split(splits: Iterable[str | None]) -> str | None:
    """Where the unassigned samples go, or None if the set is not split: that takes both halves."""
    return "train" if {"train", "test"} <= set(splits) else None


def settle(split: str | None, default: str | None) -> str | None:
    return default and (split or default)
