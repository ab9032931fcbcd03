"""How the work is laid out on this hardware: the settings that were `auto`, decided."""

import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from t2i_dist.config import Config
from t2i_dist.data.batch import Batch
from t2i_dist.methods.base import Method
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World, part

CPU_ACTIVATIONS = 256 << 20  # bytes; larger micro-batches only fall out of the caches
GPU_ACTIVATIONS = 0.4  # of its memory
# Compiling takes a minute or more. It pays when a rank has this many bytes of activations ahead.
WORTH_COMPILING = {"cpu": 3e12, "cuda": 2e13}
# On a GPU it also saves about a millisecond a step, in kernels that are too small to fill it.
STEPS_WORTH_COMPILING = 60_000
STEPS_WORTH_CAPTURING = 200  # capturing and checking cost about as much as this many steps save
FEWEST_AT_ONCE = 16  # samples; a smaller micro-batch costs more than recomputing does
TINY_SHARE = 128 * 28**2  # pixels a step, under which a GPU only waits for its host


@dataclass(frozen=True)
class Plan:
    stage: int
    bf16: bool
    compile: bool
    graph: bool  # steps are replayed as CUDA graphs
    recompute: bool  # activations are made again in the backward pass
    parts: list[range]  # this rank's rows of the global batch, a range for each micro-batch
    weights: list[float]  # of each part's mean loss, given that DeepSpeed averages over ranks

    @property
    def rows(self) -> range:
        return range(self.parts[0].start, self.parts[-1].stop)

    def describe(self, world: World) -> str:
        return (
            f"{world.size} {world.device.type.upper()} rank{'s' * (world.size > 1)}, "
            f"ZeRO stage {self.stage}, {'bf16' if self.bf16 else 'fp32'}"
            + ", compiled" * self.compile
            + ", as a CUDA graph" * self.graph
            + ", recomputing activations" * self.recompute
            + f", {len(self.parts)} micro-batches a step" * (len(self.parts) > 1)
        )


def activation_bytes(method: Method, probe: Batch) -> float:
    """What the hungriest phase keeps for its backward pass, for each sample, in fp32."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in method.state_dict().values()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    most = 0
    for phase in method.phases:
        network = method.get_submodule(phase.network).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            phase.loss(probe)
        network.requires_grad_(False)
        most = max(most, sum(kept.values()))
        kept.clear()
    return most / len(probe.images)


def _can_compile() -> bool:
    header = Path(sysconfig.get_path("include"), "Python.h")
    return bool(shutil.which(os.environ.get("CXX", "g++"))) and header.is_file()


def _compiles(config: Config, world: World, stage: int, bf16: bool, bytes_a_sample: float) -> bool:
    wanted, steps, gpu = config.engine.compile, config.train.steps, world.device.type == "cuda"
    if wanted == "auto":
        work = bytes_a_sample * config.train.batch_size * steps / world.size
        long = work > WORTH_COMPILING[world.device.type] or (gpu and steps >= STEPS_WORTH_COMPILING)
        # Stage 3 breaks the graph. In fp32 a CPU has no casts to fuse, and compiled code is slower.
        wanted = long and stage < 3 and (bf16 or gpu)
    able = all(world.gather(_can_compile()))
    if config.engine.compile is True and not able:
        world.say("There is no C++ compiler, or no Python.h, so the networks run uncompiled.")
    return all(world.gather(wanted)) and able


def _captures(config: Config, world: World, stage: int) -> bool:
    """DeepSpeed waits for the device within a step of stage 3, which no graph can hold."""
    able = world.device.type == "cuda" and stage < 3
    if config.engine.graph is True and not able:
        world.say("CUDA graphs need a GPU and a ZeRO stage under 3, so steps run without them.")
    if config.engine.graph == "auto":
        return able and config.train.steps >= STEPS_WORTH_CAPTURING
    return able and config.engine.graph


def _room(device: torch.device) -> float:
    if device.type == "cuda":
        return GPU_ACTIVATIONS * torch.cuda.get_device_properties(device).total_memory
    return CPU_ACTIVATIONS


def _recomputes(config: Config, world: World, bytes_a_sample: float) -> bool:
    if config.engine.recompute != "auto":
        return config.engine.recompute
    wanted = FEWEST_AT_ONCE if config.train.micro_batch == "auto" else config.train.micro_batch
    needed = bytes_a_sample * min(wanted, config.train.batch_size / world.size)
    return any(world.gather(world.device.type == "cuda" and needed > _room(world.device)))


def for_method(config: Config, world: World, method: Method, probe: Batch) -> Plan:
    """It also sets `recompute` in the modules that have it."""
    bytes_a_sample = activation_bytes(method, probe)
    able = [module for module in method.modules() if hasattr(module, "recompute")]
    if not (able and _recomputes(config, world, bytes_a_sample)):
        return make(config, world, bytes_a_sample)
    for module in able:
        module.recompute = True  # type: ignore[assignment]
    kept = activation_bytes(method, probe) + bytes_a_sample / 8  # and the block at work
    return make(config, world, bytes_a_sample, kept)


def make(config: Config, world: World, bytes_a_sample: float, kept: float | None = None) -> Plan:
    """`kept` are those of the bytes that stay, if the others are recomputed."""
    device, batch = world.device, config.train.batch_size
    stage = config.engine.zero_stage
    if stage == "auto":
        stage = 0 if world.size == 1 else 1
    bf16 = all(world.gather(hardware.uses_bf16(config.engine.precision, device)))
    micro_batch = config.train.micro_batch
    if micro_batch == "auto":
        size = (kept or bytes_a_sample) / (1 + (bf16 and device.type == "cpu"))
        micro_batch = max(2, int(_room(device) / size))
    # Every rank takes as many micro-steps as the others, and none is empty.
    count = min(-(-batch // (world.size * micro_batch)), batch // world.size)
    count = max(world.gather(count))
    parts = [part(batch, world.rank * count + n, world.size * count) for n in range(count)]
    compiles = _compiles(config, world, stage, bf16, bytes_a_sample)
    weights = [len(rows) * world.size / batch for rows in parts]
    graph = _captures(config, world, stage)
    return Plan(stage, bf16, compiles, graph, kept is not None, parts, weights)


def advice(config: Config, world: World, pixels: int) -> str | None:
    share = config.train.batch_size // world.size
    if world.device.type != "cuda" or share * pixels >= TINY_SHARE:
        return None
    return (
        f"Each GPU gets only {share} small images a step, and will mostly wait. "
        "The recipes diffusion-a100 and dcgan-a100 are sized for a node of 8 GPUs."
    )
