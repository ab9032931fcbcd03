"""Checks that stop a run before it trains, or before it waits in a queue. They change nothing."""

from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator
from t2i_dist.methods import METHODS
from t2i_dist.runs.checkpoint import Checkpoint
from t2i_dist.runtime.world import World
from t2i_dist.training import checkpoints, run_folder
from t2i_dist.training.inputs import Inputs, open_inputs


def check_ranks(config: Config, ranks: int) -> None:
    if config.train.batch_size < ranks:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is the global batch, and leaves some of "
            f"the {ranks} ranks without a sample. Raise it, or use fewer ranks."
        )


def check(config: Config, ranks: int) -> Inputs:
    """All that can be checked without the run's folder or its hardware."""
    check_ranks(config, ranks)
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
    saved, damaged = checkpoints.newest(folder, world)
    with world.together():
        if saved:
            run_folder.check_same_run(
                saved.progress, config, inputs.data.fingerprint, inputs.teacher_hash
            )
        else:
            run_folder.check_unused(folder)
    return saved, damaged
