"""From a source in any layout to a prepared set, which appears whole or not at all."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from t2i_dist import formats
from t2i_dist.data import captioning, order, prepared, sharding
from t2i_dist.data.images import BadImage, open_image
from t2i_dist.data.readers import Source, open_source
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, pictures
from t2i_dist.text import encoders

MNIST = Path(__file__).parents[1] / "mnist"
JOB = ".job"  # a hash of the source and the options
SHEET = "contact-sheet.png"
SKIPPED = "skipped.jsonl"
SMALLEST, LARGEST = 8, 512
DEFAULT_SIZE, LARGEST_KEPT = 64, 128


@dataclass(frozen=True)
class Options:
    size: tuple[int, int] | None = None  # height and width
    text: str = "clip"
    channels: int | None = None
    classes: Path | None = None
    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None


def _headers(source: Source) -> Iterator[tuple[int, int, bool]]:
    """Each readable image's width and height, and whether it is grey."""
    for record in source.records():
        if isinstance(record.image, np.ndarray):
            yield record.image.shape[1], record.image.shape[0], True
        elif not record.fault:
            with suppress(BadImage), open_image(record.image) as image:
                yield *image.size, image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _shape(source: Source, options: Options) -> tuple[tuple[int, int], int]:
    """Small squares of one size keep it, and only a set with no colour at all becomes grey."""
    size = options.size
    if size is None:
        sides = {side for *both, _ in islice(_headers(source), 256) for side in both}
        fits = len(sides) == 1 and SMALLEST <= max(sides) <= LARGEST_KEPT
        size = (sides.pop() if fits else DEFAULT_SIZE,) * 2
    return size, options.channels or (1 if all(grey for *_, grey in _headers(source)) else 3)


def _write_sheet(data: prepared.Prepared) -> None:
    rows = order.samples_at(np.arange(min(len(data.train), 36)), len(data.train), 0)
    captions = data.strings(data.train.first_captions(rows))
    cells = [(text, [image]) for text, image in zip(captions, data.train.images(rows), strict=True)]
    columns = [pictures.grid(cells[start : start + 9]) for start in range(0, len(cells), 9)]
    sheet = Image.new("RGB", (sum(c.width for c in columns), columns[0].height), "white")
    for number, column in enumerate(columns):
        sheet.paste(column, (sum(c.width for c in columns[:number]), 0))
    files.write(data.folder / SHEET, pictures.png(sheet))


def _build(source: Source, draft: Path, out: Path, options: Options) -> list[str]:
    """Returns the summary's lines."""
    size, channels = _shape(source, options)
    encoder = encoders.by_name(options.text)
    sharding.write_shards(source, draft, size, channels)
    splits = {split: prepared.SplitEntry(count=0, shards=[]) for split in prepared.SPLITS}
    seals: dict[str, files.Seal] = {}
    reasons: Counter[str] = Counter()
    with (draft / SKIPPED).open("w") as skipped:
        for part in sharding.finished_parts(draft):
            seals.update(part["shards"])
            for name in part["shards"]:
                splits[name.split("/")[0]]["shards"].append(name)
            for entry in part["entries"]:
                splits[entry.split]["count"] += 1
            for name, reason in part["skipped"]:
                reasons[reason] += 1
                print(json.dumps({"name": name, "reason": reason}), file=skipped)
    if not splits["train"]["count"]:
        raise UserError("The source has no usable training image.")
    text = captioning.write_text(draft, source.classes, encoder)
    for path in sorted([*draft.glob("index/*"), *draft.glob("text/*")]):
        files.sync(path)
        seals[path.relative_to(draft).as_posix()] = files.seal(path)
    for folder in filter(Path.is_dir, draft.iterdir()):
        files.sync(folder)
    manifest = prepared.Manifest(
        format_version=formats.VERSION,
        height=size[0],
        width=size[1],
        channels=channels,
        classes=list(source.classes),
        labelled=text.labelled,
        captioned=text.captioned,
        text_encoder=asdict(encoder.spec),
        splits=splits,
        files=seals,
    )
    files.write_json(draft / prepared.MANIFEST, manifest)
    _write_sheet(prepared.Prepared(draft))
    return [
        f"Kept {splits['train']['count']:,} training and {splits['test']['count']:,} test images, "
        f"{size[1]}×{size[0]}, {'grey' if channels == 1 else 'colour'}.",
        f"Skipped {reasons.total():,}" + (f", listed in {out / SKIPPED}:" if reasons else "."),
        *(f"  {count:,}: {reason}" for reason, count in reasons.most_common()),
        f"Encoded {text.captions - 1:,} distinct captions; "
        f"{text.cut:,} were cut to the encoder's {encoder.spec.length} tokens.",
        f"See what the model will see: {out / SHEET}",
    ]


def prepare(name: str, out: Path, options: Options) -> None:
    """`name` is a path, or `mnist`. The same call again finishes an interrupted one."""
    if options.size is not None and not all(SMALLEST <= n <= LARGEST for n in options.size):
        raise UserError(f"--size must be from {SMALLEST} to {LARGEST} pixels a side.")
    encoders.by_name(options.text)
    target = out.resolve()
    draft = target.with_name(f".{target.name}.partial")
    reading = {k: v for k, v in asdict(options).items() if k not in ("size", "channels", "text")}
    source = open_source(
        MNIST if name == "mnist" else Path(name), ignore=[target, draft], **reading
    )
    chosen = {**asdict(options), "classes": source.classes}
    job = files.fingerprint([formats.VERSION, name == "mnist" or source.signature(), chosen])

    def holds_job(folder: Path) -> bool:
        return (folder / JOB).is_file() and (folder / JOB).read_text() == job

    def finished() -> bool:
        if holds_job(target):
            data = prepared.Prepared(out)
            data.check(list(data.manifest["files"]))
            print(f"{out} is already prepared from this source.")
        elif target.exists() and (target.is_file() or any(target.iterdir())):
            raise UserError(f"{out} already holds something else. Remove it, or change --out.")
        elif target.is_mount() or target == Path.cwd():  # a rename cannot, or must not, replace it
            raise UserError(f"--out must be a new folder. Name one inside it: {out / 'prepared'}")
        return holds_job(target)

    if finished():
        return
    with files.lock(draft / ".lock"):
        if finished():  # by the job that we waited for
            shutil.rmtree(draft, ignore_errors=True)
            return
        if not holds_job(draft):
            for stale in filter(Path.is_dir, draft.iterdir()):
                shutil.rmtree(stale)
            files.write(draft / JOB, job.encode())
        print(f"Found {source.layout} in {name}.", flush=True)
        try:
            summary = _build(source, draft, out, options)
        except UserError:
            if not (draft / sharding.PARTS).exists():  # nothing to carry on from
                shutil.rmtree(draft, ignore_errors=True)
            raise
        files.commit(draft, target)
        shutil.rmtree(target / sharding.PARTS)
        (target / ".lock").unlink()
    print("\n".join(summary), flush=True)
