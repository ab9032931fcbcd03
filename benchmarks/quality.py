"""The default recipes against the quality bar, and on phrasings that they never saw.

Tuning uses seed 0 and the odd phrasings. Finished runs are not trained again.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import t2i_dist
from benchmarks.timing import RUNS, command, prepared_mnist
from t2i_dist.data.phrasings import aliases
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import evaluator, job, passes, verdict
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World

IMAGES_A_PROMPT = 3
BAR = evaluator.Options(["accuracy", "novelty"])


def unseen_accuracy(run: Path, world: World) -> float:
    lines = Path(__file__).with_name("unseen_phrasings.txt").read_text().splitlines()
    reported = [line for line in lines if not line.startswith("#")][1::2]
    asked = [(t.format(name), d) for d in range(10) for name in aliases(str(d)) for t in reported]
    prompts, digits = zip(*asked * IMAGES_A_PROMPT, strict=True)
    images = torch.from_numpy(np.stack(t2i_dist.load(run).generate(prompts)))[..., None]
    _, logits = passes.trained_classifier(Prepared(prepared_mnist()), world)(
        images.to(world.device)
    )
    return float(np.mean(logits.argmax(1).cpu().numpy() == digits))


def show(scores: dict[str, evaluator.Score]) -> None:
    for name in verdict.BAR:
        own, real = (verdict.number(name, scores[name][part]) for part in ("mean", "real"))
        print(f"  {verdict.TITLES[name]}: {own} (real {real})")
    print(f"  Quality bar: {verdict.sentence(scores)}", flush=True)


def report(run: Path, world: World) -> None:
    show(job.score(job.Request(run, options=BAR), world))
    print(f"  Unseen phrasings: {unseen_accuracy(run, world):.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["diffusion", "dcgan"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--set", nargs="+", default=[], help="settings, such as teacher=RUN")
    options = parser.parse_args()
    hardware.tune()
    for recipe in options.recipes:
        for seed in options.seeds:
            run = RUNS / f"{recipe}-{seed}"
            settings = [f"data.dir={prepared_mnist()}", f"run.dir={run}", f"run.seed={seed}"]
            done = command("train", "--config", recipe, *settings, *options.set)
            print(f"{recipe}, seed {seed}")
            if "already finished" not in done.output:
                print(
                    f"  {done.training_seconds:.0f} s of training, {done.seconds:.0f} s in all, "
                    f"{done.gigabytes:.2f} GB"
                )
            report(run, World(hardware.default_device()))
