"""A run's folder: whose it is, and whether these settings may carry it on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from t2i_dist.config import Config, flatten
from t2i_dist.errors import UserError
from t2i_dist.runs import recipes
from t2i_dist.runs.checkpoint import Progress
from t2i_dist.runs.layout import CHECKPOINTS, CONFIG, LOCK, MODEL, SAMPLES, TENSORBOARD
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World

HEADER = "# Written by t2i-dist train.\n"

# These change how a run is carried out or watched, and not what it learns. The data and the
# teacher are compared by their contents.
FREE = (
    *("engine.", "checkpoint.", "log.", "evaluate.", "sample."),
    *(
        "recipe",
        "origin",
        "teacher",
        "start_from",
        "run.dir",
        "data.dir",
        "data.stream",
        "data.workers",
    ),
    *("train.steps", "train.micro_batch"),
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
    for name in (CONFIG, CHECKPOINTS, TENSORBOARD, SAMPLES, MODEL):
        if (folder / name).exists():
            raise UserError(f"{folder} is not a run, and has its own {name}. Change run.dir.")


@contextmanager
def hold(folder: Path, world: World) -> Iterator[None]:
    def take() -> None:
        check_owner(folder)
        busy = f"Another job is training in {folder}. Wait for it, or change run.dir."
        stack.enter_context(files.lock(folder / LOCK, busy=busy))

    with ExitStack() as stack:
        world.first(take)
        yield


def check_unused(folder: Path) -> None:
    """For a folder with no checkpoint: never start again over what a run has learned."""
    if (folder / MODEL).exists() or any(folder.glob(f"{CHECKPOINTS}/damaged-*")):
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
    if not keys and config.train.steps < before.train.steps:
        keys = ["train.steps"]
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
