"""Quality against training time on a prepared set: `diffusion` beside a diffusers U-Net.

Each point is a run of its own, whose schedule ends on time. The peer is tuned at its longest time:
every tuning is tried with every guidance, and the best pair also makes its shorter runs. Our
shortest run and the peer's best are sampled in fewer steps too, to compare speed at equal quality.
"""

import argparse
import shutil
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import t2i_dist
from benchmarks.diffusers_model import SAMPLING_STEPS, Peer, Sampled, Tuning
from benchmarks.timing import RUNS, command
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import evaluator, verdict
from t2i_dist.evaluation.subjects import Generated, Subject
from t2i_dist.report import charts
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World

ROOT = RUNS / "race"


def parse_tuning(text: str) -> Tuning:
    width, batch, lr = text.split(",")
    return Tuning(int(width), int(batch), float(lr))


def images_a_second(subject: Subject) -> float:
    """The best of a few batches, after those that a GPU spends on capturing a graph."""
    rows, seconds = np.arange(min(subject.count, subject.batch_size)), []
    for _ in range(10 if torch.cuda.is_available() else 3):
        began = time.perf_counter()
        subject.pixels(rows).cpu()
        seconds.append(time.perf_counter() - began)
    return len(rows) / min(seconds)


def race(options: argparse.Namespace, world: World) -> None:
    data, curves = Prepared(options.set), defaultdict(dict)
    asked = evaluator.Options(["kid", "recall", "match" if data.shape.captioned else "accuracy"])

    def note(rival: str, detail: str, seconds: float, subject: Subject) -> float:
        scores = evaluator.evaluate(subject, data, asked, world)
        cells = [verdict.number(name, scores[name]["mean"]) for name in asked.metrics]
        cells += [f"{images_a_second(subject):,.0f} images/s"]
        print(f"| {rival} | {detail} | {seconds:.0f} s | {' | '.join(cells)} |", flush=True)
        kid = 1000 * scores["kid"]["mean"]
        curves[rival][seconds] = min(kid, curves[rival].get(seconds, kid))
        return kid

    for minutes in options.ours:
        shutil.rmtree(run := ROOT / f"{options.set.name}-{minutes:g}", ignore_errors=True)
        settings = f"data.dir={options.set}", f"run.dir={run}", f"train.minutes={minutes}"
        done = command("train", *settings, "run.seed=1")
        pipeline = t2i_dist.load(run)
        for steps in [None, *options.steps * (minutes == min(options.ours))]:
            sampling = pipeline.sampling({"steps": steps})
            detail = f"{done.seconds:.0f} s in all, sampled in {sampling.steps}"
            subject = Generated(pipeline, data, options.count, sampling)
            note("t2i-dist", detail, done.training_seconds, subject)

    def note_peer(peer: Peer, minutes: float, guidance: float, steps: int) -> float:
        detail = f"{peer.tuning}, {peer.steps:,} steps, guidance {guidance:g}, sampled in {steps}"
        subject = Sampled(peer, guidance, steps, options.count)
        return note("diffusers", detail, 60 * minutes, subject)

    if options.theirs:
        *shorter, longest = sorted(options.theirs)
        peers = (Peer(data, tuning).train(60 * longest) for tuning in options.tunings)
        best, guidance = min(
            ((peer, guidance) for peer in peers for guidance in options.guidance),
            key=lambda tried: note_peer(tried[0], longest, tried[1], SAMPLING_STEPS),
        )
        for steps in options.steps:
            note_peer(best, longest, guidance, steps)
        for minutes in shorter:
            peer = Peer(data, best.tuning).train(60 * minutes)
            note_peer(peer, minutes, guidance, SAMPLING_STEPS)
    lines = {rival: sorted(points.items()) for rival, points in curves.items()}
    ROOT.mkdir(parents=True, exist_ok=True)
    out = ROOT / f"{options.set.name}.svg"
    out.write_bytes(charts.chart(lines, "Seconds of training", "KID × 1,000"))
    print(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    parser.add_argument("--ours", nargs="*", type=float, default=[0.5, 1, 3], metavar="MINUTES")
    parser.add_argument("--theirs", nargs="*", type=float, default=[2, 6], metavar="MINUTES")
    parser.add_argument(
        "--tunings", nargs="+", type=parse_tuning, default=[Tuning()], metavar="WIDTH,BATCH,RATE"
    )
    parser.add_argument("--guidance", nargs="+", type=float, default=[2, 3.5])
    parser.add_argument("--steps", nargs="*", type=int, default=[4], help="of the sampler")
    parser.add_argument("--count", type=int, default=500)
    hardware.tune()
    race(parser.parse_args(), World(hardware.default_device()))
