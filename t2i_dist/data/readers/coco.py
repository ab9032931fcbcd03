"""COCO captions: a list of images and a list of annotations, joined by the image's id."""

import re
from typing import Any

from t2i_dist.data.readers.columns import Columns
from t2i_dist.data.readers.files import File, base_name, parse_json, read_text, stem
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.rows import Table, fitting, gather
from t2i_dist.data.readers.source import Mismatch, Options, Source
from t2i_dist.errors import UserError

# Chosen by name, so that COCO's far larger instances_*.json are never parsed.
NAME = re.compile(r"caption|annotation|coco|^(train|val|test)\w*\.json", re.IGNORECASE)


def read(listing: Listing, options: Options) -> Source | None:
    names = [n for n in listing.named(".json") if listing.single or NAME.search(base_name(n))]
    images = {base_name(stem(name)) for name in listing.images} if names else ()

    def open_table(name: str) -> Table | None:
        path = listing.file(name)
        text = read_text(path)
        # A cut file may end before its annotations; one of JSON lines has neither key.
        if not text.strip() or re.search(r'"(annotations|images)"\s*:\s*\[', text):
            content = parse_json(text, path)
            if isinstance(content, dict) and "annotations" in content:
                return _join(path, name, content, options)
        return None

    names = [name for name in names if base_name(stem(name)) not in images]
    tables = fitting(listing, names, open_table, options)
    return gather("COCO captions", listing, tables, options.classes, options) if tables else None


def _join(path: File, name: str, content: dict[str, Any], options: Options) -> Table:
    try:
        files = {image["id"]: image["file_name"] for image in content["images"]}
        rows = [
            {**note, "file_name": files.get(note["image_id"])} for note in content["annotations"]
        ]
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not in COCO's form ({type(error).__name__}: {error}). It needs `images` "
            "with id and file_name, and `annotations` with image_id and caption."
        ) from error
    if len(files) < len(content["images"]):
        raise UserError(f"{path} gives one id to several images. Give each its own.")
    if not rows:
        raise Mismatch(f"{path} has no annotations. Use a captions_*.json file.")
    columns = Columns.choose(path, sorted({key for row in rows for key in row}), options)
    # These rows let the images that have no annotation be reported.
    rows += [{"file_name": file} for file in files.values()]
    return Table(name, columns, enumerate(rows, 1))
