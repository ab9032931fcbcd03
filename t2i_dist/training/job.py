"""The `train` command's work, from a config to a finished or a stopped run."""

from contextlib import closing
from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.errors import UserError, is_out_of_memory
from t2i_dist.runs import layout, model_file
from t2i_dist.runtime import signals
from t2i_dist.runtime.world import World
from t2i_dist.training import checkpoints, plan, preflight, run_folder, saving
from t2i_dist.training.inputs import Inputs, ensure_default_data
from t2i_dist.training.loop import Stops, run_steps
from t2i_dist.training.monitor import Monitor
from t2i_dist.training.trainer import build


def _exported(config: Config, inputs: Inputs) -> bool:
    """Whether the model file is the finished run's: a job may die between checkpoint and export."""
    try:
        metadata = model_file.read(Path(config.run.dir)).metadata
    except UserError:
        return False
    return (metadata.step, metadata.spec) == (config.train.steps, inputs.spec)


def _train(config: Config, inputs: Inputs, world: World) -> Stops:
    folder, steps = Path(config.run.dir), config.train.steps
    saved, damaged = preflight.find_start(config, inputs, world)
    done, seconds = (saved.progress["step"], saved.progress["seconds"]) if saved else (0, 0.0)
    if done == steps and not damaged and world.first(lambda: _exported(config, inputs)):
        world.say(f"{folder} has already finished its {steps:,} steps. Raise train.steps for more.")
        return ()
    world.first(lambda: checkpoints.tidy(folder, damaged))
    world.first(lambda: run_folder.record(config))
    world.first(inputs.data.remember)
    trainer = build(config, inputs, saved, world)
    source = "in memory" if trainer.loader.resident else "streamed"
    world.say(
        f"Training {config.recipe} in {folder}: {trainer.plan.describe(world)}, data {source}."
    )
    if advice := plan.advice(config, world, inputs.data.shape.pixels):
        world.say(advice)
    if saved:
        world.say(f"Resuming from step {done:,} of {steps:,}.")
        if (before := saved.progress["config"]["train"]["steps"]) < steps:
            world.say(
                f"train.steps rose from {before:,}: the rate now follows the longer schedule."
            )
        saving.export_model(trainer, done)
    del saved  # which holds its shards open
    signals.listen()
    with closing(trainer), closing(Monitor(config, world, done, seconds)) as monitor:
        stops = run_steps(trainer, monitor, done)
    if stops:
        world.say(
            f"Saved step {monitor.step:,}, and stopped on {stops[0].name}. Run again to resume."
        )
        return stops
    model = folder / layout.MODEL
    world.say(f"Finished {steps:,} steps in {monitor.seconds:.1f} s of training: {model}")
    if layout.preview(folder, steps).is_file():
        world.say(f"Samples: {layout.preview(folder, steps)}")
    return ()


def train(config: Config, world: World) -> Stops:
    """Train to the end, or until a signal. Returns the signals that stopped the run early."""
    with world.together():
        preflight.check_ranks(config, world.size)
        run_folder.check_owner(Path(config.run.dir))
    world.first(lambda: ensure_default_data(config))
    with world.together():
        inputs = preflight.check(config, world.size)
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
