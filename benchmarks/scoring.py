"""IS and FID beside torchmetrics' two metrics, on the same network and images; and peak memory.

Nothing is cached on either side, and both load their network before the clock starts.
"""

import sys

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore

from benchmarks.timing import RUNS, command, prepared_mnist, python, rates
from t2i_dist.commands import cli
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import metrics, networks, passes
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World


class Plain(torch.nn.Module):
    def __init__(self, logits: bool) -> None:
        super().__init__()
        self.network = timm.create_model("inception_v3.tv_in1k", pretrained=True).eval()
        self.logits, self.num_features = logits, 2048

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        resized = F.interpolate(images / 127.5 - 1, 299, mode="bilinear").expand(-1, 3, -1, -1)
        return self.network.forward_head(self.network.forward_features(resized), not self.logits)


def compare_speed() -> None:
    device, data = hardware.default_device(), Prepared(prepared_mnist())
    count, batch = (64, 32) if device.type == "cpu" else (2048, 256)
    made, real = (
        torch.from_numpy(s.images(np.arange(count))).to(device) for s in (data.train, data.test)
    )
    probe = passes.inception_probe(networks.TIMM, World(device), hardware.uses_bf16("auto", device))
    score, distance = (
        InceptionScore(Plain(True)).to(device),
        FrechetInceptionDistance(Plain(False)).to(device),
    )
    found = {}

    @torch.no_grad()
    def ours() -> int:
        a, b = (probe.run(None, None, images).cpu() for images in (made, real))
        metrics.inception_score(a[:, 2048:])
        found["ours"] = metrics.frechet_distance(*(metrics.Moments.of(x[:, :2048]) for x in (a, b)))
        return count

    @torch.no_grad()
    def theirs() -> int:
        score.reset(), distance.reset()
        for a, b in zip(*(x.permute(0, 3, 1, 2).split(batch) for x in (made, real)), strict=True):
            score.update(a), distance.update(a, real=False), distance.update(b, real=True)
        score.compute()
        found["theirs"] = float(distance.compute())
        return count

    rates(
        f"IS and FID of {count} images against as many, images/s",
        {"t2i-dist": ours, "torchmetrics": theirs},
        2,
    )
    print(f"  FID {found['ours']:.4f} and {found['theirs']:.4f}")


if __name__ == "__main__":
    hardware.tune()
    if len(sys.argv) > 1:
        # Two cores would need hours for 50,000 images at 299 pixels. All that grows with the count
        # is the same at 75, and the cache must not take these features for real ones.
        if not torch.cuda.is_available():
            networks.TimmInception.side = 75
            passes.LARGE_NETWORK_BATCH["cpu"] *= 16  # as many pixels at once
            networks.inception_name = lambda _: "InceptionV3 at 75 pixels"
        cli.main(sys.argv[1:])
    else:
        compare_speed()
        run = RUNS / "scoring"
        command("train", "--config", "dcgan", f"run.dir={run}", "train.steps=50")
        done = python("-m", "benchmarks.scoring", "evaluate", run, "--count", 50_000)
        print(f"All metrics on 50,000 images: {done.gigabytes:.2f} GB at the peak")
