"""The `train` command's work, from a config to a finished or a stopped run."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import yaml

from t2i_dist.config import Config
from t2i_dist.errors import SharedError, UserError, is_out_of_memory
from t2i_dist.inference.pipeline import Pipeline
from t2i_dist.runs import layout, model_file, presets, recipes, training_set
from t2i_dist.runs.checkpoint import Checkpoint, length_of
from t2i_dist.runtime import signals, watchdog
from t2i_dist.runtime.world import World
from t2i_dist.training import (
    checkpoints,
    epilogue,
    export,
    memorising,
    plan,
    preflight,
    run_folder,
    saving,
    timing,
)
from t2i_dist.training.health import Diverged
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.loop import Stops, run_steps
from t2i_dist.training.monitor import Monitor
from t2i_dist.training.start import Start
from t2i_dist.training.trainer import Trainer, build


def _record(config: Config, inputs: Inputs) -> None:
    run_folder.record(config)
    training_set.remember(Path(config.run.dir), inputs.data)


def _update_defaults(config: Config, inputs: Inputs) -> None:
    """Give the run's model file new sampler defaults, and keep its weights."""
    folder = Path(config.run.dir)
    model = model_file.read(folder)
    model = export.to_model_file(config, inputs, model.method(), model.weights, model.metadata.step)
    model.save(folder / layout.MODEL)


def _finish_without_steps(
    config: Config, inputs: Inputs, saved: Checkpoint | None, start: Start, world: World
) -> None:
    """The run has been at train.steps before: only its model file may have to be written."""
    folder, steps = Path(config.run.dir), config.train.steps
    if start.model and start.model.step == steps:
        world.say(f"{folder} has already finished its {steps:,} steps. Raise train.steps for more.")
        if start.model.spec.sample != config.sample:
            world.first(lambda: _update_defaults(config, inputs))
            world.say(f"{folder / layout.MODEL} now has the new sample.* settings.")
        if start.later or start.model.spec.sample != config.sample:
            world.first(lambda: _record(config, inputs))
        for problem in start.damaged.values():
            world.say(f"{problem}. The model is whole; more steps would start from {start.step:,}.")
        return
    with closing(Trainer(config, inputs, saved, world)) as trainer:
        world.first(lambda: saving.write_model(trainer, steps))
    world.first(lambda: _record(config, inputs))
    world.say(f"Wrote {folder / layout.MODEL} from the checkpoint at step {steps:,}.")
    if start.progress and (length := length_of(start.progress)) != steps:
        world.say(f"That step was on the way to {length:,}, so its rate had not fully decayed.")


def _announce(trainer: Trainer, start: Start) -> None:
    config, world, data = trainer.config, trainer.world, trainer.inputs.data
    folder, steps = trainer.folder, config.train.steps
    source = "in memory" if trainer.loader.resident else "streamed"
    world.say(
        f"Training {config.recipe} in {folder}: {trainer.plan.describe(world)}, data {source}."
    )
    if config.preset != "auto" and not start.step:
        images = f"{len(data.train):,} images of {data.shape}"
        epochs = steps * config.train.batch_size / len(data.train)
        world.say(
            f"For {images}, the preset is {config.preset}: {steps:,} steps of "
            f"{config.train.batch_size:,} ({epochs:,.1f} epochs). {layout.CONFIG} has all settings."
        )
        untimed = steps >= presets.FEWEST_STEPS and not config.train.minutes
        if untimed and config.preset == "pictures" and trainer.plan.stage < 3:
            minutes = timing.foresee(trainer) / 60
            slower = " The last steps are slower." * (len(trainer.stages()) > 1)
            world.say(f"That will take about {minutes:,.1f} minutes.{slower}")
    if advice := plan.advice(config, world, data.shape.pixels):
        world.say(advice)
    if not len(data.test):
        world.say(f"{data.folder} has no test image, so there is no held-out loss.")
    if start.progress:
        world.say(f"Resuming from step {start.step:,} of {steps:,}.")
        if (before := length_of(start.progress)) != steps:
            verb, schedule = ("rose", "longer") if before < steps else ("fell", "shorter")
            world.say(
                f"train.steps {verb} from {before:,}: the rate now follows the {schedule} schedule."
            )
    if start.model and start.model_from > start.step:
        world.say(
            f"{layout.MODEL} stays that of step {start.model.step:,} until step "
            f"{start.model_from:,}. Meanwhile, the newest weights are in {layout.LATEST}."
        )


def _advice_after_divergence(config: Config) -> str:
    folder = Path(config.run.dir)
    rates = f"optim.lr={config.optim.lr / 10:.2g}"
    if config.optim.muon_lr:
        rates += f" optim.muon_lr={config.optim.muon_lr / 3:.2g}"
    if step := layout.last_step(folder):
        return (
            f"The checkpoint of step {step:,} and the model are kept. Try lower rates in a new "
            f"run.dir, such as {rates}; start_from={folder} begins with that model."
        )
    return f"Nothing was saved. Try lower rates, such as {rates}."


def _train(config: Config, inputs: Inputs, world: World, started: Callable[[], None]) -> Stops:
    folder, steps = Path(config.run.dir), config.train.steps
    saved, start = preflight.find_start(config, inputs, world)
    if later := start.later:
        world.say(
            f"The checkpoints up to step {later['step']:,} are kept: "
            f"train.steps={length_of(later)} returns to them."
        )
    if start.is_finished(config):
        _finish_without_steps(config, inputs, saved, start, world)
        return ()
    if config.train.minutes and not saved:
        with watchdog.slow():
            config = timing.fit_to_minutes(config, inputs, world)
        steps = config.train.steps
    trainer = build(config, inputs, saved, world)
    del saved  # which holds its shards open
    world.first(lambda: checkpoints.tidy(folder, start.damaged))
    world.first(lambda: _record(config, inputs))
    _announce(trainer, start)
    if start.step:  # a job may have died between a checkpoint and its model file
        world.first(lambda: saving.write_model(trainer, start.step, start.model_from))
    signals.listen()
    seconds = start.progress["seconds"] if start.progress else 0.0
    saver = saving.Saver(
        trainer, start.progress and start.progress["first_steps"], start.model_from
    )
    monitor = Monitor(config, world, start.step, seconds, trainer.peak)
    with closing(trainer), closing(monitor), closing(saver):
        try:
            stops = run_steps(trainer, monitor, saver, start)
        except Diverged as error:
            saver.wait()
            raise SharedError(f"{error}\n{_advice_after_divergence(config)}") from None
        finally:
            if monitor.step:
                started()
    if stops:
        world.say(
            f"Saved step {monitor.step:,}, and stopped on {stops[0].name}. Run again to resume."
        )
        return stops
    model = folder / layout.MODEL
    world.say(f"Finished {steps:,} steps in {monitor.seconds:.1f} s of training: {model}")
    if layout.preview(folder, steps).is_file():
        world.say(f"Samples: {layout.preview(folder, steps)}")

    def copies() -> str:
        pipeline = Pipeline(model_file.read(model), world.device)
        return memorising.describe(pipeline, inputs.data, config)

    if trainer.method.generates:
        with watchdog.slow():
            world.say(world.first(copies))
    last = *epilogue.overfitting(config, monitor.held_out_losses), *epilogue.lines(config, inputs)
    world.say("\n".join(last))
    return ()


def settled(config: Config) -> Config:
    """As the run's folder has it, with the steps that train.minutes came to and a teacher's set."""
    path = Path(config.run.dir, layout.CONFIG)
    return recipes.parse(yaml.safe_load(path.read_bytes())) if path.is_file() else config


def train(config: Config, world: World) -> Stops:
    """Train to the end, or until a signal. Returns the signals that stopped the run early."""
    with watchdog.slow(), world.together():  # downloads
        inputs = preflight.check(config, world.size)
    try:
        with run_folder.hold(Path(config.run.dir), world) as started:
            return _train(config, inputs, world, started)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory. Lower train.micro_batch, which keeps the global batch as it is.\n"
            "If that does not help, raise engine.zero_stage, or set data.stream=true or, for a "
            "transformer, engine.recompute=true."
        ) from None
