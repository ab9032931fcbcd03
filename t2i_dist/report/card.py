"""An exported model's card, for the Hugging Face hub. It holds no path and no training caption."""

from pathlib import Path

import jinja2

from t2i_dist import formats
from t2i_dist.evaluation import kept, verdict
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.inference.diffusers_folder import call_arguments
from t2i_dist.report.escaping import for_markdown
from t2i_dist.report.settings import settings_of
from t2i_dist.runs import model_file, training_set
from t2i_dist.runs.model_file import ModelFile
from t2i_dist.runtime import hub


def scores(run: Path, model: ModelFile) -> dict[str, Score]:
    """What `evaluate` found for these weights and their own set and sampler, by the most images."""
    own = model.fingerprint, model.metadata.data, model.metadata.spec.sample
    found: dict[str, Score] = {}
    for each in sorted(kept.recall(model_file.home(run)), key=lambda each: each.count):
        if (each.weights, each.data, each.sampling) == own:
            found |= each.scores
    return {name: found[name] for name in verdict.TITLES if name in found}


def _part(identity: str) -> str:
    return "a local model" if identity.startswith(hub.LOCAL) else identity


def render(run: Path, model: ModelFile) -> str:
    metadata, spec = model.metadata, model.metadata.spec
    assert spec.teacher
    sampler = spec.sample
    unlike = {
        "solver": sampler.solver != "euler",
        "guided_times": sampler.guided_times != (0, 1),
        "temperature": sampler.temperature != 1,
        "guidance": sampler.guidance < 1,
    }
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["text"] = for_markdown
    data = training_set.find(run, metadata)
    return environment.from_string(Path(__file__).with_name("card.md").read_text("utf-8")).render(
        metadata=metadata,
        weights=sum(tensor.numel() for tensor in model.weights.values()),
        encoder=_part(spec.shape.text.name.partition(":")[2]),
        autoencoder=_part(spec.teacher.model["identity"]),
        arguments=call_arguments(spec),
        unlike=[name for name, differs in unlike.items() if differs],
        data=data,
        set_name=data and data.folder.name,
        settings=settings_of(model_file.home(run), metadata).values,
        scores=scores(run, model),
        verdict=verdict,
        version=formats.release(),
    )
