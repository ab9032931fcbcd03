"""Sharded checkpoints of named tensors, which commit all at once. See docs/formats.md."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from t2i_dist.errors import SharedError
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World

FORMAT = 1
MANIFEST = "manifest.json"
COMPLETE = re.compile(r"step-\d{8,}")


class Progress(TypedDict):
    """All that a checkpoint holds beside its tensors."""

    step: int
    seconds: float  # spent in training so far
    config: dict[str, Any]
    data: str  # the prepared set's fingerprint
    teacher: str | None  # the hash of the teacher's model file


class Fragment(NamedTuple):
    """The elements of a flattened tensor from `start` on."""

    start: int
    values: Tensor


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Raises ValueError, with the reason, if the manifest cannot be trusted."""
        self.folder, path = folder, folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            intact = manifest.pop("sha256") == files.fingerprint(manifest)
        except FileNotFoundError:
            raise ValueError(f"{path} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise ValueError(f"{path} is damaged")
        files.check_format(path, manifest["format_version"], FORMAT)
        self.progress: Progress = manifest["progress"]
        self.shards: dict[str, files.Seal] = manifest["shards"]
        self._places: dict[str, list[tuple[int, int, Any, str]]] = defaultdict(list)

    def index(self) -> "Checkpoint":
        """Read the shards' headers. Raises ValueError for a shard that has none."""
        for shard in self.shards:
            try:
                file = safe_open(self.folder / shard, "pt")
            except (SafetensorError, FileNotFoundError):
                raise ValueError(f"{self.folder / shard} is missing or damaged") from None
            for key in file.keys():  # noqa: SIM118
                tensor, _, first = key.rpartition("@")
                [count] = file.get_slice(key).get_shape()
                self._places[tensor].append((int(first), count, file, key))
        return self

    def read(self, name: str, start: int, length: int) -> Tensor:
        """A range of a flattened tensor, from whichever shards hold it."""
        found = [
            file.get_slice(key)[max(0, start - first) : min(count, start + length - first)]
            for first, count, file, key in sorted(self._places[name], key=lambda place: place[0])
            if first < start + length and start < first + count
        ]
        return torch.cat(found)


def _complete(root: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in root.glob("step-*") if COMPLETE.fullmatch(path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def _remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint never passes for a damaged one."""
    # On NFS, a file that someone has open cannot go yet. The next start tidies it away.
    shutil.rmtree(folder.rename(files.draft_of(folder)), ignore_errors=True)


def save(
    root: Path, fragments: Mapping[str, Fragment], progress: Progress, keep: int, world: World
) -> None:
    """Each rank writes its fragments; then rank 0 seals the folder and gives it its name."""
    folder = root / f"step-{progress['step']:08d}"
    draft = world.gather(files.draft_of(folder))[0]
    shard = draft / f"rank-{world.rank:05d}.safetensors"

    def commit(shards: dict[str, files.Seal]) -> None:
        manifest = {"format_version": FORMAT, "progress": progress, "shards": shards}
        files.write_json(draft / MANIFEST, {**manifest, "sha256": files.fingerprint(manifest)})
        files.commit(draft, folder)
        for old in _complete(root)[:-keep]:
            _remove(old)

    try:
        with world.together():
            tensors = {
                f"{name}@{start}": values.detach().flatten().to("cpu", copy=True)
                for name, (start, values) in fragments.items()
            }
            files.write(shard, safetensors.torch.save(tensors))
            seal = files.seal(shard)
        shards = dict(world.gather((shard.name, seal)))
        world.first(lambda: commit(shards))
    finally:
        if world.leads:
            shutil.rmtree(draft, ignore_errors=True)  # on a full disk, give the space back


def _open(folder: Path, world: World) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it. The ranks share the hashing."""
    found: Checkpoint | str
    with world.together():
        try:
            found = Checkpoint(folder)
            shards = list(found.shards.items())[world.rank :: world.size]
            problems = [files.damage(folder / name, seal, read=True) for name, seal in shards]
            if not (problem := next(filter(None, problems), None)):
                found.index()
        except ValueError as error:
            problem = str(error)
    return next(filter(None, world.gather(problem)), None) or found


def newest(root: Path, world: World) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The last whole checkpoint, and what is wrong with each later one. Changes nothing."""
    damaged: dict[Path, str] = {}
    for folder in reversed(world.first(lambda: _complete(root))):
        if isinstance(found := _open(folder, world), Checkpoint):
            return found, damaged
        damaged[folder] = found
    if damaged:
        raise SharedError(
            f"No checkpoint in {root} is whole: {next(iter(damaged.values()))}.\n"
            "Restore one from a copy, or start a new run in another run.dir."
        )
    return None, damaged


def tidy(root: Path, damaged: Mapping[Path, str]) -> None:
    """Set damaged checkpoints aside, and delete what killed jobs left half-written."""
    for folder, problem in damaged.items():
        aside = folder.with_name(f"damaged-{folder.name}")
        while aside.exists():
            aside = aside.with_name(f"{aside.name}-again")
        folder.rename(aside)
        print(f"{problem}. Moved it to {aside}, and went back to the one before.", flush=True)
    for draft in root.glob(files.DRAFTS):
        shutil.rmtree(draft, ignore_errors=True)
