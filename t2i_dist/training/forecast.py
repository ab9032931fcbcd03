"""`train --dry-run`: a start's checks, and the memory and time to expect. It leaves no file."""

import math
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from t2i_dist.config import Config
from t2i_dist.data.batch import Batch
from t2i_dist.inference import diffusers_folder
from t2i_dist.methods.base import Method
from t2i_dist.runs import catalogue, model_file
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World
from t2i_dist.training import plan, preflight, run_folder, setup, timing
from t2i_dist.training.inputs import Inputs, lacks_default_data, prepare_default
from t2i_dist.training.plan import Plan
from t2i_dist.training.trainer import PROBE_SAMPLES, build

LONGEST_TIMED_STEP = 3.0  # seconds; a slower one is worked out from a forward pass
TIMED_SECONDS = 2.0
PASSES_A_STEP = 3  # the backward pass costs two forward ones
# In fp32, for each weight, by the ZeRO stage from which it is sharded: two moments and the EMA,
# the gradient, and the weight itself.
BYTES_A_WEIGHT = {1: 12, 2: 4, 3: 4}


@dataclass(frozen=True)
class Forecast:
    config: Config  # with every default filled in
    weights: int  # that are trained
    model_weights: int  # in the model file, with a teacher's
    first_step: int  # above 1 if the run resumes, and past the last if it has finished
    layout: str  # the ranks, the ZeRO stage, the precision and the micro-batches
    memory: int  # bytes on each rank
    device_memory: int  # bytes that each rank has
    seconds: float | None  # for the steps that are left. None if the run does not fit
    measured: bool  # from real steps; or else worked out
    export_problem: str | None  # why `export --format diffusers` would refuse the run

    def __str__(self) -> str:
        config, left = self.config, self.config.train.steps + 1 - self.first_step
        steps = f"{left:,} steps of {config.train.batch_size:,} images"
        if not left:
            duration = "none, as the run has finished"
        elif self.seconds is None:
            duration = "unknown, as the run does not fit here"
        else:
            basis = "timed steps" if self.measured else "a forward pass, so roughly"
            duration = f"about {timing.spoken(self.seconds)} for {steps}, going by {basis}"
            duration += f". It resumes at step {self.first_step:,}" * (self.first_step > 1)
        memory = (
            f"{'about' if self.measured else 'roughly'} {self.memory / 2**30:,.1f} GiB a rank, "
            f"of {self.device_memory / 2**30:,.1f} GiB"
        )
        if self.memory > self.device_memory:
            memory += ". It would run out of memory: use more ranks and a higher engine.zero_stage"
        export = f"no, as {self.export_problem}." if self.export_problem else "yes."
        return (
            f"{run_folder.to_yaml(config)}\n"
            f"Layout:  {self.layout}.\n"
            f"Weights: {self.weights:,} are trained, and the model file holds "
            f"{self.model_weights:,}.\n"
            f"Memory:  {memory}.\n"
            f"Time:    {duration}.\n"
            f"Export to diffusers: {export}\n"
            "All checks passed, and nothing was written."
        )


def _state_bytes(weights: int, stage: int, ranks: int) -> int:
    shares = (size / (ranks if stage >= first else 1) for first, size in BYTES_A_WEIGHT.items())
    return int(weights * sum(shares))


@torch.no_grad()
def _forward_seconds(method: Method, probe: Batch, chosen: Plan, world: World) -> float:
    """For each sample, through all phases. A first pass loads kernels, and does not count."""
    for _ in range(2):
        began = time.perf_counter()
        with hardware.autocast(world.device, chosen.bf16):
            for phase in method.phases:
                float(sum(phase.loss(probe).values()))
        seconds = time.perf_counter() - began
    return max(world.gather(seconds)) / len(probe.images)


def _work_out(config: Config, inputs: Inputs, world: World) -> tuple[Plan, int, float]:
    """Without an optimizer: the plan, the bytes beside the training state, and a step's seconds."""
    with world.together():
        method = setup.build_method(config, inputs, world.device)
    loader = setup.open_loader(config, inputs, method, world)
    probe = loader.batch(1, range(PROBE_SAMPLES))
    chosen = plan.for_method(config, world, method, probe)
    activations = plan.activation_bytes(method, probe) * len(chosen.parts[0])
    each = _forward_seconds(method, loader.batch(1, chosen.parts[0]), chosen, world)
    return (
        chosen,
        int(activations),
        PASSES_A_STEP * each * math.ceil(config.train.batch_size / world.size),
    )


def _time_steps(config: Config, inputs: Inputs, world: World, first: int) -> tuple[int, float]:
    """The bytes in use, and the mean seconds of a step from the `first` on. Nothing is compiled."""
    plain = config.engine.model_copy(update={"compile": False})
    with closing(
        build(config.model_copy(update={"engine": plain}), inputs, None, world)
    ) as trainer:
        seconds = timing.seconds_a_run(trainer, TIMED_SECONDS, first)
        memory = max(world.gather(hardware.memory_in_use(world.device)))
    return memory, seconds / (config.train.steps + 1 - first)


def _forecast(config: Config, inputs: Inputs, first: int, world: World) -> Forecast:
    with torch.device("meta"):
        outline = inputs.spec.build()
    weights = catalogue.trained_weights(outline)
    stored = model_file.exported(outline, dict(outline.named_parameters())).values()
    room = hardware.total_memory(world.device)
    chosen, each, measured = plan.make(config, world, 1), None, False
    memory = _state_bytes(weights, chosen.stage, world.size)
    if all(world.gather(memory <= room)):
        memory += hardware.memory_in_use(world.device)
        chosen, activations, each = _work_out(config, inputs, world)
        memory = max(world.gather(memory + activations))
    fits = all(world.gather(memory <= room))
    if fits and each and each <= LONGEST_TIMED_STEP and first <= config.train.steps:
        (memory, each), measured = _time_steps(config, inputs, world, first), True
    if each and config.train.minutes and first == 1:
        config = timing.with_steps_of(config, each)
    return Forecast(
        config=config,
        weights=weights,
        model_weights=sum(tensor.numel() for tensor in stored),
        first_step=first,
        layout=chosen.describe(world),
        memory=memory,
        device_memory=room,
        seconds=each * (config.train.steps + 1 - first) if each and fits else None,
        measured=measured,
        export_problem=diffusers_folder.obstacle(inputs.spec),
    )


def make(recipe: str, given: dict[str, object], world: World) -> Forecast:
    """A collective."""
    config = preflight.check_first(recipe, given, world)
    with ExitStack() as stack:
        used = config
        if world.first(lambda: lacks_default_data(config)):

            def prepare_aside() -> str:
                scratch = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix=".mnist-", dir=".")
                )
                prepare_default(Path(scratch, "set"))
                return str(Path(scratch, "set"))

            world.say(f"`train` would first prepare {config.data.dir}. This uses a temporary copy.")
            aside = {"data.dir": world.first(prepare_aside)}
            used = preflight.check_first(recipe, given | aside, world)
        with world.together():
            inputs = replace(preflight.check(used, world.size), rehearsal=True)
        start = preflight.peek_at_start(used, inputs, world)
        done = used.train.steps if start.is_finished(used) else start.step
        found = _forecast(used, inputs, done + 1, world)
    data = found.config.data.model_copy(update={"dir": config.data.dir})
    return replace(found, config=found.config.model_copy(update={"data": data}))
