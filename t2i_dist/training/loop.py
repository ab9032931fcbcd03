"""The training loop."""

import signal

from t2i_dist.config import Config
from t2i_dist.runtime import watchdog
from t2i_dist.training.health import Health
from t2i_dist.training.monitor import Monitor
from t2i_dist.training.saving import Saver
from t2i_dist.training.start import Start
from t2i_dist.training.stopping import Timers
from t2i_dist.training.trainer import Trainer
from t2i_dist.training.validation import Validator

type Stops = tuple[signal.Signals, ...]


def rate(config: Config, step: int) -> float:
    """The share of the learning rates: a linear rise, a plateau, and a linear fall to nothing."""
    rise = step / max(1, config.optim.warmup)
    fall = (config.train.steps + 1 - step) / max(1, config.optim.decay * config.train.steps)
    return min(rise, 1, fall)


def run_steps(trainer: Trainer, monitor: Monitor, saver: Saver, start: Start) -> Stops:
    """From the step after the start's. Returns the signals that stopped the run early."""
    config, validator, before = trainer.config, Validator(trainer), start.progress
    health = Health(monitor.tell, before["first_loss"] if before else None)
    timers = Timers(config.checkpoint.minutes, trainer.world, trainer.plan.graph)
    steps = range(start.step + 1, config.train.steps + 1)
    feeds = monitor.timed(trainer.loader.feeds(steps, trainer.plan.rows))
    for step, feed in zip(steps, feeds, strict=True):
        monitor.record(step, trainer.step(step, feed, rate(config, step)))
        watchdog.step_done()

        asked, due, last = timers.poll(step), validator.due(step), step == config.train.steps
        forced = last or bool(asked.signals)
        # Scoring may outlast the grace that a signal gives, so it comes after a save.
        save = forced or asked.save or step % config.checkpoint.every == 0 or "scores" in due
        if save or due or asked.log or step % config.log.every == 0:
            health.check(monitor.flush(step), save, forced)
            saver.poll()
            timers.logged()
        if save := save and (forced or not health.spiking):
            if health.first_loss:  # it is 0 only on a device that computes nothing
                validator.check_variety(step)
            saver.save(step, monitor.seconds, health.first_loss)
            timers.saved()
        if forced or "scores" in due:
            saver.wait()
        if due and not asked.signals:
            validator.validate(step, monitor, saved=save)
        if save or "samples" in due:
            monitor.restart_clock()
        if asked.signals and not last:
            return asked.signals
    return ()
