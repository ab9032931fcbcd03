"""A run's folder: whose it is, and whether these settings may carry it on."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from t2i_dist.config import Config, flatten
from t2i_dist.errors import UserError
from t2i_dist.runs import layout, recipes
from t2i_dist.runs.checkpoint import Progress
from t2i_dist.runs.layout import CHECKPOINTS, CONFIG, LATEST, LOCK, MODEL, SAMPLES, TENSORBOARD
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World

HEADER = "# Written by t2i-dist train.\n"

# These change how a run is carried out or watched, and not what it learns. The data and the
# teacher are compared by their contents.
FREE = (
    *("engine.", "checkpoint.", "log.", "evaluate.", "sample."),
    *("recipe", "origin", "preset", "teacher", "start_from", "run.dir"),
    *("data.dir", "data.stream", "data.workers", "train.steps", "train.micro_batch"),
)


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def check_owner(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite someone's files."""
    if folder.is_file():
        raise UserError(f"run.dir={folder} is a file. Name a folder.")
    if (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(HEADER.encode()):
        return
    if any(folder.glob(f"{CHECKPOINTS}/step-*/rank-00000.safetensors")):
        return
    for name in (CONFIG, CHECKPOINTS, TENSORBOARD, SAMPLES, MODEL, LATEST):
        if (folder / name).exists():
            raise UserError(f"{folder} is not a run, and has its own {name}. Change run.dir.")


def _clear(folder: Path, created: list[Path]) -> None:
    """Take back what a start has written, and the folders that it made if they are then empty."""
    shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
    with suppress(OSError):
        for name in (CONFIG, layout.DATA_PATH, LOCK):
            (folder / name).unlink(missing_ok=True)
        for path in created:
            path.rmdir()


@contextmanager
def hold(folder: Path, world: World) -> Iterator[Callable[[], None]]:
    """Lock the folder. A new run leaves nothing behind until it calls what this yields."""

    def take() -> None:
        check_owner(folder)
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        busy = f"Another job is training in {folder}. Wait for it, or change run.dir."
        stack.enter_context(files.lock(folder / LOCK, busy=busy))
        if not any((folder / name).exists() for name in (CONFIG, CHECKPOINTS)):
            stack.enter_context(undo).callback(_clear, folder, created)

    def started() -> None:
        undo.pop_all()

    undo = ExitStack()
    with ExitStack() as stack:
        world.first(take)
        yield started


def check_unused(folder: Path) -> None:
    """For a folder with no checkpoint: never start again over what a run has learned."""
    if (
        (folder / MODEL).exists()
        or any(folder.glob(f"{CHECKPOINTS}/damaged-*"))
        or layout.last_step(folder)
    ):
        raise UserError(
            f"{folder} holds a run, but no checkpoint to carry it on from.\n"
            "Restore its checkpoints, or start a new run in another run.dir."
        )


def check_same_run(saved: Progress, config: Config, data: str, teacher: str | None) -> None:
    before = recipes.parse(saved["config"])
    old, new = flatten(before.model_dump()), flatten(config.model_dump())
    keys = [key for key in new if not key.startswith(FREE) and old.get(key) != new[key]]
    if config.start_from and not before.start_from:  # it may move, or be left out, later
        keys.append("start_from")
    if "method" in keys:
        keys = ["method"]
    changes = [f"{key} was {old[key]}, and is now {new[key]}" for key in keys]
    if saved["data"] != data:
        changes.append(f"data.dir={config.data.dir} is not the set that it was trained on")
    if saved["teacher"] != teacher and "method" not in keys:
        changes.append(f"teacher={config.teacher} is not the model that it was built on")
    if changes:
        raise UserError(
            f"{config.run.dir} belongs to another run: {'; '.join(changes)}.\n"
            "Put that back to resume it, or change run.dir to start a new one."
        )


def record(config: Config) -> None:
    folder = Path(config.run.dir)
    for draft in filter(Path.is_file, folder.glob(files.DRAFTS)):
        draft.unlink()
    files.write(folder / CONFIG, (HEADER + to_yaml(config)).encode())
