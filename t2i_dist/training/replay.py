"""A step as one CUDA graph, and the check that a fast step does what an eager one does."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from t2i_dist.runtime import graphs
from t2i_dist.seeds import StepNoise
from t2i_dist.training import state
from t2i_dist.training.engine import Engine
from t2i_dist.training.step import DirectStep, Step, StepInput, StepOutput

STEPS_IN_FLIGHT = 4
# Relative gaps that rounding explains: see "The check" in docs/graphs.md. Adam's first steps follow
# the gradient's sign, which rounding flips where it is near 0, so the weights get the most room.
TOLERANCES = {"batch": 1e-5, "rate": 1e-5, "loss": 0.01, "momentum": 0.2, "weights": 0.3}
TOLERANCES["average"] = TOLERANCES["weights"]


class ReplayedStep:
    """A graph for each variant of the step, with DeepSpeed's collectives inside it."""

    def __init__(self, step: DirectStep, examples: Sequence[StepInput]) -> None:
        self.in_flight: deque[torch.cuda.Event] = deque(maxlen=STEPS_IN_FLIGHT)
        pool = torch.cuda.graph_pool_handle()
        self.graphs = {
            each.variant: graphs.Graph(partial(step.run, each.due), each.tensors, step.device, pool)
            for each in examples
        }

    def __call__(self, given: StepInput) -> StepOutput:
        # A host that queued steps without limit would be slow to save when a signal comes. This
        # never lets the device's queue run dry, as a sync would.
        while len(self.in_flight) == STEPS_IN_FLIGHT and not self.in_flight[0].query():
            time.sleep(1e-4)
        output = self.graphs[given.variant](*given.tensors)
        self.in_flight.append(torch.cuda.current_stream().record_event())
        return output._replace(metrics=output.metrics.clone())

    def close(self) -> None:
        """NCCL's shutdown waits for ever for a graph that holds its collectives."""
        for each in self.graphs.values():
            each.graph.reset()


class Snapshot:
    """A copy, on the host, of all that a step changes. Not for ZeRO stage 3."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.live: dict[str, list[Tensor]] = {"weights": [], "other": []}
        for engine in engines:
            self.live["weights"] += [parameter.detach() for parameter in engine.parameters.values()]
            self.live["other"] += [engine.optimizer.updates, *engine.buffers.values()]
            if engine.plan.stage:  # the optimizer then steps a copy of its pieces
                self.live["other"] += engine.optimizer.weights.values()
            for kind, tensors in state.sharded(engine).items():
                self.live.setdefault(kind, []).extend(tensors.values())
        self.copies = {k: [t.to("cpu", copy=True) for t in live] for k, live in self.live.items()}

    def restore(self) -> None:
        for kind, live in self.live.items():
            for tensor, copy in zip(live, self.copies[kind], strict=True):
                tensor.copy_(copy)

    def change(self, kind: str) -> Tensor:
        """How far the tensors of one kind have moved since, flattened."""
        pairs = zip(self.live[kind], self.copies[kind], strict=True)
        return torch.cat([torch.zeros(0), *((now.cpu() - was).flatten() for now, was in pairs)])


def _observe(step: Step, given: StepInput, before: Snapshot) -> dict[str, list[Tensor]]:
    names, metrics, batches = step(given)
    metrics = metrics.cpu()
    inputs = [
        tensor.to("cpu", copy=True)
        for batch in batches
        for tensor in (batch.images, *batch.text, batch.labels, cast(StepNoise, batch.noise).keys)
    ]
    return {
        "batch": inputs,
        "rate": [metrics[names.index("learning_rate")]],
        "loss": [metrics[[name.startswith("loss/") for name in names]]],
        **{kind: [before.change(kind)] for kind in ("momentum", "weights", "average")},
    }


def gaps(
    fast: Step, eager: Step, trials: Sequence[StepInput], engines: Sequence[Engine]
) -> dict[str, float]:
    """The largest of each kind. Both take each trial from the same state, which then moves on."""
    largest = dict.fromkeys(TOLERANCES, 0.0)
    for given in trials:
        before = Snapshot(engines)
        found = _observe(fast, given, before)
        before.restore()
        for kind, expected in _observe(eager, given, before).items():
            largest[kind] = max(largest[kind], *map(graphs.relative_gap, found[kind], expected))
    return largest


def mismatch(found: dict[str, float]) -> str | None:
    for kind, gap in found.items():
        if gap > TOLERANCES[kind]:
            return f"its {kind} differed from an eager step's by {gap:.0%}"
    return None
