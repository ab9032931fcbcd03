"""A default recipe on a prepared set of real pictures: its time, its scores, and a sheet.

The sheet has the test set's first captions, each with a real image and then unpicked samples.
"""

import argparse
from pathlib import Path

import numpy as np

import t2i_dist
from benchmarks.timing import RUNS, command
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation.subjects import asked_rows
from t2i_dist.runtime import pictures

CAPTIONS, SAMPLES = 10, 4


def sheet(data: Prepared, runs: list[Path], out: Path, samples: int = SAMPLES) -> None:
    rows = asked_rows(data, CAPTIONS)
    captions, real = data.strings(data.test.first_captions(rows)), data.test.images(rows)
    columns = [real[:, None]]
    for run in runs:
        made = t2i_dist.load(run).generate([text for text in captions for _ in range(samples)])
        columns += [
            np.full_like(columns[0], 255),
            np.reshape(made, (len(rows), -1, *real.shape[1:])),
        ]
    pictures.grid(list(zip(captions, np.concatenate(columns, 1), strict=True))).save(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    parser.add_argument("--recipes", nargs="+", default=["diffusion", "dcgan"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    data = Prepared(options.set)
    metrics = f"kid,recall,novelty,{'match' if data.shape.captioned else 'accuracy'}"
    runs = {name: RUNS / f"{options.set.name}-{name}-{options.seed}" for name in options.recipes}
    for recipe, run in runs.items():
        settings = [f"data.dir={options.set}", f"run.dir={run}", f"run.seed={options.seed}"]
        print(*command("train", "--config", recipe, *settings).output.splitlines()[-3:], sep="\n")
        print(command("evaluate", run, "--count", 1000, "--metrics", metrics).output, flush=True)
    sheet(data, list(runs.values()), out := RUNS / f"{options.set.name}.png")
    print(out)
