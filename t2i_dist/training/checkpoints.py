"""Saving sharded checkpoints, which commit all at once, and finding the newest whole one."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from t2i_dist import formats
from t2i_dist.errors import SharedError
from t2i_dist.runs import checkpoint, layout
from t2i_dist.runs.checkpoint import MANIFEST, Checkpoint, Progress, length_of
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World


class Fragment(NamedTuple):
    """The elements of a flattened tensor from `start` on."""

    start: int
    values: Tensor


def _remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint never passes for a damaged one."""
    # On NFS, a file that someone has open cannot go yet. The next start tidies it away.
    shutil.rmtree(folder.rename(files.draft_of(folder)), ignore_errors=True)


def _prune(run: Path, step: int, keep: int) -> None:
    """Beside the newest, the last checkpoint of each train.steps stays, so a run can go back.

    So do those past `step`, which a longer train.steps left.
    """
    last_of_length = {length_of(each): each["step"] for each in checkpoint.history(run)}
    earlier = [path for path in layout.checkpoint_folders(run) if layout.step_of(path) <= step]
    for folder in earlier[:-keep]:
        if layout.step_of(folder) not in last_of_length.values():
            _remove(folder)


def save(
    run: Path, fragments: Mapping[str, Fragment], progress: Progress, keep: int, world: World
) -> None:
    """Each rank writes its flat fragments; rank 0 adds the manifest, and renames the folder."""
    folder = run / layout.CHECKPOINTS / layout.step_name(progress["step"])
    draft = world.gather(files.draft_of(folder))[0]
    shard = draft / f"rank-{world.rank:05d}.safetensors"

    def commit(shards: dict[str, files.Seal]) -> None:
        manifest = {"format_version": formats.VERSION, "progress": progress, "shards": shards}
        files.write_checked_json(draft / MANIFEST, manifest)
        files.commit(draft, folder)
        _prune(run, progress["step"], keep)

    try:
        with world.together():
            tensors = {f"{name}@{start}": values for name, (start, values) in fragments.items()}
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
            if found.progress["step"] != layout.step_of(folder):
                raise ValueError(f"{folder} holds step {found.progress['step']:,}")
            shards = list(found.shards.items())[world.rank :: world.size]
            problems = [files.damage(folder / name, seal, read=True) for name, seal in shards]
            if not (problem := next(filter(None, problems), None)):
                found.index()
        except ValueError as error:
            problem = str(error)
    return next(filter(None, world.gather(problem)), None) or found


def newest(
    run: Path, world: World, last: int | None = None
) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest whole checkpoint up to step `last`, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for folder in reversed(world.first(lambda: layout.checkpoint_folders(run))):
        if last and layout.step_of(folder) > last:
            continue
        if isinstance(found := _open(folder, world), Checkpoint):
            return found, damaged
        damaged[folder] = found
    if damaged:
        raise SharedError(
            f"No checkpoint in {run} to start from is whole: {next(iter(damaged.values()))}.\n"
            "Restore one from a copy, or start a new run in another run.dir."
        )
    return None, damaged


def tidy(run: Path, damaged: Mapping[Path, str]) -> None:
    """Set damaged checkpoints aside, and delete what killed jobs left half-written."""
    for folder, problem in damaged.items():
        aside = folder.with_name(f"damaged-{folder.name}")
        while aside.exists():
            aside = aside.with_name(f"{aside.name}-again")
        folder.rename(aside)
        print(f"{problem}. Moved it to {aside}, and went back to the one before.", flush=True)
    for draft in (run / layout.CHECKPOINTS).glob(files.DRAFTS):
        shutil.rmtree(draft, ignore_errors=True)
