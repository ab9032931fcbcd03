"""Checks that stop a run before it trains, or before it waits in a queue. They change nothing."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from t2i_dist.config import Config
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator
from t2i_dist.methods import METHODS
from t2i_dist.models import pretrained_codec
from t2i_dist.runs import layout, recipes
from t2i_dist.runs.checkpoint import Checkpoint
from t2i_dist.runs.model_file import ModelFile, ModelSpec
from t2i_dist.runtime import weights
from t2i_dist.runtime.world import World
from t2i_dist.text import encoders
from t2i_dist.training import previews, run_folder, start
from t2i_dist.training.inputs import (
    MNIST,
    Inputs,
    model_spec,
    open_inputs,
    read_teacher,
    with_teachers_data,
)
from t2i_dist.training.start import Start
from t2i_dist.training.warm_start import WarmStart


def check_ranks(config: Config, ranks: int) -> None:
    if config.train.batch_size < ranks:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is the global batch, and leaves some of "
            f"the {ranks} ranks without a sample. Raise it, or use fewer ranks."
        )


def check_first(recipe: str, given: Mapping[str, object], world: World) -> Config:
    """It needs no set. Returns the resolved config, with a teacher's set. A collective."""
    with world.together():
        config = recipes.resolve(recipe, given)
        check_ranks(config, world.size)
        run_folder.check_owner(Path(config.run.dir))
    return world.first(lambda: with_teachers_data(config))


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
    if inputs.prompts or not inputs.data.stores_features:
        encoders.by_spec(inputs.data.shape.text).download()
    if METHODS[config.method].uses_resnet(config.model):
        weights.RESNET.path()  # here, as compute nodes are often offline
    if config.evaluate.every:
        asked = config.evaluate.metrics or evaluator.quick_metrics(inputs.data)
        if not METHODS[config.method].generates:
            raise UserError(f"{config.recipe} makes no images to score. Leave evaluate.every out.")
        evaluator.fetch_weights(evaluator.chosen_metrics(asked, inputs.data))
    return inputs


def _check_start_from(run: str, spec: ModelSpec, teacher: ModelFile | None) -> str:
    """Returns what will be carried over."""
    return WarmStart(run, spec.build(), spec, teacher).describe()


def check_before_mnist(config: Config) -> None:
    """What can be checked while the default set has yet to be prepared."""
    previews.read(config)
    teacher = read_teacher(config) if config.teacher else None
    if config.start_from and not layout.last_step(Path(config.run.dir)):
        _check_start_from(config.start_from, model_spec(config, MNIST, teacher), teacher)


def find_start(config: Config, inputs: Inputs, world: World) -> tuple[Checkpoint | None, Start]:
    """The checkpoint to carry on from, if there is one. A collective."""
    saved, found = start.find(config, inputs, world)
    if (run := config.start_from) and not saved:  # later on, start_from may be gone
        world.say(world.first(lambda: _check_start_from(run, inputs.spec, inputs.teacher)))
    return saved, found


def peek_at_start(config: Config, inputs: Inputs, world: World) -> Start:
    """`find_start`, for a caller that does not hold the run's folder. No job may be holding it."""
    folder = Path(config.run.dir)
    # Taking the lock would make its file, and without the file no job can be holding it.
    with (
        run_folder.hold(folder, world)
        if world.first((folder / layout.LOCK).exists)
        else nullcontext()
    ):
        return find_start(config, inputs, world)[1]
