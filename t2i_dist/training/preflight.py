"""Checks that stop a run before it trains, or before it waits in a queue. They change nothing."""

from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator
from t2i_dist.methods import METHODS
from t2i_dist.models import pretrained_codec
from t2i_dist.runs import layout
from t2i_dist.runs.checkpoint import Checkpoint
from t2i_dist.runs.model_file import ModelSpec
from t2i_dist.runtime import weights
from t2i_dist.runtime.world import World
from t2i_dist.text import encoders
from t2i_dist.training import start
from t2i_dist.training.inputs import (
    MNIST,
    Inputs,
    first_weights,
    model_spec,
    open_inputs,
    read_teacher,
)
from t2i_dist.training.start import Start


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
    if not METHODS[config.method].takes_any_size(config.model):
        if len(inputs.data.buckets) > 1:
            raise UserError(
                f"{config.data.dir} has buckets, and the networks of {config.recipe} take one "
                "fixed shape. Train --config transformer, or prepare the set without --fit buckets."
            )
        if config.sample.size:
            raise UserError(f"{config.recipe} draws one fixed shape. Leave sample.size out.")
    if inputs.teacher and inputs.teacher.metadata.spec.method == "pretrained":
        pretrained_codec.download(inputs.teacher.metadata.spec.model["identity"])
    if not inputs.data.stores_features:
        encoders.by_spec(inputs.data.shape.text).download()
    if METHODS[config.method].uses_resnet(config.model):
        weights.RESNET.path()  # here, as compute nodes are often offline
    if config.evaluate.every:
        asked = config.evaluate.metrics or evaluator.quick_metrics(inputs.data)
        if not METHODS[config.method].generates:
            raise UserError(f"{config.recipe} makes no images to score. Leave evaluate.every out.")
        evaluator.fetch_weights(evaluator.chosen_metrics(asked, inputs.data))
    return inputs


def _check_start_from(config: Config, spec: ModelSpec) -> None:
    if config.start_from:
        first_weights(config.start_from, spec.build(), spec.shape)


def check_before_mnist(config: Config) -> None:
    """What can be checked while the default set has yet to be prepared."""
    teacher = read_teacher(config) if config.teacher else None
    if not layout.last_step(Path(config.run.dir)):
        _check_start_from(config, model_spec(config, MNIST, teacher))


def find_start(config: Config, inputs: Inputs, world: World) -> tuple[Checkpoint | None, Start]:
    """The checkpoint to carry on from, if there is one. A collective."""
    saved, found = start.find(config, inputs, world)
    if not saved:  # later on, start_from may be gone
        world.first(lambda: _check_start_from(config, inputs.spec))
    return saved, found
