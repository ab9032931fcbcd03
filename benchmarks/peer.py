"""Time to the quality bar, beside diffusers.

Our whole `train` command sets the clock. The peer then trains for a multiple of that time.
"""

import argparse
import shutil
from itertools import product

import numpy as np
import torch

from benchmarks.diffusers_model import Peer, Tuning
from benchmarks.quality import BAR, show
from benchmarks.timing import RUNS, command, prepared_mnist
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import evaluator, job
from t2i_dist.evaluation.subjects import asked_rows
from t2i_dist.runtime import hardware, pictures
from t2i_dist.runtime.world import World

ROOT = RUNS / "peer"
TUNINGS = [Tuning(16, *pair) for pair in product((16, 64), (1e-3, 4e-3))] + [Tuning(32, 16, 1e-3)]


class Sampled:
    """The peer's images, for the prompts that our models are asked."""

    count, captioned = job.DEFAULT_COUNT, False

    def __init__(self, peer: Peer, guidance: float) -> None:
        self.peer, self.guidance = peer, guidance
        self.batch_size = peer.sampling_batch
        self.labels = peer.data.test.samples["label"][asked_rows(peer.data, self.count)]

    def pixels(self, rows: np.ndarray) -> torch.Tensor:
        return self.peer.sample(torch.from_numpy(self.labels[rows]).long(), self.guidance)


def tune(data: Prepared, seconds: float) -> None:
    for tuning in TUNINGS:
        peer = Peer(data, tuning)
        steps = peer.train(seconds)
        print(f"{tuning}: {steps:,} steps, held-out loss {peer.held_out_loss():.4f}", flush=True)


def race(data: Prepared, multiple: float, guidances: list[float], world: World) -> None:
    shutil.rmtree(ROOT, ignore_errors=True)
    ours = command("train", f"run.dir={ROOT / 'diffusion'}", f"data.dir={data.folder}").seconds
    print(f"t2i-dist train: {ours:.0f} s for the whole command")
    show(job.score(job.Request(ROOT / "diffusion", options=BAR), world))
    peer = Peer(data, Tuning())
    steps = peer.train(multiple * ours)
    peer.unet.save_pretrained(ROOT / "diffusers")
    for guidance in guidances:
        print(f"diffusers, {multiple:g}× as long ({steps:,} steps), guidance {guidance:g}")
        show(evaluator.evaluate(Sampled(peer, guidance), data, BAR, world))
    rows = peer.sample(torch.arange(100) // 10, guidances[0]).cpu().numpy()
    pictures.grid(list(zip(data.classes, np.split(rows, 10), strict=True))).save(ROOT / "grid.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multiple", type=float, default=12)
    parser.add_argument("--guidance", type=float, nargs="+", default=[1.5, 2.0])
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="only compare settings")
    options = parser.parse_args()
    hardware.tune()
    mnist = Prepared(prepared_mnist())
    if options.tune:
        tune(mnist, options.tune)
    else:
        race(mnist, options.multiple, options.guidance, World(hardware.default_device()))
