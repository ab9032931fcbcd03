"""What a run reads, opened and checked before it takes a step or joins a queue."""

from dataclasses import dataclass
from pathlib import Path

from t2i_dist.config import DEFAULT_DATA, Config
from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import UserError
from t2i_dist.methods import METHODS
from t2i_dist.runs import model_file
from t2i_dist.runs.model_file import ModelFile, ModelSpec
from t2i_dist.runtime import files


def ensure_default_data(config: Config) -> None:
    if config.data.dir == DEFAULT_DATA and not Path(DEFAULT_DATA).exists():
        from t2i_dist.data.prepare import Options, prepare  # brings in CLIP

        prepare("mnist", Path(DEFAULT_DATA), Options())


@dataclass(frozen=True)
class Inputs:
    data: Prepared
    spec: ModelSpec
    teacher: ModelFile | None
    teacher_hash: str | None


def _open_teacher(config: Config, data: Prepared) -> tuple[ModelFile, str]:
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
            f"and {config.recipe} needs the method {' or '.join(wanted)}."
        )
    if not METHODS[config.method].shares_teachers_data:
        return teacher, files.seal(path)["sha256"]
    teacher.metadata.spec.shape.text.require(data.shape.text, f"The teacher {run}", config.data.dir)
    if teacher.metadata.data != data.fingerprint:
        raise UserError(
            f"The teacher {run} was made for other data than {config.data.dir}. "
            "Set data.dir to the set that it was trained on."
        )
    return teacher, files.seal(path)["sha256"]


def open_inputs(config: Config) -> Inputs:
    data = Prepared(Path(config.data.dir))
    teacher, teacher_hash = _open_teacher(config, data) if config.teacher else (None, None)
    spec = ModelSpec(
        method=config.method,
        model=config.model,
        shape=data.shape,
        sample=config.sample,
        teacher=teacher.metadata.spec if teacher else None,
    )
    return Inputs(data, spec, teacher, teacher_hash)
