"""From a source in any layout to a prepared set, which appears whole or not at all."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from t2i_dist import formats
from t2i_dist.data import captioning, downloads, prepared, sharding, summary
from t2i_dist.data.decoding import BadImage, open_image
from t2i_dist.data.images import Frame
from t2i_dist.data.options import SMALLEST, Options, parse_colour
from t2i_dist.data.readers import Source, open_source
from t2i_dist.errors import UserError
from t2i_dist.runtime import files
from t2i_dist.text import encoders

__all__ = ["MNIST", "Options", "prepare"]

MNIST = Path(__file__).parents[1] / "mnist"
JOB = ".job"  # a hash of the source and the options
DEFAULT_SIZE, LARGEST_KEPT = 64, 128


def _headers(source: Source) -> Iterator[tuple[int, int, bool]]:
    """Each readable image's width and height, and whether it is grey."""
    for record in source.records():
        if isinstance(record.image, np.ndarray):
            yield record.image.shape[1], record.image.shape[0], record.image.ndim == 2
        elif not record.fault:
            with suppress(BadImage):
                with open_image(record.image) as image:
                    size, mode = image.size, image.mode
                yield *size, mode != "P" and Image.getmodebase(mode) == "L"


def _frame(source: Source, options: Options) -> Frame:
    """Small squares of one size keep it, and only a set with no colour at all becomes grey."""
    size, channels, background = options.size, options.channels, parse_colour(options.background)
    if size is None:
        sides = {side for *both, _ in islice(_headers(source), 256) for side in both}
        fits = len(sides) == 1 and SMALLEST <= max(sides) <= LARGEST_KEPT
        size = (sides.pop() if fits else DEFAULT_SIZE,) * 2
    if channels is None:
        is_grey = len(set(background)) == 1 and all(grey for *_, grey in _headers(source))
        channels = 1 if is_grey else 3
    return Frame(size, channels, options.fit, background)


def _build(source: Source, draft: Path, out: Path, options: Options) -> list[str]:
    """Returns the summary's lines."""
    frame, encoder = _frame(source, options), encoders.by_name(options.text)
    sharding.write_shards(source, draft, frame, options.test_share)
    account = summary.Account.write(source, draft)
    if not account.kept["train"]:
        cure = " All were held out, so pass --test-share 0." if account.kept["test"] else ""
        raise UserError(f"The source has no usable training image.{cure}")
    text = captioning.write_text(draft, source.classes, encoder)
    (draft / prepared.OVERLAPS).write_bytes(np.array(account.overlaps, prepared.LIST).tobytes())
    seals = {
        n: seal for part in sharding.finished_parts(draft) for n, seal in part["shards"].items()
    }
    splits = {
        split: prepared.SplitEntry(
            count=account.kept[split], shards=[n for n in seals if n.startswith(f"{split}/")]
        )
        for split in prepared.SPLITS
    }
    for path in sorted(draft.glob("*/*.bin")):
        files.sync(path)
        seals[path.relative_to(draft).as_posix()] = files.seal(path)
    for folder in filter(Path.is_dir, draft.iterdir()):
        files.sync(folder)
    manifest = prepared.Manifest(
        format_version=formats.VERSION,
        height=frame.sides[0],
        width=frame.sides[1],
        channels=frame.channels,
        fit=frame.fit,
        background="#{:02x}{:02x}{:02x}".format(*frame.background),
        classes=list(source.classes),
        labelled=text.labelled,
        captioned=text.captioned,
        text_encoder=asdict(encoder.spec),
        splits=splits,
        files=seals,
    )
    prepared.write_manifest(draft, manifest)
    data = prepared.Prepared(draft)
    summary.write_sheet(data)
    return [
        *account.lines(data, out),
        f"Encoded {text.captions - 1:,} distinct captions; "
        f"{text.cut:,} were cut to the encoder's {encoder.spec.length} tokens.",
        f"See what the model will see: {out / summary.SHEET}",
    ]


def _stored_job(folder: Path) -> str | None:
    return (folder / JOB).read_text(errors="replace") if (folder / JOB).is_file() else None


def _is_finished(out: Path, is_ours: Callable[[str], bool]) -> bool:
    """Whether `out` holds the set that is asked for. It must otherwise be free to be made."""
    target = out.resolve()
    if (job := _stored_job(target)) and is_ours(job):
        data = prepared.Prepared(out)
        data.check(list(data.manifest["files"]))
        print(f"{out} is already prepared from this source.")
        return True
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{out} already holds something else. Remove it, or change --out.")
    if target.is_mount() or target == Path.cwd():  # a rename cannot, or must not, replace it
        raise UserError(f"--out must be a new folder. Name one inside it: {out / 'prepared'}")
    return False


def prepare(name: str, out: Path, options: Options) -> None:
    """`name` is a path, `mnist` or `cifar10`. The same call again finishes an interrupted one."""
    target = out.resolve()
    draft = target.with_name(f".{target.name}.partial")
    is_own_path = Path(name).exists() and Path(name).resolve() != target
    download = None if is_own_path else downloads.DOWNLOADS.get(name)

    @cache
    def opened() -> Source:
        path = downloads.fetch(download) if download else MNIST if name == "mnist" else Path(name)
        scratch = next(filter(Path.is_dir, target.parents), None)
        return open_source(path, ignore=[target, draft], scratch=scratch, **options.for_readers)

    job = options.job(name if download or name == "mnist" else opened().signature())

    def is_ours(stored: str) -> bool:
        if stored == job or download:
            return stored == job
        manifest, _ = prepared.read_manifest(out)
        earlier = options.format_1_jobs(opened(), manifest["classes"], name == "mnist")
        return manifest["format_version"] == 1 and stored in earlier

    if _is_finished(out, is_ours):
        return
    source = opened()
    if source.doubt:
        raise UserError(source.doubt)
    with files.lock(draft / ".lock"):
        if _is_finished(out, is_ours):  # by the job that we waited for
            shutil.rmtree(draft, ignore_errors=True)
            return
        if _stored_job(draft) != job:
            for stale in filter(Path.is_dir, draft.iterdir()):
                shutil.rmtree(stale)
            files.write(draft / JOB, job.encode())
        print(f"Found {source.layout} in {name}.", flush=True)
        try:
            lines = _build(source, draft, out, options)
        except UserError:
            if not (draft / sharding.PARTS).exists():  # nothing to carry on from
                shutil.rmtree(draft, ignore_errors=True)
            raise
        files.commit(draft, target)
        shutil.rmtree(target / sharding.PARTS)
        (target / ".lock").unlink()
    print("\n".join(lines), flush=True)
