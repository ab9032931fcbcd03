"""The settings of a run: their types, ranges and defaults."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from t2i_dist.errors import UserError

Metric = Literal["accuracy", "match", "novelty", "is", "fid", "kid", "precision", "recall", "clip"]
METRICS: tuple[Metric, ...] = get_args(Metric)
DEFAULT_DATA = "data/mnist"
MAX_SAMPLING_STEPS = 10_000


def _split(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.strip("[]()").split(",") if item.strip()]


Listed = BeforeValidator(_split)
"""Lets a command line give a list as `32,64` or `[32,64]`."""
Auto = Literal["auto"]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=1, le=10**9)]
Whole = Annotated[int, Field(ge=0, le=10**9)]
Width = Annotated[int, Field(ge=4, le=8192, multiple_of=4)]
Side = Annotated[int, Field(ge=8, le=4096)]
Depth = Annotated[int, Field(ge=0, le=64)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Run(Section):
    dir: Name
    seed: Annotated[int, Field(ge=0)] = 0


class Data(Section):
    dir: Name = DEFAULT_DATA
    stream: Auto | bool = "auto"
    workers: Auto | Annotated[int, Field(ge=1, le=256)] = "auto"
    flip: bool = False
    bare_labels: Share = 0.25
    caption_dropout: Share = 0.0


class Train(Section):
    steps: Count
    minutes: Annotated[float, Field(gt=0, le=10**6)] | None = None  # settles `steps`
    batch_size: Annotated[int, Field(ge=1, le=2**20)]
    micro_batch: Auto | Count = "auto"


class Optim(Section):
    lr: Annotated[float, Field(gt=0)]
    muon_lr: Weight = 0.0
    betas: Annotated[tuple[Beta, Beta], Listed] = (0.9, 0.99)
    weight_decay: Weight = 0.0
    clip: Weight = 0.0
    warmup: Whole = 0
    decay: Share = 0.0
    ema: Share = 0.0


class Engine(Section):
    zero_stage: Auto | Annotated[int, Field(ge=0, le=3)] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: Auto | bool = "auto"
    graph: Auto | bool = "auto"
    recompute: Auto | bool = "auto"  # activation checkpointing
    timeout: Annotated[float, Field(gt=0)] = 1800.0  # seconds without progress on a rank


class Checkpoint(Section):
    every: Count = 1000
    minutes: Annotated[float, Field(gt=0)] = 10.0
    keep: Count = 3


class Log(Section):
    every: Count = 25
    held_out_every: Count = 250
    samples_every: Whole = 1000


class Evaluate(Section):
    every: Whole = 0
    count: Annotated[int, Field(ge=10, le=10**6)] = 2000
    metrics: Annotated[tuple[Metric, ...], Listed] = ()


class Sampling(Section):
    steps: Annotated[int, Field(ge=1, le=MAX_SAMPLING_STEPS)] = 1
    guidance: Annotated[float, Field(ge=0, le=100)] = 1.0
    guided_times: Annotated[tuple[Share, Share], Listed] = (0.0, 1.0)
    temperature: Annotated[float, Field(gt=0, le=2)] = 1.0
    solver: Literal["adams", "euler"] = "adams"
    size: Annotated[tuple[Side, Side], Listed] | None = None  # width and height; None is the set's
    discriminator_guidance: Annotated[float, Field(ge=0, le=100)] = 0.0


class Config(Section):
    recipe: Name
    origin: Name | None = None  # the shipped recipe that `recipe` is, or builds on
    preset: Literal["auto", "digits", "pictures"] = "auto"  # see runs/presets.py
    method: Name
    teacher: Name | None = None
    start_from: Name | None = None
    run: Run
    data: Data = Data()
    model: dict[str, Any] = Field(default_factory=dict)  # the method has the schema
    train: Train
    optim: Optim
    engine: Engine = Engine()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    evaluate: Evaluate = Evaluate()
    sample: Sampling = Sampling()


def _section(schema: type[Section], name: object) -> type[Section] | None:
    field = schema.model_fields.get(str(name))
    inner = field and field.annotation
    return inner if isinstance(inner, type) and issubclass(inner, Section) else None


def keys(schema: type[Section], prefix: str = "") -> Iterator[str]:
    for name in schema.model_fields:
        inner = _section(schema, name)
        yield from keys(inner, f"{prefix}{name}.") if inner else [prefix + name]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat.update(flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value})
    return flat


def suggest(word: str, known: list[str]) -> str:
    """A hint for a mistyped name, which may also be a key without its section."""
    word = word.lower()
    near = difflib.get_close_matches(word, known, 1, 0.8)
    near = near or [name for name in known if name.split(".")[-1] == word.split(".")[-1]]
    near = near or difflib.get_close_matches(word, known, 1, 0.5)
    return f"Did you mean {near[0]}?" if near else f"The choices are {', '.join(known)}."


def validate[S: Section](schema: type[S], values: object, prefix: str = "") -> S:
    """Text becomes a number or a truth value only where the field has that type."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    first = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    path: list[str] = []
    section: type[Section] | None = schema
    for name in first["loc"]:  # past the last field, it names a list's item or a union's arm
        if section:
            path.append(str(name))
            section = _section(section, name)
    key = prefix + ".".join(path)
    if first["type"] == "extra_forbidden":
        key = next(iter(flatten({key: first["input"]})), key)
        raise UserError(f"There is no setting {key}. {suggest(key, list(keys(schema, prefix)))}")
    if first["type"] == "missing" and len(first["loc"]) == len(path):
        raise UserError(f"The setting {key} is missing. Set it, or name a `base` recipe.")
    reasons = [
        p["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
        for p in problems
        if p["loc"][: len(path)] == first["loc"][: len(path)]
    ]
    reason = ", or ".join(dict.fromkeys(text.split(", unable")[0] for text in reasons))
    subject = f"{key}={first['input']} is not valid" if path else f"{prefix}* is not valid"
    raise UserError(f"{subject}: {reason}.")


def parse_metrics(text: str) -> tuple[Metric, ...]:
    return validate(Evaluate, {"metrics": text.lower()}).metrics
