"""Writing a trainer's checkpoints and model files while it trains on, losing no better model."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from t2i_dist.runs import layout, model_file
from t2i_dist.runs.checkpoint import Checkpoint, Progress
from t2i_dist.runs.model_file import ModelFile
from t2i_dist.runtime import watchdog
from t2i_dist.training import checkpoints, export, state
from t2i_dist.training.trainer import Trainer


class Saver:
    """A save copies the rank's own share to the host, and a thread does the rest.

    The threads agree through a process group of their own. All methods but `close` are collectives.
    """

    def __init__(self, trainer: Trainer, first_steps: int | None, model_from: int) -> None:
        self.trainer, self.first_steps, self.model_from = trainer, first_steps, model_from
        self.beside = replace(trainer.world, control=trainer.world.background)
        self.pending: Future[None] | None = None

    def save(self, step: int, seconds: float, first_loss: float | None) -> None:
        self.wait()
        trainer, config, inputs = self.trainer, self.trainer.config, self.trainer.inputs
        with trainer.world.together():
            fragments = {
                name: checkpoints.Fragment(start, values.detach().flatten().to("cpu", copy=True))
                for engine in trainer.engines
                for name, (start, values) in state.fragments(engine).items()
            }
        progress = Progress(
            step=step,
            seconds=seconds,
            config=config.model_dump(mode="json"),
            data=inputs.data.fingerprint,
            teacher=inputs.teacher_hash,
            first_steps=self.first_steps or config.train.steps,
            first_loss=first_loss,
        )

        def write() -> None:
            keep = config.checkpoint.keep
            checkpoints.save(trainer.folder, fragments, progress, keep, self.beside)
            fragments.clear()
            self.beside.first(lambda: write_model(trainer, step, self.model_from))

        # The thread must end with its save. While it lives, so does its team of OpenMP threads, and
        # with more threads than cores OpenMP sleeps between kernels, which halves a CPU's speed.
        thread = ThreadPoolExecutor(1, "saving")
        self.pending = thread.submit(write)
        thread.shutdown(wait=False)

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        if self.pending and all(self.trainer.world.gather(self.pending.done())):
            self.wait()

    def wait(self) -> None:
        if pending := self.pending:
            self.pending = None
            with watchdog.slow():
                pending.result()

    def close(self) -> None:
        """A save that has begun is finished, even if the run has failed since."""
        if self.pending:
            wait([self.pending])


def saved_model(trainer: Trainer, step: int) -> ModelFile:
    """Of the checkpoint at that step, whose tensors are read when they are asked for."""
    saved = Checkpoint(trainer.folder / layout.CHECKPOINTS / layout.step_name(step)).index()
    shapes = {
        f"{engine.phase.network}.{name}": shape
        for engine in trainer.engines
        for name, shape in (engine.shapes | {n: b.shape for n, b in engine.buffers.items()}).items()
    }
    weights = model_file.averaged(saved, shapes)
    return export.to_model_file(trainer.config, trainer.inputs, trainer.method, weights, step)


def write_model(trainer: Trainer, step: int, model_from: int = 0) -> None:
    """Before step `model_from`, the run's model file stays, and the weights go beside it."""
    folder = trainer.folder
    saved_model(trainer, step).save(folder / (layout.LATEST if step < model_from else layout.MODEL))
    if step >= model_from:
        (folder / layout.LATEST).unlink(missing_ok=True)
