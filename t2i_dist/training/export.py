"""A run's EMA weights as a model file."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from t2i_dist.config import Config
from t2i_dist.data.prepared import EMPTY_CAPTION
from t2i_dist.data.showcase import showcase
from t2i_dist.methods.base import Method
from t2i_dist.runs import model_file
from t2i_dist.runs.model_file import Metadata, ModelFile
from t2i_dist.training.inputs import Inputs


def to_model_file(
    config: Config, inputs: Inputs, method: Method, averaged: Mapping[str, Tensor], step: int
) -> ModelFile:
    """It holds no copy of the weights, which are on the host."""
    data = inputs.data
    taught = inputs.teacher.weights if inputs.teacher else {}
    makers = {f"teacher.{name}": partial(taught.__getitem__, name) for name in taught}
    makers |= {name: partial(averaged.__getitem__, name) for name in averaged}
    weights = model_file.Lazy(model_file.exported(method, makers))
    numbers = np.array([EMPTY_CAPTION, *showcase(data)[0]])
    numbers = numbers[[text in ("", *data.classes) for text in data.strings(numbers)]]
    prompts = dict(zip(data.strings(numbers), data.features(numbers), strict=True))
    metadata = Metadata(
        recipe=config.recipe,
        spec=inputs.spec,
        step=step,
        finished=step == config.train.steps,
        data=data.fingerprint,
        prompts=tuple(prompts),
    )
    return ModelFile(metadata, weights, prompts)
