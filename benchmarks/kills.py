"""Kill 2-rank runs 50 times with SIGKILL, and check that each ends with the unbroken run's bits.

A checkpoint is saved at every step, so some of the random moments fall inside a save. The victim is
one rank, or both.
"""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import RUNS, prepared_mnist

KILLS_EACH = 25
STEPS = 100
CASES = {"diffusion": 1, "dcgan": 3}  # and the ZeRO stage


def start(recipe: str, folder: Path) -> list[subprocess.Popen]:
    """Two ranks as torchrun would start them, less its own two seconds."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": "1",
    }
    line = [
        *(sys.executable, "-m", "t2i_dist.train", "--config", recipe, f"run.dir={folder}"),
        *(f"data.dir={prepared_mnist()}", "data.stream=true", f"engine.zero_stage={CASES[recipe]}"),
        *(f"train.steps={STEPS}", "checkpoint.every=1", "checkpoint.keep=1", "log.samples_every=0"),
    ]
    return [
        subprocess.Popen(
            line,
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for rank in "01"
    ]


def finish(recipe: str, folder: Path) -> list[bytes]:
    assert [rank.wait() for rank in start(recipe, folder)] == [0, 0]
    paths = [folder / "model.safetensors", *sorted(folder.glob("checkpoints/step-*/rank-*"))]
    return [path.read_bytes() for path in paths]


def kill_once(recipe: str, folder: Path, chance: random.Random) -> tuple[bool, float]:
    """Whether it fell inside a save, and how long the other rank lived on."""
    logs = set(folder.glob("tensorboard/*"))
    ranks = start(recipe, folder)
    while set(folder.glob("tensorboard/*")) == logs:  # a new log means that steps have begun
        assert all(rank.poll() is None for rank in ranks), "the run ended before all its kills"
        time.sleep(0.005)
    time.sleep(chance.uniform(0, 0.6))
    for victim in chance.choice([ranks[:1], ranks[1:], ranks]):
        victim.kill()
    struck, in_save = time.perf_counter(), any(folder.rglob(".*.draft"))
    assert all(rank.wait(60) for rank in ranks)
    return in_save, time.perf_counter() - struck


if __name__ == "__main__":
    chance = random.Random(0)
    for recipe in CASES:
        shutil.rmtree(root := RUNS / "kills", ignore_errors=True)
        expected = finish(recipe, root / "unbroken")
        in_save, delays = zip(
            *(kill_once(recipe, root / "killed", chance) for _ in range(KILLS_EACH)), strict=True
        )
        assert finish(recipe, root / "killed") == expected
        print(
            f"{recipe}: {KILLS_EACH} kills, {sum(in_save)} inside a save; the other rank ended "
            f"within {max(delays):.1f} s; the final files equal the unbroken run's",
            flush=True,
        )
