"""Large transformers on the null GPU, as one rank of many: memory, syncs and recompiles.

The pictures are made up. They are 256 pixels at a patch of 16, which gives as many tokens as the
latents of `transformer-256` do, and their captions are as long as CLIP allows.
"""

import argparse
import ctypes
import os
import shutil
import sys
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.launches import on_null_gpu
from benchmarks.tars import write_tars
from benchmarks.timing import RUNS, command
from benchmarks.trainers import fresh_trainer
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World

ROOT, STEPS = RUNS / "one-of-many", 4
MODELS = {
    "transformer-256": [],
    "billion": ["model.width=1536", "model.depth=22", "engine.zero_stage=3"],
}


class Alone(World):
    """The other ranks agree with all that this one says."""

    def gather[T](self, value: T) -> list[T]:
        return [value] * self.size


def measure(model: str, ranks: int, settings: list[str]) -> str:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), DS_ACCELERATOR="cuda")
    hardware.tune()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    syncs = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "null_syncs")
    # It compares numbers that it reads back from the device.
    mock.patch("deepspeed.runtime.zero.utils.assert_ints_same_as_other_ranks").start()
    for name, module in list(sys.modules.items()):
        if name.startswith("deepspeed") and "assert_ints_same_as_other_ranks" in vars(module):
            module.assert_ints_same_as_other_ranks = lambda _: None
    world = Alone(torch.device("cuda", 0), 0, ranks)
    settings = [f"data.dir={ROOT / 'set'}", "train.steps=200000", *MODELS[model], *settings]
    with fresh_trainer("transformer-256", world, *settings) as trainer:
        for step in range(1, STEPS + 1):
            before = syncs.value
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                trainer.step(step, trainer.loader.feed(step, trainer.plan.rows), 0.1)
        weights = sum(shape.numel() for shape in trainer.engines[0].shapes.values())
        return (
            f"| {weights / 1e9:.2f} billion | {trainer.plan.describe(world)} "
            f"| {torch.cuda.max_memory_allocated() / 1e9:.1f} "
            f"| {torch.cuda.max_memory_reserved() / 1e9:.1f} | {syncs.value - before} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="such as engine.compile=false")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    options = parser.parse_args()
    if "NULLGPU_COUNT" in os.environ:
        print(measure(options.models[0], options.ranks[0], options.settings), flush=True)
        os._exit(0)  # NCCL would wait for the other ranks
    if not (ROOT / "set").exists():
        shutil.rmtree(ROOT, ignore_errors=True)
        source, caption = write_tars(ROOT / "source", 256, 40), "word " * 80
        command("prepare", source, "--out", ROOT / "set", "--size", 256, "--caption", caption)
    print("| Weights | Plan | Peak GB: in use | reserved | Syncs a step |\n|---|---|---|---|---|")
    for model in options.models:
        for ranks in options.ranks:
            words = *options.settings, "--models", model, "--ranks", str(ranks)
            on_null_gpu(1, "-m", "benchmarks.one_of_many", *words)
