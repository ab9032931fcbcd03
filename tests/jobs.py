"""Tiny jobs, in this process or under torchrun, and what they leave behind."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from t2i_dist.commands import cli
from t2i_dist.runs import model_file
from t2i_dist.runs.checkpoint import Checkpoint

TINY_UNET = [
    "model.width=8",
    "model.attention=1",
    "model.core_width=16",
    "model.core_blocks=1",
    "model.text_width=8",
    "model.embedding_width=8",
]
TINY_TRANSFORMER = ["model.width=16", "model.head_width=8", "model.depth=2", "model.text_width=8"]
TINY_JUDGE = ["model.discriminator_width=8", "model.discriminator_hidden=8"]
TINY_GAN = [*TINY_JUDGE, "model.width=8", "model.text_width=8"]
TINY = {
    "diffusion": [*TINY_UNET, "sample.steps=2"],
    "dcgan": TINY_GAN,
    "paper-diffusion": ["model.widths=8,8,16,16", "sample.steps=2"],
    "paper-dcgan": TINY_GAN,
    "paper-dcgan-noisy": TINY_GAN,
    "autoencoder": ["model.width=8"],
    "latent-diffusion": [*TINY_UNET, "sample.steps=2"],
    "distill": TINY_JUDGE,
    "transformer": [*TINY_TRANSFORMER, "sample.steps=2"],
    "guide": ["model.width=8", "model.hidden_width=8", "model.pool=24", "sample.steps=2"],
}
METHODS = [recipe for recipe in TINY if recipe != "paper-dcgan-noisy"]
TEACHERS = {"latent-diffusion": "autoencoder", "distill": "diffusion", "guide": "diffusion"}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
INHERITED_PATH = os.environ.get("PYTHONPATH")
SET_BY_TRAINING = {"DS_ACCELERATOR", "GLOO_SOCKET_IFNAME", "RANK", "LOCAL_RANK", "WORLD_SIZE"}
LOCAL_RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
DEADLINE = 300  # seconds; only a hang reaches it


def overrides(recipe, data, folder, *extra, steps=6):
    common = [
        f"data.dir={data}",
        f"run.dir={folder}",
        f"train.steps={steps}",
        "train.batch_size=10",
    ]
    return [*TINY[recipe], *common, "optim.warmup=2", "engine.precision=fp32", *extra]


def train_arguments(recipe, data, folder, *extra, steps=6):
    """What follows `t2i-dist train`."""
    return ["--config", recipe, *overrides(recipe, data, folder, *extra, steps=steps)]


def command(*arguments):
    """Run `t2i-dist` in this process, and return its exit status."""
    try:
        cli.main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0


def train(recipe, data, folder, *extra, steps=6):
    assert command("train", *train_arguments(recipe, data, folder, *extra, steps=steps)) == 0
    return Path(folder)


def launcher(module, ranks, *options):
    """The start of a command line: `python -m module`, or the same under torchrun."""
    if ranks == 1 and not options:
        return [sys.executable, "-m", module]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    return [*torchrun, *LOCAL_RENDEZVOUS, *options, "-m", module]


def python_path(*folders):
    """The folders, and then those that this process was given, where libraries may be."""
    return os.pathsep.join(filter(None, [*map(str, folders), INHERITED_PATH]))


def start(line, cwd=None, **environment):
    """A `PYTHONPATH` among the variables takes the place of the project's own folders."""
    tests = Path(__file__).parent
    paths = (
        [environment.pop("PYTHONPATH")] if "PYTHONPATH" in environment else [tests, tests.parent]
    )
    inherited = {name: value for name, value in os.environ.items() if name not in SET_BY_TRAINING}
    return subprocess.Popen(
        [str(word) for word in line],
        cwd=cwd,
        env={**inherited, **ONE_THREAD, "PYTHONPATH": python_path(*paths), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_ranks(lines, master="127.0.0.1", **environment):
    """A rank for each command line, with no launcher."""
    shared = {"MASTER_ADDR": master, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(lines))}
    return [
        start(line, RANK=str(rank), LOCAL_RANK=str(rank), **shared, **environment)
        for rank, line in enumerate(lines)
    ]


def finish_all(processes, *statuses):
    try:
        return [finish(each, status) for each, status in zip(processes, statuses, strict=True)]
    finally:
        for each in processes:
            kill(each)


def kill(process):
    """SIGKILL for a job that we started, and for its ranks."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        victims = [parent, *parent.children(recursive=True)]
        for victim in victims:
            if victim.is_running():
                victim.kill()
    process.wait()


def finish(process, status=0):
    """The job's output. `status=None` accepts any failure."""
    try:
        output, _ = process.communicate(timeout=DEADLINE)
    finally:
        kill(process)
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def wait_for(condition, process=None):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoints/step-*"))


def state(checkpoint):
    """Every tensor of a checkpoint, or of a run's last one, whole and flat."""
    folder = (checkpoints(checkpoint) or [Path(checkpoint)])[-1]
    saved = Checkpoint(folder).index()
    return {name: saved.read(name, 0, length) for name, length in saved.lengths.items()}


def assert_same_run(folder, reference, tolerance=0.0):
    """Weights, averages and optimizer state, and the model file; bit for bit by default."""
    for read in (state, lambda run: dict(model_file.read(Path(run)).weights)):
        torch.testing.assert_close(read(folder), read(reference), rtol=tolerance, atol=tolerance)
