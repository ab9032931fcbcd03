"""`prepare`, `train` and `evaluate` as functions. The commands of those names call them.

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
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from t2i_dist.errors import Stopped, UserError

if TYPE_CHECKING:
    from t2i_dist.config import Config
    from t2i_dist.data.images import Fit
    from t2i_dist.data.pairs import Pair
    from t2i_dist.data.readers import Lines
    from t2i_dist.evaluation.evaluator import Score
    from t2i_dist.training.forecast import Forecast

__all__ = [
    "PreparedSet",
    "Stopped",
    "TrainedRun",
    "UserError",
    "dry_run",
    "evaluate",
    "prepare",
    "train",
]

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
            classes=None if classes is None else Path(classes),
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


def _resolve(
    recipe: Place,
    settings: Settings,
    data: Place | None,
    out: Place | None,
    start_from: Place | None,
) -> Config:
    from t2i_dist.runs import recipes

    given = recipes.by_key(settings)
    for key, place in {"data.dir": data, "run.dir": out, "start_from": start_from}.items():
        if place is not None:
            if key in given:
                raise UserError(f"{key} is given twice: in the settings, and as an argument.")
            given[key] = os.fspath(place)
    return recipes.resolve(os.fspath(recipe), given)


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
    from t2i_dist.training import job

    with process.borrow() as ranks, ExitStack() as stack:
        with ranks.together():
            config = _resolve(recipe, settings, data, out, start_from)
        if world.joined() or ranks.size > 1:  # it kills the process, which a notebook must outlive
            stack.enter_context(watchdog.watch(config.engine.timeout, ranks.rank, ranks.store))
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
            config = _resolve(recipe, settings, data, out, start_from)
        return forecast.make(config, ranks)


def evaluate(
    target: Place,
    *,
    data: Place | None = None,
    count: int | None = None,
    metrics: str | Sequence[str] = (),
    seed: int = 0,
    inception: Place = "timm",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    steps: int | None = None,
    guidance: float | None = None,
    discriminator_guidance: float | None = None,
) -> dict[str, Score]:
    """Score a run, or a folder of images, by the `metrics`, or else by all that apply.

    A score has its `mean`, and under `real` what real images get. The options are those of
    `t2i-dist evaluate`.
    """
    from t2i_dist import config
    from t2i_dist.evaluation import evaluator, job
    from t2i_dist.runtime import process

    sampler = {
        "steps": steps,
        "guidance": guidance,
        "discriminator_guidance": discriminator_guidance,
    }
    with process.borrow() as ranks:
        with ranks.together():
            chosen = config.parse_metrics(
                metrics if isinstance(metrics, str) else ",".join(metrics)
            )
        options = evaluator.Options(chosen, os.fspath(inception), precision)
        folder = None if data is None else Path(data)
        return job.score(job.Request(Path(target), folder, count, seed, options, sampler), ranks)
