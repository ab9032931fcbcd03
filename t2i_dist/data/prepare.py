"""From a source in any layout to a prepared set, which appears whole or not at all."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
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
from t2i_dist.runtime import files, hardware
from t2i_dist.runtime.world import World
from t2i_dist.text import encoders
from t2i_dist.text.base import TextSpec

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
    return Frame(size, channels, options.fit, background, hurried=options.in_place)


def _check_source(source: Source, options: Options) -> None:
    if source.doubt:
        raise UserError(source.doubt)
    if options.in_place and not source.plain_tars:
        raise UserError(
            f"--in-place needs uncompressed WebDataset tars, and the source is {source.layout}, "
            "compressed or of another kind. Leave it out, and the pictures are copied."
        )


def _build(source: Source, draft: Path, out: Path, options: Options, world: World) -> list[str]:
    """A collective. Returns the summary's lines."""
    frame = world.first(lambda: _frame(source, options))
    kind, stores = encoders.by_name(options.text), options.features == "store"
    loaded = cache(lambda: kind(world.device))
    world.first(lambda: loaded().spec)  # one rank downloads, and a fault shows before the work
    if stores:
        world.first(lambda: captioning.foresee_room(source, draft, loaded()))
    sharding.write_shards(source, draft, frame, options.test_share, world, options.in_place)

    def index() -> tuple[summary.Account, captioning.Indexed]:
        account, buckets = summary.Account(), frame.fit == "buckets"
        parts = account.counting(source, draft)
        text = captioning.write_indexes(draft, parts, source.classes, loaded(), buckets)
        if not account.kept["train"]:
            cure = " All were held out, so pass --test-share 0." if account.kept["test"] else ""
            raise UserError(f"The source has no usable training image.{cure}")
        return account, text

    account, text = world.first(index)
    if stores:
        captioning.write_features(draft, loaded(), world)

    def finish() -> list[str]:
        if not stores:
            for name in (prepared.FEATURES, prepared.FEATURE_CHECKSUMS):
                (draft / name).unlink(missing_ok=True)
        manifest = _manifest(source, draft, frame, account, text, kind.spec)
        if options.in_place:
            _link_tars(source, draft, manifest)
        prepared.write_manifest(draft, manifest)
        data = prepared.Prepared(draft)
        summary.write_sheet(data)
        verb = "Encoded" if stores else "Training will encode"
        return [
            *account.lines(data, out),
            f"{verb} {text.captions - 1:,} distinct captions; "
            f"{text.cut:,} were cut to the encoder's {kind.spec.length} tokens.",
            f"See what the model will see: {out / summary.SHEET}",
        ]

    return world.first(finish)


def _link_tars(source: Source, draft: Path, manifest: prepared.Manifest) -> None:
    """Only the link knows where they are, so the set's fingerprint survives a move."""
    root, link = source.listing.root, draft / prepared.TARS
    link.unlink(missing_ok=True)
    link.symlink_to(root.resolve())
    manifest["tars"] = [
        prepared.Tar(name=tar.relative_to(root).as_posix(), bytes=tar.stat().st_size)
        for tar in source.plain_tars
    ]


def _manifest(
    source: Source,
    draft: Path,
    frame: Frame,
    account: summary.Account,
    text: captioning.Indexed,
    encoder: TextSpec,
) -> prepared.Manifest:
    (draft / prepared.TARS).unlink(missing_ok=True)  # a killed job's, with files that are not ours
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
        text_encoder=asdict(encoder),
        splits=splits,
        files=seals,
    )
    if frame.fit == "buckets":
        manifest["buckets"] = [list(sides) for sides in frame.buckets]
    return manifest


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


def _start_draft(draft: Path, job: str) -> None:
    if _stored_job(draft) != job:
        (draft / prepared.TARS).unlink(missing_ok=True)
        for stale in filter(Path.is_dir, draft.iterdir()):
            shutil.rmtree(stale)
        files.write(draft / JOB, job.encode())


def _commit(draft: Path, target: Path) -> None:
    files.commit(draft, target)
    shutil.rmtree(target / sharding.PARTS)
    (target / ".lock").unlink()


def prepare(
    name: str, out: Path, options: Options, world: World | None = None, found: str | None = None
) -> None:
    """`name` is a path, `mnist` or `cifar10`. The same call again finishes an interrupted one.

    With a `world`, it is a collective. `found` is said in place of the source's layout.
    """
    world = world or World(hardware.default_device())
    target = out.resolve()
    draft = target.with_name(f".{target.name}.partial")
    is_own_path = Path(name).exists() and Path(name).resolve() != target
    download = None if is_own_path else downloads.DOWNLOADS.get(name)

    @cache
    def opened() -> Source:
        path = downloads.fetch(download) if download else MNIST if name == "mnist" else Path(name)
        scratch = next(filter(Path.is_dir, target.parents), None)
        return open_source(path, ignore=[target, draft], scratch=scratch, **options.for_readers)

    is_named = download or name == "mnist"
    job = world.first(lambda: options.job(name if is_named else opened().signature()))

    def is_ours(stored: str) -> bool:
        if stored == job or download:
            return stored == job
        manifest, _ = prepared.read_manifest(out)
        earlier = options.format_1_jobs(opened(), manifest["classes"], name == "mnist")
        return manifest["format_version"] == 1 and stored in earlier

    def begin() -> bool:
        if _is_finished(out, is_ours):
            return False
        _check_source(opened(), options)
        held.enter_context(files.lock(draft / ".lock"))
        if _is_finished(out, is_ours):  # by the job that we waited for
            shutil.rmtree(draft, ignore_errors=True)
            return False
        _start_draft(draft, job)
        return True

    with ExitStack() as held:
        if not world.first(begin):
            return
        with world.together():
            source = opened()
        world.say(found or f"Found {source.layout} in {name}.")
        try:
            lines = _build(source, draft, out, options, world)
        except UserError:
            if world.leads and not any(draft.glob(f"{sharding.PARTS}/*.json")):
                shutil.rmtree(draft, ignore_errors=True)  # there is nothing to carry on from
            raise
        world.first(lambda: _commit(draft, target))
    world.say("\n".join(lines))
