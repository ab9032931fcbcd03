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


# `t2i-dist recipes NAME` shows the comment beside or above each field as its meaning.
class Run(Section):
    dir: Name  # the run's folder
    seed: Annotated[int, Field(ge=0)] = 0  # of the first weights, the data's order and the noise


class Data(Section):
    dir: Name = DEFAULT_DATA  # a set that `prepare` has made
    stream: Auto | bool = "auto"  # read from the disk; auto keeps a small set in memory
    workers: Auto | Annotated[int, Field(ge=1, le=256)] = "auto"  # threads that read when streaming
    flip: bool = False  # mirror half of the images
    bare_labels: Share = 0.25  # in a set with only labels, the share of captions that are just one
    caption_dropout: Share = 0.0  # the share of captions that are left empty, for guidance


class Train(Section):
    steps: Count  # of the optimizer
    # in place of train.steps: the first start times a few steps, and takes as many as fit
    minutes: Annotated[float, Field(gt=0, le=10**6)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=2**20)]  # images a step, over all ranks
    micro_batch: Auto | Count = "auto"  # the most images that a rank runs at once, to save memory


class Optim(Section):
    lr: Annotated[float, Field(gt=0)]  # AdamW's learning rate
    muon_lr: Weight = 0.0  # Muon's learning rate, for hidden layers; 0 leaves them to AdamW
    # AdamW's two betas; the first is also Muon's momentum
    betas: Annotated[tuple[Beta, Beta], Listed] = (0.9, 0.99)
    weight_decay: Weight = 0.0  # decoupled weight decay
    clip: Weight = 0.0  # the largest gradient norm; 0 for no clipping
    warmup: Whole = 0  # steps over which the learning rates rise from 0
    decay: Share = 0.0  # the share of the run, at its end, over which they fall to 0
    ema: Share = 0.0  # the share of the steps so far that the weights' average spans; 0 for none


class Engine(Section):
    # DeepSpeed's ZeRO stage, from 0 to 3; auto is 0 on one rank, and 1 on several
    zero_stage: Auto | Annotated[int, Field(ge=0, le=3)] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"  # bf16 or fp32; auto is bf16 where fast
    compile: Auto | bool = "auto"  # use torch.compile; auto does so for long runs
    graph: Auto | bool = "auto"  # replay each step as a CUDA graph; auto does so where it can
    recompute: Auto | bool = "auto"  # activation checkpointing; auto does so if memory is short
    timeout: Annotated[float, Field(gt=0)] = 1800.0  # seconds without progress that end the job


class Checkpoint(Section):
    every: Count = 1000  # steps between checkpoints
    minutes: Annotated[float, Field(gt=0)] = 10.0  # the longest time between them
    keep: Count = 3  # how many of the newest stay


class Log(Section):
    every: Count = 25  # steps between updates of the progress bar and TensorBoard
    held_out_every: Count = 250  # steps between measurements of the held-out (validation) loss
    samples_every: Whole = 1000  # steps between preview sheets; 0 for none
    # a file of your own prompts for the previews, one a line; without it they show the set's
    prompts: Annotated[str, Field(pattern=r"^[^\x00]*$")] = ""


class Evaluate(Section):
    every: Whole = 0  # steps between scorings during training; 0 for none
    count: Annotated[int, Field(ge=10, le=10**6)] = 2000  # images that each scoring draws
    metrics: Annotated[tuple[Metric, ...], Listed] = ()  # such as fid,kid; by default, quick ones


class Sampling(Section):
    steps: Annotated[int, Field(ge=1, le=MAX_SAMPLING_STEPS)] = 1  # of a diffusion model's sampler
    guidance: Annotated[float, Field(ge=0, le=100)] = 1.0  # classifier-free guidance; 1 is none
    # the times between which guidance acts, from 0 (clean) to 1 (pure noise)
    guided_times: Annotated[tuple[Share, Share], Listed] = (0.0, 1.0)
    # how far each step moves away from the weak network's guess, with model.weak_every; 0 is none
    autoguidance: Annotated[float, Field(ge=0, le=100)] = 0.0
    temperature: Annotated[float, Field(gt=0, le=2)] = 1.0  # scales the noise that it starts from
    solver: Literal["adams", "euler"] = "adams"  # adams (multistep) or euler
    # a transformer's width,height in pixels; by default the set's
    size: Annotated[tuple[Side, Side], Listed] | None = None
    # the strength of a `guide` model's correction; 0 is none
    discriminator_guidance: Annotated[float, Field(ge=0, le=100)] = 0.0


class Config(Section):
    recipe: Name  # its name, for messages and the default run.dir
    origin: Name | None = None  # the shipped recipe that this one is, or builds on
    # digits or pictures, for diffusion and dcgan; auto measures the set
    preset: Literal["auto", "digits", "pictures"] = "auto"
    method: Name  # the way of training, which has the networks and their losses
    teacher: Name | None = None  # the run that distill, guide or latent diffusion builds on
    start_from: Name | None = None  # a run or a checkpoint to fine-tune from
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


def section_of(schema: type[Section], name: object) -> type[Section] | None:
    field = schema.model_fields.get(str(name))
    inner = field and field.annotation
    return inner if isinstance(inner, type) and issubclass(inner, Section) else None


def keys(schema: type[Section], prefix: str = "") -> Iterator[str]:
    for name in schema.model_fields:
        inner = section_of(schema, name)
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
            section = section_of(section, name)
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
