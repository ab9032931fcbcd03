"""Replacing `sample`'s files in a folder: all or none, by one job, and never a user's own."""

import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from t2i_dist.errors import UserError
from t2i_dist.runtime import files

IMAGES, CAPTIONS, GRID = "images", "metadata.jsonl", "grid.png"
LISTING = ".samples"  # a line for each file that we wrote: its name, and its checksum
LOCK = ".samples.lock"


def _line(folder: Path, name: str) -> str:
    return f"{name} {zlib.crc32((folder / name).read_bytes()):08x}"


def _own_files(out: Path, names: Sequence[str]) -> list[str]:
    """What an earlier `sample` left, unchanged. Anything else under the new `names` is an error."""
    own, taken = [], [IMAGES, CAPTIONS, GRID]
    if (out / LISTING).is_file():
        lines = set((out / LISTING).read_text(errors="replace").splitlines())
        if not any(" " in line for line in lines):  # earlier releases listed only the images' names
            lines |= {CAPTIONS, GRID}
        images = (f"{IMAGES}/{path.name}" for path in (out / IMAGES).glob("*.png"))
        present = (name for name in (CAPTIONS, GRID, *images) if (out / name).is_file())
        own = [name for name in present if name in lines or _line(out, name) in lines]
        taken = sorted(set(names) - set(own))
    for name in taken:
        if os.path.lexists(out / name):
            raise UserError(
                f"{out / name} was not written by `sample`, or has been changed since. "
                "Move it, or choose another --out."
            )
    return own


def _swap(out: Path, draft: Path, names: Sequence[str]) -> None:
    """Only renames change `out`, so a full disk cannot stop it half-way, and an error undoes them.

    The captions leave first and arrive last: even a kill leaves no image under a wrong one.
    """
    own = _own_files(out, names)
    lines = [_line(draft, name) for name in names]
    (draft / LISTING).write_text("\n".join(lines))
    (draft / "both").write_text("\n".join([*lines, *(_line(out, name) for name in own)]))
    (draft / "old" / IMAGES).mkdir(parents=True)

    def move(source: Path, target: Path) -> None:
        source.replace(target)
        undo.callback(target.replace, source)

    with ExitStack() as undo:
        if (out / LISTING).exists():
            shutil.copyfile(out / LISTING, draft / "old" / LISTING)
            undo.callback((draft / "old" / LISTING).replace, out / LISTING)
        move(draft / "both", out / LISTING)
        if not (out / IMAGES).exists():
            (out / IMAGES).mkdir()
            undo.callback((out / IMAGES).rmdir)
        for name in own:
            move(out / name, draft / "old" / name)
        for name in sorted(names, key=CAPTIONS.__eq__):
            move(draft / name, out / name)
        (draft / LISTING).replace(out / LISTING)
        undo.pop_all()


@contextmanager
def replacing(out: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields a draft folder to write `names` in. They then take the earlier samples' place."""
    created = [path for path in (out, *out.parents) if not path.exists()]
    busy = f"Another job is writing samples to {out}. Wait for it, or choose another --out."
    with files.lock(out / LOCK, busy=busy):
        draft = files.draft_of(out / IMAGES)
        try:
            _own_files(out, names)  # before the slow part
            for stale in out.glob(f".{IMAGES}{files.DRAFTS.removeprefix('.*')}"):
                shutil.rmtree(stale, ignore_errors=True)
            (draft / IMAGES).mkdir(parents=True)
            yield draft
            _swap(out, draft, names)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            (out / LOCK).unlink()
            with suppress(OSError):  # they are empty only after a failure
                for path in created:
                    path.rmdir()
