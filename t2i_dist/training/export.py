"""A run's EMA weights as a model file."""

from collections.abc import Mapping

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
    data = inputs.data
    taught = inputs.teacher.weights if inputs.teacher else {}
    state = {f"teacher.{name}": tensor for name, tensor in taught.items()} | dict(averaged)
    weights = {k: v.to("cpu", copy=True) for k, v in model_file.exported(method, state).items()}
    numbers = np.array([EMPTY_CAPTION, *showcase(data)[0]])
    shown = zip(data.strings(numbers), data.features(numbers), strict=True)
    prompts = {text: features for text, features in shown if text in ("", *data.classes)}
    metadata = Metadata(
        recipe=config.recipe,
        spec=inputs.spec,
        step=step,
        finished=step == config.train.steps,
        data=data.fingerprint,
        prompts=tuple(prompts),
    )
    return ModelFile(metadata, weights, prompts)
