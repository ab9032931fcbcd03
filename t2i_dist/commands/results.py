"""The commands that use a trained model: `sample`, `evaluate` and `report`."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import click

from t2i_dist import api
from t2i_dist.commands.options import COUNT, FILE, FOLDER, PATH, parse_sides

seed_option = click.option("--seed", type=int, default=0, show_default=True)
precision_option = click.option(
    "--precision", type=click.Choice(["auto", "bf16", "fp32"]), default="auto", show_default=True
)
data_option = click.option("--data", type=PATH, help="A prepared set.  [default: the run's own]")
metrics_option = click.option(
    "--metrics", default="", metavar="A,B",
    help="Of accuracy, match, novelty, is, fid, kid, precision, recall and clip.",
)  # fmt: skip


SAMPLER = {
    "steps": (int, "Sampling steps."),
    "guidance": (float, "Classifier-free guidance; 1 is none."),
    "autoguidance": (float, "Guidance away from the model's weak network; 0 is none."),
    "discriminator_guidance": (float, "For a `guide` model; 0 is none."),
}


class Several(click.ParamType[list[float]]):
    """Numbers, with commas between them."""

    name = "a,b,..."

    def __init__(self, kind: type) -> None:
        self.each: click.ParamType[Any] = click.INT if kind is int else click.FLOAT

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[float]:
        return [self.each.convert(word, param, ctx) for word in str(value).split(",")]


def sampler_options(several: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def add(command: Callable[..., None]) -> Callable[..., None]:
        for name, (kind, text) in reversed(SAMPLER.items()):
            command = click.option(
                "--" + name.replace("_", "-"),
                type=Several(kind) if several else kind,
                multiple=several,
                help=f"{text}  [default: the recipe's]",
            )(command)
        return command

    return add


@click.command()
@click.argument("run", type=PATH)
@click.option("--prompt", "-p", "prompts", multiple=True, help="May be given several times.")
@click.option("--prompts", "prompt_file", type=PATH, help="A file of prompts, one a line.")
@click.option("--count", type=COUNT, default=1, show_default=True, help="Images for each prompt.")
@seed_option
@click.option("--negative", "--negative-prompt", default="", help="What to steer away from.")
@click.option(
    "--size", type=parse_sides, metavar="N|WxH", help="For a transformer.  [default: the set's]"
)
@click.option("--image", type=PATH, help="A picture to vary (img2img).")
@click.option("--strength", type=float, help="0 keeps all of --image, 1 nothing.  [default: 0.6]")
@click.option("--to-prompt", help="Interpolate to this prompt, as a strip.")
@click.option("--to-seed", type=int, help="Interpolate to this seed, as a strip.")
@click.option("--frames", type=int, help="Images in each strip.  [default: 9]")
@sampler_options(several=False)
@precision_option
@click.option("--out", type=FOLDER, required=True, help="The folder for the images.")
def sample(
    run: Path,
    prompts: tuple[str, ...],
    prompt_file: Path | None,
    count: int,
    seed: int,
    negative: str,
    size: tuple[int, int] | None,
    image: Path | None,
    strength: float | None,
    to_prompt: str | None,
    to_seed: int | None,
    frames: int | None,
    precision: str,
    out: Path,
    **sampler: float | None,
) -> None:
    """Make images from prompts. RUN is a run's folder, its model file, or a checkpoint."""
    if not prompts and not prompt_file:
        raise click.UsageError("Give a --prompt, or a file of --prompts.")
    from t2i_dist.inference import sampling, walks
    from t2i_dist.inference.pipeline import Pipeline
    from t2i_dist.runtime import hardware

    hardware.tune()
    listed = [*prompts, *(sampling.read_prompts(prompt_file) if prompt_file else ())]
    walk = None
    if (to_prompt, to_seed, frames) != (None, None, None):
        walk = walks.Walk(to_prompt, to_seed, walks.FRAMES if frames is None else frames)
    pipeline = Pipeline.load(run, None, precision)
    settings = pipeline.sampling({**sampler, "size": size and size[::-1]}, negative)
    source = pipeline.source(image, strength, settings)
    grid = sampling.write_samples(
        pipeline, listed, count, seed, settings, negative, out, source, walk
    )
    total = len(listed) * count * (walk.frames if walk else 1)
    print(f"Wrote {total:,} image{'s' * (total > 1)} to {out / 'images'}, and a grid: {grid}")


@click.command()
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
@click.option("--checkpoints", is_flag=True, help="Score each of the run's checkpoints.")
@sampler_options(several=True)
@precision_option
@click.option("--json", "out", type=FILE, help="Also write the scores to this file.")
def evaluate(target: Path, checkpoints: bool, out: Path | None, **options: Any) -> None:
    """Score a run, a checkpoint or a folder of images, by all the metrics that apply.

    Several values, as in --guidance 1,2,4, are each scored.
    """
    from t2i_dist.runtime import world

    given: dict[str, Any] = {name: list(chain(*options.pop(name))) for name in SAMPLER}
    with world.join():
        if checkpoints or any(len(values) > 1 for values in given.values()):
            api.evaluate_many(target, checkpoints=checkpoints, json=out, **given, **options)
        else:
            api.evaluate(target, json=out, **{k: v[0] for k, v in given.items() if v}, **options)


@click.command()
@click.argument("runs", type=PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--out", type=FILE, required=True, help="The HTML file to write.")
@data_option
@click.option("--count", type=click.IntRange(2, 10**6), help="Images to score.  [default: 2000]")
@metrics_option
def report(
    runs: tuple[Path, ...], out: Path, data: Path | None, count: int | None, metrics: str
) -> None:
    """Compare runs or checkpoints on one page, with its table as CSV and LaTeX beside it.

    It shows the scores that `evaluate` left in each run, and computes quick ones that it lacks.
    """
    from t2i_dist.runtime import hardware

    hardware.tune()
    api.report(runs, out, data=data, count=count, metrics=metrics)
