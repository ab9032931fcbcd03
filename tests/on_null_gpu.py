"""Jobs for training/test_null_gpu.py, many to a process: `-m on_null_gpu CASES.json`."""

import ctypes
import gc
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import jobs
import t2i_dist
from benchmarks import launches
from t2i_dist.evaluation import evaluator
from t2i_dist.evaluation import job as scoring
from t2i_dist.methods.flow import Flow
from t2i_dist.runs import recipes
from t2i_dist.runtime import graphs, world
from t2i_dist.training import job


def launched():
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "null_launches").value


def train(recipe, settings, ranks):
    job.train(config := recipes.resolve(recipe, settings), ranks)
    return config.run.dir


def whole_life(recipe, settings, ranks):
    """Train, resume, score, and sample. Returns the launches of the first batch and the last."""
    train(recipe, [*settings, "train.steps=3"], ranks)
    run = train(recipe, [*settings, "train.steps=5"], ranks)
    if recipe == "autoencoder":
        return None
    options = evaluator.Options(["novelty"])
    assert "novelty" in scoring.score(scoring.Request(Path(run), count=8, options=options), ranks)
    pipeline, counts = t2i_dist.load(run), []
    for _ in range(10):
        before = launched()
        assert len(pipeline.generate(["1", "2"])) == 2
        counts.append(launched() - before)
    return counts[0], counts[-1]


def cost(recipe, settings, ranks):
    return launches.measure(recipe, settings, ranks, rounds=1)[:2]


def collectives(recipe, settings, ranks):
    # It compares numbers that it reads back from the device.
    with mock.patch("deepspeed.runtime.zero.utils.assert_ints_same_as_other_ranks"):
        for name, module in list(sys.modules.items()):
            if name.startswith("deepspeed") and "assert_ints_same_as_other_ranks" in vars(module):
                module.assert_ints_same_as_other_ranks = lambda _: None
        train(recipe, settings, ranks)


def with_a_sync(recipe, settings, ranks):
    """A loss and a sampler that read from the device, which no graph can hold."""

    def reading(function):
        return lambda *arguments: [torch.ones(1, device="cuda").item(), function(*arguments)][1]

    with mock.patch.multiple(Flow, loss=reading(Flow.loss), sample=reading(Flow.sample)):
        pipeline = t2i_dist.load(train(recipe, settings, ranks))
        with warnings.catch_warnings(record=True) as caught:
            assert all(pipeline.generate("1") for _ in range(10))
    return [str(warning.message) for warning in caught]


def with_other_images(recipe, settings, ranks):
    """A sampler's graph whose images are off. All values here are zero, so the gap is planted."""
    pipeline = t2i_dist.load(train(recipe, settings, ranks))
    with (
        mock.patch.object(graphs, "relative_gap", return_value=0.5),
        warnings.catch_warnings(record=True) as caught,
    ):
        assert all(pipeline.generate("1") for _ in range(10))
    assert pipeline.sampler.replay is None
    return [str(warning.message) for warning in caught]


def collecting(recipe, settings, ranks):
    """Whether the garbage collector is on within a capture, and after it."""
    graph = graphs.Graph(lambda x: (x + 1, gc.isenabled()), [torch.ones(1)], ranks.device)
    return graph.outputs[1], gc.isenabled()


def layouts(recipe, settings, ranks):
    """The types that Muon iterates in, and whether each GroupNorm's input is channels-last."""
    with (
        mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as products,
        mock.patch.object(torch, "group_norm", wraps=torch.group_norm) as norms,
    ):
        train(recipe, settings, ranks)
    return {
        "muon": sorted({str(call.args[0].dtype) for call in products.call_args_list}),
        "norms": sorted({call.args[0].stride(1) == 1 for call in norms.call_args_list}),
    }


def run(null_gpu, cases, folder, ranks=1, **variables):
    """`cases` map a name to a job, a recipe and settings. Returns the results, and the output."""
    (folder / "cases.json").write_text(json.dumps(cases))
    line = [*null_gpu, *jobs.launcher("on_null_gpu", ranks), folder / "cases.json"]
    output = jobs.finish(jobs.start(line, NULLGPU_COUNT=str(ranks), **variables))
    return json.loads((folder / "cases.out").read_text()), output


if __name__ == "__main__":
    path = Path(sys.argv[1])
    with world.join() as joined:
        assert joined.device.type == "cuda"
        results = {
            name: globals()[work](recipe, settings, joined)
            for name, (work, recipe, settings) in json.loads(path.read_text()).items()
        }
        joined.first(lambda: path.with_suffix(".out").write_text(json.dumps(results)))
