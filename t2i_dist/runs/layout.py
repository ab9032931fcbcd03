"""The names in a run's folder. It imports nothing slow."""

import re
from pathlib import Path

CONFIG = "config.yaml"
MODEL = "model.safetensors"
LATEST = "latest.safetensors"  # the newest weights, while MODEL keeps better ones
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
SAMPLES = "samples"
SLURM_LOGS = "slurm"
SCORES = ".scores"  # a folder, with a file for each evaluation
DATA_PATH = ".data-path"
LOCK = ".lock"
STEP = re.compile(r"step-\d{8,}")  # the name of a completed checkpoint


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoint_folders(run: Path) -> list[Path]:
    """Those that were completed, oldest first."""
    found = (run / CHECKPOINTS).glob("step-*")
    return sorted((path for path in found if STEP.fullmatch(path.name)), key=step_of)


def is_checkpoint(path: Path) -> bool:
    """Whether it is one, or is named as one in a run's folder."""
    in_run = path.parent.name == CHECKPOINTS and path.name.startswith("step-")
    return (in_run and not path.is_file()) or (path / "rank-00000.safetensors").is_file()


def last_step(run: Path) -> int:
    """Of the newest checkpoint, or 0."""
    return max(map(step_of, checkpoint_folders(run)), default=0)


def preview(run: Path, step: int) -> Path:
    return run / SAMPLES / f"{step_name(step)}.png"
