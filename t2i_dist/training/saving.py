"""Writing a trainer's checkpoints and model files, without ever losing a better model."""

from t2i_dist.runs import layout
from t2i_dist.runs.checkpoint import Progress
from t2i_dist.training import checkpoints, export, state
from t2i_dist.training.trainer import Trainer


def save(
    trainer: Trainer,
    step: int,
    seconds: float,
    *,
    first_steps: int | None = None,
    first_loss: float | None = None,
    model_from: int = 0,
) -> None:
    """A checkpoint, and then a model file. A collective."""
    config, inputs = trainer.config, trainer.inputs
    fragments = {k: v for engine in trainer.engines for k, v in state.fragments(engine).items()}
    progress = Progress(
        step=step,
        seconds=seconds,
        config=config.model_dump(mode="json"),
        data=inputs.data.fingerprint,
        teacher=inputs.teacher_hash,
        first_steps=first_steps or config.train.steps,
        first_loss=first_loss,
    )
    checkpoints.save(trainer.folder, fragments, progress, config.checkpoint.keep, trainer.world)
    export_model(trainer, step, model_from)


def export_model(trainer: Trainer, step: int, model_from: int = 0) -> None:
    """Before step `model_from`, the run's model file stays, and the weights go beside it.

    A collective.
    """
    weights, folder = trainer.averaged(), trainer.folder

    def write() -> None:
        model = export.to_model_file(trainer.config, trainer.inputs, trainer.method, weights, step)
        model.save(folder / (layout.LATEST if step < model_from else layout.MODEL))
        if step >= model_from:
            (folder / layout.LATEST).unlink(missing_ok=True)

    trainer.world.first(write)
