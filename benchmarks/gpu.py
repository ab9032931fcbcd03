"""The three GPU targets: against an eager bf16 loop, the paper's 100 epochs, and MNIST's bar.

It needs MNIST prepared in data/mnist, and no pretrained network.
"""

import argparse
import shutil

from benchmarks import quality, training
from benchmarks.timing import RUNS, Finished, command, prepared_mnist
from t2i_dist.evaluation import job
from t2i_dist.runtime import hardware
from t2i_dist.runtime.world import World

RUN = RUNS / "gpu"


def train(recipe: str, *settings: str) -> Finished:
    shutil.rmtree(RUN, ignore_errors=True)
    folders = [f"data.dir={prepared_mnist()}", f"run.dir={RUN}"]
    done = command("train", "--config", recipe, *folders, *settings)
    print(*(line for line in done.output.splitlines() if "rank" in line or "fail" in line))
    print(f"  {done.training_seconds:.1f} s of training, {done.seconds:.0f} s in all", flush=True)
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="for the runs, such as engine.compile=true")
    settings = parser.parse_args().settings
    print("MNIST's quality bar (target on an H100: 5 s of training)")
    train("diffusion", *settings)
    quality.show(job.score(job.Request(RUN, options=quality.BAR), World(hardware.default_device())))
    print("The paper's 100 epochs (target: 20 s)")
    train("paper-diffusion", *settings)
    print("Against an eager bf16 loop (target: 3×)")
    for name in ("diffusion", "paper-diffusion", "paper-dcgan"):
        training.compare(name, [training.OURS, training.RESIDENT], 3)
