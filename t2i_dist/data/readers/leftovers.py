"""Why each file that a source's reader did not use was left out."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from t2i_dist.data.readers.archives import ARCHIVES
from t2i_dist.data.readers.files import CAPTION_SUFFIXES, IMAGE_SUFFIXES, base_name, stem
from t2i_dist.data.readers.source import Source, writable

UNREAD_PICTURES = (
    *(".svg", ".svgz", ".eps", ".ai", ".pdf", ".psd", ".xcf", ".kra", ".ora", ".ico", ".icns"),
    *(".tga", ".pcx", ".qoi", ".dds", ".exr", ".hdr", ".jp2", ".j2k", ".jxr", ".wmf", ".emf"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".dcm", ".xpm", ".xbm"),
    *(".jpe", ".apng", ".hif", ".pnm", ".mp4", ".mov", ".webm"),
)
UNREAD_ARCHIVES = (".7z", ".rar", ".tar.zst")
NOTES = re.compile(r"read.?me|licen[sc]e|copying|credits|notes?\b|classes", re.IGNORECASE)


class Leftover(NamedTuple):
    name: str
    reason: str
    is_sample: bool  # it is, or belongs to, a picture that the user may have meant to train on


def suffix(name: str) -> str:
    base = base_name(name)
    return writable(base[base.rfind(".") :].lower()) if "." in base else "no suffix"


def leftovers(source: Source) -> Iterator[Leftover]:
    listing, used = source.listing, set(source.files)
    names = [name for name in listing.names if name not in used]
    if not names:
        return
    kept = {stem(name) for name in listing.images if name in used}
    pictures = {
        n for name in listing.named(*IMAGE_SUFFIXES, *UNREAD_PICTURES) for n in (name, stem(name))
    }
    for name in names:
        lower, is_sample = name.lower(), True
        if lower.endswith(IMAGE_SUFFIXES):
            reason = f"an image that is not part of the layout ({source.layout})"
        elif lower.endswith(UNREAD_PICTURES) and stem(name) in kept:
            reason, is_sample = "another format of an image that was read", False
        elif lower.endswith(UNREAD_PICTURES):
            reason = f"{suffix(name)} files are not read; convert them to PNG"
        elif lower.endswith((*ARCHIVES, *UNREAD_ARCHIVES)):
            reason = "an archive that was not opened; extract it if it holds more images"
        elif not lower.endswith(CAPTION_SUFFIXES) or NOTES.match(base_name(name)):
            reason, is_sample = "neither an image nor a caption", False
        elif stem(name) in pictures:
            reason, is_sample = (
                "the text of an image that was skipped, or captioned otherwise",
                False,
            )
        else:
            reason = "a caption without an image"
        yield Leftover(writable(name), reason, is_sample)
