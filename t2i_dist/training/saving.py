"""Writing a trainer's state: its checkpoint, and its model file. Both are collectives."""

from t2i_dist.runs import layout
from t2i_dist.runs.checkpoint import Progress
from t2i_dist.training import checkpoints, export, state
from t2i_dist.training.trainer import Trainer


def save(trainer: Trainer, step: int, seconds: float) -> None:
    config, inputs = trainer.config, trainer.inputs
    fragments = {k: v for engine in trainer.engines for k, v in state.fragments(engine).items()}
    progress = Progress(
        step=step,
        seconds=seconds,
        config=config.model_dump(mode="json"),
        data=inputs.data.fingerprint,
        teacher=inputs.teacher_hash,
    )
    checkpoints.save(trainer.folder, fragments, progress, config.checkpoint.keep, trainer.world)
    export_model(trainer, step)


def export_model(trainer: Trainer, step: int) -> None:
    weights = trainer.averaged()

    def write() -> None:
        model = export.to_model_file(trainer.config, trainer.inputs, trainer.method, weights, step)
        model.save(trainer.folder / layout.MODEL)

    trainer.world.first(write)
