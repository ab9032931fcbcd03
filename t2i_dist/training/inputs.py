"""What a run reads, opened and checked before it takes a step or joins a queue."""

__lazy_modules__ = ["t2i_dist.data.prepare"]  # it brings in every reader

from dataclasses import dataclass
from pathlib import Path

from t2i_dist.config import DEFAULT_DATA, Config
from t2i_dist.data.prepare import Options, prepare
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.methods import METHODS
from t2i_dist.methods.latent import Latent
from t2i_dist.runs import model_file, training_set
from t2i_dist.runs.model_file import ModelFile, ModelSpec
from t2i_dist.runtime import files
from t2i_dist.training import previews

MNIST = Shape(28, 28, 1, tuple("0123456789"), captioned=False)  # known before it is prepared


def lacks_default_data(config: Config) -> bool:
    return config.data.dir == DEFAULT_DATA and not Path(DEFAULT_DATA).exists()


def prepare_default(folder: Path = Path(DEFAULT_DATA)) -> None:
    prepare("mnist", folder, Options())


@dataclass(frozen=True)
class Inputs:
    data: Prepared
    spec: ModelSpec
    teacher: ModelFile | None
    teacher_hash: str | None
    prompts: tuple[str, ...] = ()  # of log.prompts
    rehearsal: bool = (
        False  # for a dry run, which needs no real first weights and stores no latents
    )


def read_teacher(config: Config) -> ModelFile:
    run = Path(config.teacher or "")
    try:
        path = model_file.locate(run)
    except UserError as error:
        raise UserError(f"The teacher is missing. {error}") from None
    if path.parent.resolve() == Path(config.run.dir).resolve():
        raise UserError("run.dir is the teacher's own folder. Choose another.")
    teacher = model_file.read(path)
    kind, wanted = teacher.metadata.spec.method, METHODS[config.method].teachers
    if kind not in wanted:
        raise UserError(
            f"The teacher {run} is a run of {teacher.metadata.recipe} (method {kind}), "
            f"and {config.recipe} needs the method {wanted[0]}."
        )
    if isinstance(method := teacher.method(), Latent):  # its weights must fit its description
        method.require_encoder()
    return teacher


def with_teachers_data(config: Config) -> Config:
    """If no data.dir was given, a run takes its teacher's set."""
    if not config.teacher or "dir" in config.data.model_fields_set:
        return config
    metadata = read_teacher(config).metadata
    if data := training_set.find(Path(config.teacher), metadata):
        settings = config.data.model_copy(update={"dir": str(data.folder)})
        return config.model_copy(update={"data": settings})
    if metadata.spec.shape != MNIST:
        raise UserError(
            f"The set that the teacher {config.teacher} was trained on was not found. "
            "Name it with data.dir."
        )
    return config


def model_spec(config: Config, shape: Shape, teacher: ModelFile | None) -> ModelSpec:
    return ModelSpec(
        method=config.method,
        model=config.model,
        shape=shape,
        sample=config.sample,
        teacher=teacher.metadata.spec if teacher else None,
    )


def open_inputs(config: Config) -> Inputs:
    data, prompts = Prepared(Path(config.data.dir)), previews.read(config)
    if not config.teacher:
        return Inputs(data, model_spec(config, data.shape, None), None, None, prompts)
    teacher, name = read_teacher(config), f"The teacher {config.teacher}"
    if METHODS[config.method].shares_teachers_data:
        teacher.metadata.spec.shape.text.require(data.shape.text, name, config.data.dir)
        if teacher.metadata.data != data.fingerprint:
            raise UserError(
                f"{name} was made for other data than {config.data.dir}. "
                "Set data.dir to the set that it was trained on."
            )
    checksum = files.seal(model_file.locate(Path(config.teacher)))["sha256"]
    return Inputs(data, model_spec(config, data.shape, teacher), teacher, checksum, prompts)
