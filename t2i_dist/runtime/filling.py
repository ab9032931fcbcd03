"""Large files that the ranks fill together, a group of records at a time, and after a kill too."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from t2i_dist.errors import UserError
from t2i_dist.runtime import progress
from t2i_dist.runtime.world import World

type Group = Mapping[Path, tuple[int, bytes]]
"""For each file, an offset and the bytes that go there."""

WORTH_SAYING = 10**8  # bytes


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def check_room(folder: Path, size: int, what: str, cure: str = "") -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{what} {gigabytes(size)}, and the disk of {folder} has {gigabytes(free)} free.\n"
            f"Free some space, and run the same command again.{cure}"
        )
    if size >= WORTH_SAYING:
        print(f"{what} {gigabytes(size)} of disk.", flush=True)


def unwritten(sizes: Mapping[Path, int]) -> int:
    """The bytes that the disk has yet to give these files."""
    taken = (512 * path.stat().st_blocks for path in sizes if path.exists())
    return max(0, sum(sizes.values()) - sum(taken))


def fill(
    sizes: Mapping[Path, int],
    journal: Path,
    records: Sequence[int],
    make: Callable[[int], Group],
    names: tuple[str, str],
    world: World,
) -> None:
    """A collective. Group n has `records[n]` records, and `make(n)` gives its bytes.

    The journal has a byte a group, which is set once the group is on the disk. Groups are fixed,
    so the files do not depend on the number of ranks. `names` are the progress bar's.
    """

    def begin() -> list[int]:
        for path, size in {**sizes, journal: len(records)}.items():
            if not path.exists():
                journal.unlink(missing_ok=True)
            path.touch()
            os.truncate(path, size)
        return [number for number, done in enumerate(journal.read_bytes()) if not done]

    own = world.first(begin)[world.rank :: world.size]
    total = sum(records[number] for number in own)
    with world.together(), ExitStack() as stack:
        opened = {path: stack.enter_context(path.open("r+b")) for path in (*sizes, journal)}
        bar = stack.enter_context(progress.bar(names[0], total, names[1], show=world.leads))
        for number in own:
            for path, (offset, content) in {**make(number), journal: (number, b".")}.items():
                file = opened[path]
                file.seek(offset)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            bar.update(records[number])
