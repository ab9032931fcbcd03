"""The commands. Each imports what it needs only when it runs, so that `--help` is instant."""

import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from t2i_dist import signals
from t2i_dist.cluster.command import submit
from t2i_dist.errors import SharedError, explain

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)
COUNT = click.IntRange(1)
RANK_0_GRACE = 2  # seconds; torchrun kills all ranks when one exits, perhaps before rank 0 prints

recipe_option = click.option(
    "--config", "recipe", default="diffusion", show_default=True, metavar="NAME|FILE",
    help="A recipe's name, or a YAML file.",
)  # fmt: skip
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
seed_option = click.option("--seed", type=int, default=0, show_default=True)
precision_option = click.option(
    "--precision", type=click.Choice(["auto", "bf16", "fp32"]), default="auto", show_default=True
)
data_option = click.option("--data", type=PATH, help="A prepared set.  [default: the run's own]")
metrics_option = click.option(
    "--metrics", default="", metavar="A,B",
    help="Of accuracy, novelty, is, fid, kid, precision, recall and clip.",
)  # fmt: skip


SAMPLER = {
    "steps": (int, "Sampling steps."),
    "guidance": (float, "Classifier-free guidance; 1 is none."),
    "discriminator_guidance": (float, "For a `guide` model; 0 is none."),
}


def sampler_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, text) in reversed(SAMPLER.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, type=kind, help=f"{text}  [default: the recipe's]")(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="t2i-dist")
def commands() -> None:
    """Train, sample and score text-to-image models, on a laptop or a cluster."""


commands.add_command(recipe_option(submit))


@commands.command()
@click.argument("source")
@click.option("--out", type=FOLDER, required=True, help="The folder to make.")
@click.option("--size", type=int, help="The side in pixels.  [default: 64, or a small set's own]")
@click.option("--channels", type=click.Choice([1, 3]), help="[default: 1 if all images are grey]")
@click.option("--classes", type=PATH, help="A file with a class name for each label, one a line.")
@click.option("--image-column", help="The table's column of images, if it cannot be told.")
@click.option("--caption-column", help="The table's column of captions, likewise.")
@click.option("--label-column", help="The table's column of labels, likewise.")
def prepare(source: str, out: Path, **options: Any) -> None:
    """Turn captioned images into shards and CLIP features. SOURCE is a path, or `mnist`."""
    from t2i_dist import hardware
    from t2i_dist.data import prepare

    hardware.tune()
    prepare.prepare(source, out, prepare.Options(**options))


@commands.command()
@recipe_option
@overrides_argument
def train(recipe: str, overrides: tuple[str, ...]) -> None:
    """Train a model. The same command again resumes it."""
    signals.listen(signal.SIGTERM, signal.SIGUSR2)  # until the first step, Ctrl-C loses nothing
    from t2i_dist import recipes, world
    from t2i_dist.training import loop

    with world.join() as ranks:
        with ranks.together():
            config = recipes.resolve(recipe, overrides)
        stops = loop.train(config, ranks)
    if stops:
        sys.exit(128 + stops[0])


@commands.command()
@click.argument("run", type=PATH)
@click.option("--prompt", "-p", "prompts", multiple=True, help="May be given several times.")
@click.option("--prompts", "prompt_file", type=PATH, help="A file of prompts, one a line.")
@click.option("--count", type=COUNT, default=1, show_default=True, help="Images for each prompt.")
@seed_option
@click.option("--negative", "--negative-prompt", default="", help="What to steer away from.")
@sampler_options
@precision_option
@click.option("--out", type=FOLDER, required=True, help="The folder for the images.")
def sample(
    run: Path,
    prompts: tuple[str, ...],
    prompt_file: Path | None,
    count: int,
    seed: int,
    negative: str,
    precision: str,
    out: Path,
    **sampler: float | None,
) -> None:
    """Make images from prompts. RUN is a run's folder, or its model.safetensors."""
    if not prompts and not prompt_file:
        raise click.UsageError("Give a --prompt, or a file of --prompts.")
    from t2i_dist import hardware, load, sampling

    hardware.tune()
    listed = [*prompts, *(sampling.read_prompts(prompt_file) if prompt_file else ())]
    pipeline = load(run, precision=precision)
    settings = pipeline.sampling(sampler, negative)
    grid = sampling.write_samples(pipeline, listed, count, seed, settings, negative, out)
    print(f"Wrote {len(listed) * count:,} images to {out / 'images'}, and a grid: {grid}")


@commands.command()
@click.argument("target", type=PATH, metavar="RUN|IMAGES")
@data_option
@click.option(
    "--count", type=click.IntRange(2, 10**6), help="[default: 2000 for a run, or a folder's all]"
)
@metrics_option
@click.option(
    "--inception", default="timm", show_default=True, metavar="timm|2015|FILE",
    help="2015 is the network of published scores; FILE holds its weights.",
)  # fmt: skip
@seed_option
@sampler_options
@precision_option
@click.option("--json", "out", type=FILE, help="Also write the scores to this file.")
def evaluate(
    metrics: str, inception: str, precision: str, out: Path | None, **request: Any
) -> None:
    """Score a run, or a folder of images, by all the metrics that apply."""
    from t2i_dist import config, world
    from t2i_dist.evaluation import evaluator, job

    with world.join() as ranks:
        with ranks.together():
            chosen = config.parse_metrics(metrics)
        options = evaluator.Options(chosen, inception, precision)
        sampler = {name: request.pop(name) for name in SAMPLER}
        job.run(job.Request(**request, options=options, sampling=sampler), out, ranks)


@commands.command()
@click.argument("runs", type=PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--out", type=FILE, required=True, help="The HTML file to write.")
@data_option
@click.option("--count", type=click.IntRange(2, 10**6), help="Images to score.  [default: 2000]")
@metrics_option
def report(
    runs: tuple[Path, ...], out: Path, data: Path | None, count: int | None, metrics: str
) -> None:
    """Compare runs on one self-contained page.

    It shows the scores that `evaluate` left in each run, and computes quick ones that it lacks.
    """
    from t2i_dist import config, hardware
    from t2i_dist.report import page

    hardware.tune()
    page.write(runs, out, data, count, config.parse_metrics(metrics))
    print(f"Wrote {out}")


@commands.command()
@click.option("--inception-2015", is_flag=True, help="Also the network of published scores.")
def fetch(inception_2015: bool) -> None:
    """Download every pretrained weight, for nodes that are offline."""
    from t2i_dist import weights

    for each in (weights.CLIP, weights.INCEPTION):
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


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn a user's mistake into a short message."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated")  # DeepSpeed's calls
    try:
        commands.main(arguments, "t2i-dist", standalone_mode=False)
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
    finally:
        gc.freeze()  # or the exit spends half a second walking torch's objects
