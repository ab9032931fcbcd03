"""The commands. Each imports torch only when it runs, so that `--help` is instant.

`__lazy_modules__` would not do: Python 3.12 ignores it, and `train` must set its signal handlers
before the slow imports.
"""

import atexit
import gc
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import NoReturn

import click

from t2i_dist import api
from t2i_dist.commands.export import export
from t2i_dist.commands.options import overrides_argument, recipe_option
from t2i_dist.commands.prepare import prepare
from t2i_dist.commands.recipes import recipes
from t2i_dist.commands.results import evaluate, report, sample
from t2i_dist.commands.submit import submit
from t2i_dist.errors import SharedError, Stopped, explain
from t2i_dist.runtime import signals

RANK_0_GRACE = 2  # seconds; torchrun kills all ranks when one exits, perhaps before rank 0 prints


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="t2i-dist")
def commands() -> None:
    """Train, sample and score text-to-image models, on a laptop or a cluster."""


for command in (prepare, recipes, sample, evaluate, report, export, recipe_option(submit)):
    commands.add_command(command)


@commands.command()
@recipe_option
@overrides_argument
@click.option(
    "--dry-run", is_flag=True, help="Check, and print the settings, weights, memory and time."
)
def train(recipe: str, overrides: tuple[str, ...], dry_run: bool) -> None:
    """Train a model, or fine-tune one with start_from=RUN. The same command again resumes it."""
    if not dry_run:
        signals.listen(signal.SIGTERM, signal.SIGUSR2)  # until the first step, Ctrl-C loses nothing
    from t2i_dist.runtime import world

    try:
        with world.join() as ranks:
            if dry_run:
                ranks.say(str(api.dry_run(recipe, overrides)))
            else:
                api.train(recipe, overrides)
    except Stopped as stop:
        sys.exit(128 + stop.signal)


@commands.command(hidden=True)
@recipe_option
@overrides_argument
def saved_step(recipe: str, overrides: tuple[str, ...]) -> None:
    """Print the step from which `train` would resume. slurm/train.sbatch uses it."""
    from t2i_dist.runs import layout
    from t2i_dist.runs.recipes import resolve

    print(layout.last_step(Path(resolve(recipe, overrides).run.dir)))


@commands.command()
@click.option("--inception-2015", is_flag=True, help="Also the network of published scores.")
@click.argument("models", nargs=-1, metavar="[MODEL]...")
def fetch(inception_2015: bool, models: tuple[str, ...]) -> None:
    """Download every pretrained weight, for nodes that are offline.

    A MODEL is a text encoder or an autoencoder to fetch too, as `prepare` names it.
    """
    from t2i_dist.runtime import weights

    for model in models:
        from t2i_dist.runs import preparing

        print(f"{model}: {preparing.fetch(model)}")
    for each in (weights.CLIP, weights.INCEPTION, weights.RESNET):
        print(f"{each.repository}: {each.path()}")
    if inception_2015:
        from t2i_dist.evaluation import networks

        networks.original_weights()
        print("The 2015 Inception is in torch's cache.")


def _fail(message: str, status: int, shared: bool) -> NoReturn:
    if shared and os.environ.get("RANK", "0") != "0":
        time.sleep(RANK_0_GRACE)
    else:
        print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


def _skip_last_collection() -> None:
    """Or the exit spends half a second walking torch's objects."""
    gc.freeze()
    if (
        "triton" in sys.modules
    ):  # which would now list its objects as leaked, after Python has ended
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn a user's mistake into a short message."""
    # Full collections find nothing while torch is imported, and took a fifth of the start-up.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(_skip_last_collection)  # before the libraries' handlers, so it runs after them
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        commands.main(arguments, "t2i-dist", standalone_mode=False, obj=main)  # for `submit`
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code, shared=True)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        _fail(message, 1, shared=isinstance(error, SharedError))
