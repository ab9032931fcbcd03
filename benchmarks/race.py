"""Quality against training time on a prepared set: `diffusion` beside a diffusers U-Net.

Each point is a run of its own, whose schedule ends on time. The peer is trained with each of its
tunings and sampled with each guidance, and its curve takes the best at each time.
"""

import argparse
import shutil
from collections import defaultdict
from itertools import product
from pathlib import Path

from benchmarks.diffusers_model import Peer, Sampled, Tuning
from benchmarks.timing import RUNS, command
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import evaluator, job, verdict
from t2i_dist.report import charts
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World

ROOT = RUNS / "race"


def parse_tuning(text: str) -> Tuning:
    width, batch, lr = text.split(",")
    return Tuning(int(width), int(batch), float(lr))


def race(options: argparse.Namespace, world: World) -> None:
    data, curves = Prepared(options.set), defaultdict(dict)
    asked = evaluator.Options(["kid", "recall", "match" if data.shape.captioned else "accuracy"])

    def note(rival: str, detail: str, seconds: float, scores: dict[str, evaluator.Score]) -> None:
        cells = (verdict.number(name, scores[name]["mean"]) for name in asked.metrics)
        print(f"| {rival} | {detail} | {seconds:.0f} s | {' | '.join(cells)} |", flush=True)
        kid = 1000 * scores["kid"]["mean"]
        curves[rival][seconds] = min(kid, curves[rival].get(seconds, kid))

    for minutes in options.ours:
        shutil.rmtree(run := ROOT / f"{options.set.name}-{minutes:g}", ignore_errors=True)
        settings = f"data.dir={options.set}", f"run.dir={run}", f"train.minutes={minutes}"
        done = command("train", *settings, "run.seed=1")
        scores = job.score(job.Request(run, count=options.count, options=asked), world)
        note("t2i-dist", f"{done.seconds:.0f} s in all", done.training_seconds, scores)
    for minutes, tuning in product(options.theirs, options.tunings):
        peer = Peer(data, tuning)
        steps = peer.train(60 * minutes)
        for guidance in options.guidance:
            scores = evaluator.evaluate(Sampled(peer, guidance, options.count), data, asked, world)
            note(
                "diffusers",
                f"{tuning}, {steps:,} steps, guidance {guidance:g}",
                60 * minutes,
                scores,
            )
    lines = {rival: sorted(points.items()) for rival, points in curves.items()}
    ROOT.mkdir(parents=True, exist_ok=True)
    out = ROOT / f"{options.set.name}.svg"
    out.write_bytes(charts.chart(lines, "Seconds of training", "KID × 1,000"))
    print(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    parser.add_argument("--ours", nargs="*", type=float, default=[0.5, 1, 3], metavar="MINUTES")
    parser.add_argument("--theirs", nargs="*", type=float, default=[1, 3, 10], metavar="MINUTES")
    parser.add_argument(
        "--tunings", nargs="+", type=parse_tuning, default=[Tuning()], metavar="WIDTH,BATCH,RATE"
    )
    parser.add_argument("--guidance", nargs="+", type=float, default=[2, 3.5])
    parser.add_argument("--count", type=int, default=1000)
    hardware.tune()
    race(parser.parse_args(), World(hardware.default_device()))
