"""A run's method, loader and engines, put together from the start or from a checkpoint."""

import gc
import math
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from t2i_dist.config import Config
from t2i_dist.data.loader import Feed
from t2i_dist.errors import explain
from t2i_dist.runs.checkpoint import Checkpoint
from t2i_dist.runtime import graphs, watchdog
from t2i_dist.runtime.world import World
from t2i_dist.training import averaged, ema, flops, plan, replay, setup, state
from t2i_dist.training.engine import Engine
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.step import DirectStep, Step, StepInput

PROBE_SAMPLES = 4
WARM_UP_STEPS = 2  # the first compiles and tunes, and DeepSpeed allocates in the second too
TRIAL_RATES = (0.2, 0.05, 0.4)  # far apart, so that a rate frozen into a graph shows


class Trainer:
    """Its steps are eager until `speed_up` has succeeded."""

    def __init__(
        self, config: Config, inputs: Inputs, saved: Checkpoint | None, world: World
    ) -> None:
        self.config, self.inputs, self.world = config, inputs, world
        self.folder = Path(config.run.dir)
        if world.device.type == "cuda":
            # Autograd ties DeepSpeed's gradient hooks to the stream on which they were made.
            torch.cuda.synchronize()
            torch.cuda.set_stream(graphs.stream(world.device))
        with world.together():
            self.method = setup.build_method(config, inputs, world.device, fresh=not saved)
        self.loader = setup.build_loader(config, inputs, self.method, world)
        probe = self.loader.batch(1, range(PROBE_SAMPLES))
        self.peak = None  # images a second, at the GPUs' peak FLOP/s
        if (rate := flops.peak(world.device)) and not any(p.start for p in self.method.phases):
            self.peak = rate * world.size / flops.per_image(self.method, probe)
        self.averaged = averaged.hollow_copy(self.method)
        self.plan = plan.for_method(config, world, self.method, probe)
        self.engines = []
        for phase in self.method.phases:
            network = self.method.get_submodule(phase.network)
            if saved:
                state.load_weights(network, phase.network, saved)
            self.engines.append(Engine(network, phase, config.optim, self.plan, world))
            if saved:
                state.load_sharded(self.engines[-1], saved)
        averaged.attach(self.averaged, self.engines)
        self.run: Step = DirectStep(self.loader, self.engines)
        self.gaps: dict[str, float] = {}  # between the fast step and an eager one

    def step(self, step: int, feed: Feed, rate: float) -> dict[str, Tensor]:
        """Each phase that is due, in order. The metrics stay on the device."""
        rates = torch.tensor([rate, ema.weight_at(step, self.config.optim.ema)])
        names, metrics, _ = self.run(StepInput(self._due(step), rates, feed))
        return dict(zip(names, metrics.unbind(), strict=True))

    def _due(self, step: int) -> tuple[bool, ...]:
        return tuple(engine.phase.is_due(step, self.config.train.steps) for engine in self.engines)

    def stages(self) -> list[range]:
        """The run's steps, cut wherever a phase starts."""
        steps = self.config.train.steps
        cuts = sorted({0, steps, *(int(engine.phase.start * steps) for engine in self.engines)})
        return [range(first + 1, last + 1) for first, last in pairwise(cuts)]

    def _variants(self, step: int, rate: float) -> list[StepInput]:
        """An input of each kind that the run can meet, with the data of this step."""
        cycle = math.lcm(*(engine.phase.every for engine in self.engines))
        feeds = list(self.loader.examples(step, self.plan.rows))
        steps = (stage.start + n for stage in self.stages() for n in range(min(cycle, len(stage))))
        patterns = dict.fromkeys(map(self._due, steps))
        rates = torch.tensor([rate, 2 * rate])
        return [StepInput(due, rates, feed) for due in patterns for feed in feeds]

    def trials(self) -> list[StepInput]:
        """For the check: every variant, each time with other data, noise and rates."""
        steps = enumerate(TRIAL_RATES, 2)
        return [given for step, rate in steps for given in self._variants(step, rate)]

    def speed_up(self) -> str | None:
        """Compile and capture the step as planned, check it, and put the state back as it was.

        A collective. If it returns a reason why that failed, the trainer is of no further use.
        """
        if not (self.plan.compile or self.plan.graph):
            return None
        self.loader.fix_lengths()
        eager = self.run
        self.run = direct = DirectStep(self.loader, self.engines, self.plan.compile)
        if self.plan.stage == 3:  # it has no graph, and its weights cannot be put back
            return None
        start, problem = replay.Snapshot(self.engines), None
        try:
            examples = self._variants(1, 0.01)
            for given in examples * WARM_UP_STEPS:
                direct(given)
            if self.plan.graph:
                self.run = replay.ReplayedStep(direct, examples)
        except Exception as error:
            if explain(error):
                raise
            problem = graphs.first_line(error)
        if problem := next(filter(None, self.world.gather(problem)), None):
            return problem
        self.gaps = replay.gaps(self.run, eager, self.trials(), self.engines)
        start.restore()
        return next(filter(None, self.world.gather(replay.mismatch(self.gaps))), None)

    def close(self) -> None:
        if isinstance(self.run, replay.ReplayedStep):
            self.run.close()


def build(config: Config, inputs: Inputs, saved: Checkpoint | None, world: World) -> Trainer:
    """With the fastest step that passes its check."""
    trainer = Trainer(config, inputs, saved, world)
    with watchdog.slow():
        problem = trainer.speed_up()
    if not problem:
        return trainer
    kind = "CUDA graph" if trainer.plan.graph else "compiled step"
    world.say(f"The {kind} failed, so steps run eagerly: {problem}")
    trainer.close()
    del trainer  # a failure may have left DeepSpeed in mid-step
    gc.collect()
    engine = config.engine.model_copy(update={"compile": False, "graph": False})
    trainer = Trainer(config.model_copy(update={"engine": engine}), inputs, saved, world)
    trainer.config = config  # checkpoints keep what the user asked for
    return trainer
