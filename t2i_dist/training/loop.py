"""The loop, and what happens just before and after it."""

import signal
from contextlib import closing
from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.errors import UserError, is_out_of_memory
from t2i_dist.evaluation import evaluator
from t2i_dist.methods import METHODS
from t2i_dist.runs import model_file
from t2i_dist.runtime import signals
from t2i_dist.runtime.world import World
from t2i_dist.training import checkpoints, plan, run_folder
from t2i_dist.training.checkpoints import Checkpoint
from t2i_dist.training.inputs import Inputs, ensure_default_data, open_inputs
from t2i_dist.training.monitor import Monitor, picture_path
from t2i_dist.training.stopping import Watch
from t2i_dist.training.trainer import Trainer

Stops = tuple[signal.Signals, ...]
UNFIT_TO_SAVE = 3  # skipped steps in a row: such a state must not push good checkpoints out


def rate(config: Config, step: int) -> float:
    """The share of the learning rates: a linear rise, a plateau, and a linear fall to nothing."""
    rise = step / max(1, config.optim.warmup)
    fall = (config.train.steps + 1 - step) / max(1, config.optim.decay * config.train.steps)
    return min(rise, 1, fall)


def run_steps(trainer: Trainer, monitor: Monitor, done: int) -> Stops:
    config = trainer.config
    watch = Watch(config.checkpoint.minutes, trainer.world)
    steps = range(done + 1, config.train.steps + 1)
    for step, batches in zip(steps, trainer.loader.steps(steps, trainer.plan.parts), strict=True):
        monitor.record(step, trainer.step(step, batches, rate(config, step)))
        monitor.scalars(step, {"learning_rate": config.optim.lr * rate(config, step)})

        verdict = watch.poll(monitor.overdue)
        last = step == config.train.steps
        look = trainer.review.due(step)
        # Scoring may outlast the grace that a signal gives, so it comes after a save.
        save = verdict.save or last or step % config.checkpoint.every == 0 or "scores" in look
        if save:
            monitor.flush(step, UNFIT_TO_SAVE)
            trainer.save(step, monitor.seconds)
            watch.saved()
        elif look or verdict.log or step % config.log.every == 0:
            monitor.flush(step)
        if look and not verdict.signals:
            trainer.review.look(step, monitor)
        if save or look:
            monitor.restart_clock()
        if verdict.signals and not last:
            return verdict.signals
    return ()


def check(config: Config, ranks: int) -> Inputs:
    """All that can be checked without the run's folder or its hardware."""
    plan.check_ranks(config, ranks)
    inputs = open_inputs(config)
    if config.evaluate.every:
        asked = config.evaluate.metrics or evaluator.quick_metrics(inputs.data)
        if not METHODS[config.method].generates:
            raise UserError(f"{config.recipe} makes no images to score. Leave evaluate.every out.")
        evaluator.fetch_weights(evaluator.chosen_metrics(asked, inputs.data))
    return inputs


def find_start(
    config: Config, inputs: Inputs, world: World
) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The checkpoint to carry on from, and the damaged ones after it. Changes nothing."""
    folder = Path(config.run.dir)
    saved, damaged = checkpoints.newest(folder / run_folder.CHECKPOINTS, world)
    with world.together():
        if saved:
            run_folder.check_same_run(
                saved.progress, config, inputs.data.fingerprint, inputs.teacher_hash
            )
        else:
            run_folder.check_unused(folder)
    return saved, damaged


def _exported(config: Config, inputs: Inputs) -> bool:
    """Whether the model file is the finished run's: a job may die between checkpoint and export."""
    try:
        card = model_file.read(Path(config.run.dir)).card
    except UserError:
        return False
    return (card.step, card.blueprint) == (config.train.steps, inputs.blueprint)


def _train(config: Config, inputs: Inputs, world: World) -> Stops:
    folder, steps = Path(config.run.dir), config.train.steps
    saved, damaged = find_start(config, inputs, world)
    done, seconds = (saved.progress["step"], saved.progress["seconds"]) if saved else (0, 0.0)
    if done == steps and not damaged and world.first(lambda: _exported(config, inputs)):
        world.say(f"{folder} has already finished its {steps:,} steps. Raise train.steps for more.")
        return ()
    world.first(lambda: checkpoints.tidy(folder / run_folder.CHECKPOINTS, damaged))
    world.first(lambda: run_folder.record(config))
    world.first(inputs.data.remember)
    trainer = Trainer(config, inputs, saved, world)
    source = "in memory" if trainer.loader.resident else "streamed"
    world.say(
        f"Training {config.recipe} in {folder}: {trainer.plan.describe(world)}, data {source}."
    )
    if advice := plan.advice(config, world, inputs.data.size):
        world.say(advice)
    if saved:
        world.say(f"Resuming from step {done:,} of {steps:,}.")
        if (before := saved.progress["config"]["train"]["steps"]) < steps:
            world.say(
                f"train.steps rose from {before:,}: the rate now follows the longer schedule."
            )
        trainer.export(done)
    del saved  # which holds its shards open
    signals.listen()
    with closing(Monitor(config, world, done, seconds)) as monitor:
        stops = run_steps(trainer, monitor, done)
    if stops:
        world.say(
            f"Saved step {monitor.step:,}, and stopped on {stops[0].name}. Run again to resume."
        )
        return stops
    model = folder / model_file.NAME
    world.say(f"Finished {steps:,} steps in {monitor.seconds:.1f} s of training: {model}")
    if picture_path(folder, steps).is_file():
        world.say(f"Samples: {picture_path(folder, steps)}")
    return ()


def train(config: Config, world: World) -> Stops:
    """Train to the end, or until a signal. Returns the signals that stopped the run early."""
    with world.together():
        plan.check_ranks(config, world.size)
        run_folder.check_owner(Path(config.run.dir))
    world.first(lambda: ensure_default_data(config))
    with world.together():
        inputs = check(config, world.size)
    try:
        with run_folder.hold(Path(config.run.dir), world):
            return _train(config, inputs, world)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory. Lower train.micro_batch, which keeps the global batch as it is.\n"
            "If that does not help, set data.stream=true, or raise engine.zero_stage."
        ) from None
