"""A finished run's last lines: which checkpoint became the model, and what to run next."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.data.showcase import showcase
from t2i_dist.inference import diffusers_folder
from t2i_dist.methods import METHODS
from t2i_dist.runs import layout
from t2i_dist.training.inputs import Inputs

OVERFIT = 1.05  # the last held-out loss, over the lowest
LONGEST_PROMPT = 60  # characters, of a caption that is offered as an example


def _checkpoint(folder: Path, step: int) -> Path:
    return folder / layout.CHECKPOINTS / layout.step_name(step)


def overfitting(config: Config, held_out: Mapping[int, float]) -> list[str]:
    """`held_out` are the losses by step. A finishing stage raises them, so it is left out."""
    folder, last = Path(config.run.dir), config.train.steps
    plain = last * (1 - config.model.get("finishing_share", 0))
    held_out = {step: loss for step, loss in held_out.items() if step <= plain}
    steps = max(held_out, default=last)
    best = min(held_out, key=held_out.__getitem__, default=steps)
    if not held_out or held_out[steps] <= OVERFIT * held_out[best]:
        return []
    cure = "Fewer train.steps may give a better model."
    if _checkpoint(folder, best).is_dir():
        cure = f"That checkpoint can be used wherever a run can: {_checkpoint(folder, best)}"
    return [
        f"The held-out loss rose from {held_out[best]:.4g} at step {best:,} to "
        f"{held_out[steps]:.4g}, which suggests overfitting. {cure}"
    ]


def _example_prompt(inputs: Inputs) -> str:
    """One of the set's own, if it can be pasted into a shell as it is shown."""
    captions = inputs.data.strings(showcase(inputs.data)[0])
    fit = (text for text in captions if len(text) <= LONGEST_PROMPT and text.isprintable())
    return next(fit, "your prompt")


def _commands(config: Config, inputs: Inputs) -> list[list[str]]:
    run = config.run.dir
    if not METHODS[config.method].generates:
        return [["train", "--config", "latent-diffusion", f"teacher={run}"]]
    name = Path(run).resolve().name
    commands = [
        ["sample", run, "-p", _example_prompt(inputs), "--count", "8", "--out", f"samples/{name}"],
        ["evaluate", run],
        ["report", run, "--out", "report.html"],
    ]
    if not diffusers_folder.obstacle(inputs.spec):
        commands.append(["export", run, "--format", "diffusers", "--out", f"{name}-diffusers"])
    return commands


def lines(config: Config, inputs: Inputs) -> list[str]:
    folder, steps = Path(config.run.dir), config.train.steps
    kind = "the moving average (EMA) of the weights" if config.optim.ema else "the weights"
    return [
        f"The model is {kind} in {_checkpoint(folder, steps)}. Next:",
        *(f"  t2i-dist {shlex.join(words)}" for words in _commands(config, inputs)),
    ]
