"""Where in its folder's history a command carries a run on. Nothing here changes a file.

A folder may hold checkpoints of several lengths (values of train.steps). A command starts from
the newest one within its own length, and leaves later ones where they are.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.errors import UserError
from t2i_dist.runs import checkpoint, model_file
from t2i_dist.runs.checkpoint import Checkpoint, Progress, length_of
from t2i_dist.runs.model_file import Metadata
from t2i_dist.runtime.world import World
from t2i_dist.training import checkpoints, run_folder
from t2i_dist.training.inputs import Inputs


@dataclass(frozen=True)
class Start:
    step: int
    progress: Progress | None  # of the checkpoint at that step
    damaged: dict[Path, str]  # newer checkpoints that cannot be used, each with the reason
    later: Progress | None  # the newest checkpoint past train.steps
    model: Metadata | None  # of the run's model file, if that is whole
    model_from: int  # the first step whose weights may replace that file

    def is_finished(self, config: Config) -> bool:
        """Whether the run has been at train.steps before."""
        return config.train.steps in (self.step, self.model and self.model.step)


def _whole_model(folder: Path, inputs: Inputs) -> Metadata | None:
    with suppress(UserError):
        metadata = model_file.read(folder).metadata
        if metadata.data == inputs.data.fingerprint:
            return metadata
    return None


def _check_length(config: Config, start: Progress | None, history: list[Progress]) -> None:
    """Refuse a shorter length that has nothing to start from, or would redo a finished run."""
    steps = config.train.steps
    finished = {each["step"] for each in history if each["step"] == length_of(each)}
    if not start or (start["step"] < steps < length_of(start) and length_of(start) in finished):
        choices = ", ".join(str(each["step"]) for each in history[-10:])
        raise UserError(
            f"train.steps was {length_of(history[-1])}, and is now {steps}, "
            f"but {config.run.dir} has no checkpoint at that step.\n"
            f"It can go back to {choices}. To start a new run, change run.dir."
        )


def find(config: Config, inputs: Inputs, world: World) -> tuple[Checkpoint | None, Start]:
    """A collective."""
    folder, steps = Path(config.run.dir), config.train.steps
    history = world.first(lambda: checkpoint.history(folder))
    saved, damaged = checkpoints.newest(folder, world, steps)
    progress = saved.progress if saved else None
    later = history[-1] if history and history[-1]["step"] > steps else None
    with world.together():
        if known := progress or later:
            run_folder.check_same_run(known, config, inputs.data.fingerprint, inputs.teacher_hash)
            _check_length(config, progress, history)
        else:
            run_folder.check_unused(folder)
    model, model_from = world.first(lambda: _whole_model(folder, inputs)), 0
    if model:
        # Format 1 has no `finished`, so the checkpoints are asked too.
        finished = model.finished or any(model.step == p["step"] == length_of(p) for p in history)
        model_from = steps if finished else min(model.step, steps)
    step = progress["step"] if progress else 0
    return saved, Start(step, progress, damaged, later, model, model_from)
