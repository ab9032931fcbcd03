"""`prepare`, `train`, `evaluate`, `report` and `export` as functions, which the commands call.

A mistake raises `UserError`. A call leaves the process as it found it, so a script or a notebook
can make any number of them. Under torchrun, every rank makes the same calls. See docs/python.md.

Each function imports what it needs when it is called, so that no command pays for another's.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from t2i_dist.errors import Stopped, UserError

if TYPE_CHECKING:
    from t2i_dist.config import Config, Metric
    from t2i_dist.data.images import Fit
    from t2i_dist.data.pairs import Pair
    from t2i_dist.data.readers import Lines
    from t2i_dist.evaluation.evaluator import Score
    from t2i_dist.evaluation.job import Sweep
    from t2i_dist.evaluation.kept import Evaluation
    from t2i_dist.training.forecast import Forecast

__all__ = [
    "PreparedSet",
    "Stopped",
    "TrainedRun",
    "UserError",
    "dry_run",
    "evaluate",
    "evaluate_many",
    "export",
    "prepare",
    "report",
    "train",
]

SAMPLER = ("steps", "guidance", "autoguidance", "discriminator_guidance")

type Place = str | os.PathLike[str]
type Settings = Mapping[str, object] | Sequence[str]
"""Values by dotted key or in nested sections, or else words of `key=value`."""


@dataclass(frozen=True)
class _Folder:
    """It can be given wherever its path can."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class PreparedSet(_Folder):
    train_images: int
    test_images: int
    size: tuple[int, int]  # width and height
    channels: int
    classes: tuple[str, ...]
    contact_sheet: Path


@dataclass(frozen=True)
class TrainedRun(_Folder):
    config: Config  # with every default filled in
    model: Path
    samples: Path | None  # the last step's preview grid

    def __repr__(self) -> str:
        return f"TrainedRun({str(self.folder)!r})"

    @cached_property
    def curves(self) -> dict[str, dict[int, float]]:
        """All that TensorBoard shows, such as `loss/flow`, as values by step."""
        from t2i_dist.report.findings import read_curves

        return read_curves(self.folder)

    @property
    def held_out_loss(self) -> float | None:
        """At the last step. A GAN has none, and nor has a set without test images."""
        return self.curves.get("held_out/loss", {}).get(self.config.train.steps)


def prepare(
    source: Place | Iterable[Pair],
    out: Place,
    *,
    size: int | tuple[int, int] | None = None,
    fit: Fit = "auto",
    background: str = "white",
    channels: int | None = None,
    test_share: float | None = None,
    caption: str | None = None,
    lines: Lines | None = None,
    classes: Place | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    label_column: str | None = None,
    text: Place = "clip",
    features: Literal["store", "live"] = "store",
    autoencoder: Place | None = None,
    in_place: bool = False,
) -> PreparedSet:
    """Turn captioned images into a set to train on. The same call again returns that set.

    `source` is a folder, an archive, a table, "mnist" or "cifar10", or any iterable of
    (image, caption). `size` is a side, or the width and the height. The other options are those of
    `t2i-dist prepare`.
    """
    from t2i_dist.data import summary
    from t2i_dist.data.options import Options, sides_of
    from t2i_dist.data.prepared import Prepared
    from t2i_dist.runs import preparing
    from t2i_dist.runtime import process

    def options() -> Options:
        return Options(
            size=None if size is None else sides_of(size),
            fit=fit,
            background=background,
            channels=channels,
            test_share=test_share,
            caption=caption,
            lines=lines,
            classes=_path(classes),
            image_column=image_column,
            caption_column=caption_column,
            label_column=label_column,
            text=os.fspath(text),
            features=features,
            in_place=in_place,
        )

    folder, codec = Path(out), None if autoencoder is None else os.fspath(autoencoder)
    with process.borrow() as ranks:
        preparing.prepare(source, folder, ranks.first(options), codec, ranks)
    data = Prepared(folder)
    shape, counts = data.shape, (len(data.train), len(data.test))
    sheet = folder / summary.SHEET
    return PreparedSet(folder, *counts, shape.sides[::-1], shape.channels, shape.classes, sheet)


def _given(
    settings: Settings,
    data: Place | None,
    out: Place | None,
    start_from: Place | None,
) -> dict[str, object]:
    from t2i_dist.runs import recipes

    given = recipes.by_key(settings)
    for key, place in {"data.dir": data, "run.dir": out, "start_from": start_from}.items():
        if place is not None:
            if key in given:
                raise UserError(f"{key} is given twice: in the settings, and as an argument.")
            given[key] = os.fspath(place)
    return given


def train(
    recipe: Place = "diffusion",
    settings: Settings = (),
    *,
    data: Place | None = None,
    out: Place | None = None,
    start_from: Place | None = None,
) -> TrainedRun:
    """Train a model. The same call again resumes the run, or returns it if it has finished.

    `recipe` is a name or a YAML file, and `settings` change it, as in `{"train.steps": 500}`.
    `data`, `out` and `start_from` are short for the settings data.dir, run.dir and start_from.
    On Ctrl-C, TERM or USR2, it saves a checkpoint and raises `Stopped`.
    """
    from t2i_dist.runs import layout
    from t2i_dist.runtime import process, watchdog, world
    from t2i_dist.training import inputs, job, preflight

    with process.borrow() as ranks, ExitStack() as stack:
        with ranks.together():
            given = _given(settings, data, out, start_from)
        config = preflight.check_first(os.fspath(recipe), given, ranks)
        if world.joined() or ranks.size > 1:  # it kills the process, which a notebook must outlive
            stack.enter_context(watchdog.watch(config.engine.timeout, ranks.rank, ranks.store))
        if ranks.first(lambda: inputs.lacks_default_data(config)):
            with watchdog.slow():
                ranks.first(inputs.prepare_default)
                config = preflight.check_first(os.fspath(recipe), given, ranks)
        if stops := job.train(config, ranks):
            raise Stopped(stops[0])
        folder = Path(config.run.dir)
        config = ranks.first(lambda: job.settled(config))
    preview = layout.preview(folder, config.train.steps)
    return TrainedRun(folder, config, folder / layout.MODEL, preview if preview.is_file() else None)


def dry_run(
    recipe: Place = "diffusion",
    settings: Settings = (),
    *,
    data: Place | None = None,
    out: Place | None = None,
    start_from: Place | None = None,
) -> Forecast:
    """Check all that `train` would, and say what to expect of it. Nothing is left on the disk."""
    from t2i_dist.runtime import process
    from t2i_dist.training import forecast

    with process.borrow() as ranks:
        with ranks.together():
            given = _given(settings, data, out, start_from)
        return forecast.make(os.fspath(recipe), given, ranks)


class Scoring(TypedDict, total=False):
    """The options of `t2i-dist evaluate`, but for those of the sampler."""

    data: Place | None  # a prepared set; by default the run's own
    count: int | None  # images to score; by default 2,000, or all of a folder's
    metrics: str | Sequence[str]  # by default all that apply
    seed: int
    inception: Place  # "timm", "2015", or a file of that network's weights
    precision: Literal["auto", "bf16", "fp32"]
    json: Place | None  # a file to write the scores to


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _metrics(names: str | Sequence[str]) -> tuple[Metric, ...]:
    from t2i_dist.config import parse_metrics

    return parse_metrics(names if isinstance(names, str) else ",".join(names))


def _count(count: int | None) -> int | None:
    if count is not None and not (isinstance(count, Integral) and 2 <= count <= 10**6):
        raise UserError(f"count is a number of images from 2 to 1,000,000, not {count!r}.")
    return count and int(count)


def _evaluate(
    target: Place, options: Scoring, sampler: Mapping[str, float | None], sweep: Sweep | None
) -> tuple[dict[str, Score], list[Evaluation]]:
    from t2i_dist.evaluation import evaluator, job
    from t2i_dist.runtime import process

    if unknown := options.keys() - Scoring.__optional_keys__:
        raise TypeError(f"evaluate got an unexpected keyword argument {unknown.pop()!r}")
    with process.borrow() as ranks:
        with ranks.together():
            networks = evaluator.Options(
                _metrics(options.get("metrics", ())),
                os.fspath(options.get("inception", "timm")),
                options.get("precision", "auto"),
            )
            data, count = _path(options.get("data")), _count(options.get("count"))
        request = job.Request(Path(target), data, count, options.get("seed", 0), networks, sampler)
        return job.run(request, _path(options.get("json")), ranks, sweep)


def evaluate(
    target: Place,
    *,
    steps: int | None = None,
    guidance: float | None = None,
    autoguidance: float | None = None,
    discriminator_guidance: float | None = None,
    **options: Unpack[Scoring],
) -> dict[str, Score]:
    """Score a run, a checkpoint or a folder of images. Returns the scores by name.

    A score has its `mean`, and under `real` what real images get.
    """
    values = steps, guidance, autoguidance, discriminator_guidance
    sampler = dict(zip(SAMPLER, values, strict=True))
    return _evaluate(target, options, sampler, None)[0]


def evaluate_many(
    run: Place,
    *,
    checkpoints: bool = False,
    steps: Sequence[int] = (),
    guidance: Sequence[float] = (),
    autoguidance: Sequence[float] = (),
    discriminator_guidance: Sequence[float] = (),
    **options: Unpack[Scoring],
) -> list[Evaluation]:
    """Score each combination of these values, and with `checkpoints`, for each checkpoint.

    A result has its `step`, its `sampling` settings and its `scores`.
    """
    from t2i_dist.evaluation.job import Sweep

    listed = map(list, (steps, guidance, autoguidance, discriminator_guidance))
    given = dict(zip(SAMPLER, listed, strict=True))
    fixed = {name: values[0] for name, values in given.items() if len(values) == 1}
    swept = {name: values for name, values in given.items() if len(values) > 1}
    return _evaluate(run, options, fixed, Sweep(checkpoints, swept))[1]


def report(
    runs: Place | Iterable[Place],
    out: Place,
    *,
    data: Place | None = None,
    count: int | None = None,
    metrics: str | Sequence[str] = (),
) -> list[Path]:
    """Compare runs on one HTML page. Returns its path, and those of its table as CSV and LaTeX."""
    from t2i_dist.report import page
    from t2i_dist.runtime import process

    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not folders:
        raise UserError("A report needs at least one run.")
    with process.borrow_alone():
        tables = page.write(folders, Path(out), _path(data), _count(count), _metrics(metrics))
    print(f"Wrote {Path(out)}, and its table as {' and '.join(map(str, tables))}")
    return [Path(out), *tables]


def export(run: Place, out: Place) -> Path:
    """Write a transformer as a folder that diffusers loads, with a model card. Returns it."""
    from t2i_dist.inference import diffusers_folder
    from t2i_dist.report import card
    from t2i_dist.runs import model_file
    from t2i_dist.runtime import process

    run, out = Path(run), Path(out)
    with process.borrow_alone():
        model = model_file.read(run)
        diffusers_folder.check(model, out)
        diffusers_folder.write(model, out, card.render(run, model))
    print(f"Wrote {out}. Its {diffusers_folder.CARD} shows how diffusers loads it.")
    if not card.scores(run, model):
        print(
            f"That card has no scores. For them, run `t2i-dist evaluate {run}`, and export again."
        )
    return out
