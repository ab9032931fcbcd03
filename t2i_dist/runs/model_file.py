"""`model.safetensors`: weights, and all that is needed to sample from them. See docs/formats.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from t2i_dist import formats, seeds
from t2i_dist.config import Sampling, Section
from t2i_dist.errors import UserError
from t2i_dist.methods import METHODS
from t2i_dist.methods.base import Method, Shape
from t2i_dist.runs import layout
from t2i_dist.runtime import files
from t2i_dist.text.features import Features

KEY = "t2i_dist"


class ModelSpec(Section):
    """Enough to build a method's networks."""

    method: str
    model: dict[str, Any]
    shape: Shape
    sample: Sampling
    teacher: "ModelSpec | None" = None

    def build(self, seed: int = 0) -> Method:
        """With initial weights, which depend on the seed alone."""
        if self.method not in METHODS:
            raise UserError(f"This release has no method {self.method}. Upgrade t2i-dist.")
        kind = METHODS[self.method]
        teacher = self.teacher and self.teacher.build()
        with seeds.seeded("weights", seed):
            method = kind(kind.parse_settings(self.model), self.shape, teacher)
        return method.requires_grad_(False).eval()


class Metadata(Section):
    """The file's metadata."""

    format_version: int = formats.VERSION
    recipe: str
    spec: ModelSpec
    step: int
    data_dir: str  # relative to the run's folder, so that a shared model reveals no home folder
    data: str  # the prepared set's fingerprint
    prompts: tuple[str, ...]  # whose features the file holds; the first is ""


@dataclass(frozen=True)
class ModelFile:
    metadata: Metadata
    weights: Mapping[str, Tensor]
    prompts: Mapping[str, Features]

    def method(self) -> Method:
        method = self.metadata.spec.build()
        missing, unexpected = method.load_state_dict(self.weights, strict=False)
        if wrong := [*exported(method, dict.fromkeys(missing)), *unexpected]:
            raise UserError(f"The model file does not match its own description, at {wrong[0]}.")
        return method

    def save(self, path: Path) -> None:
        tensors = {f"weights.{name}": value.contiguous() for name, value in self.weights.items()}
        for number, prompt in enumerate(self.metadata.prompts):
            tensors[f"prompts.{number}"] = torch.tensor(self.prompts[prompt])
        files.write(path, safetensors.torch.save(tensors, {KEY: self.metadata.model_dump_json()}))


def exported(method: Method, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a state dict that belong in the model file."""
    left_out = tuple(
        f"{owner}.{part}.".lstrip(".")
        for owner, module in method.named_modules()
        if isinstance(module, Method)
        for part in module.training_only
    )
    return {name: value for name, value in state.items() if not name.startswith(left_out)}


def locate(run: Path) -> Path:
    path = run / layout.MODEL if run.is_dir() else run
    if not path.is_file():
        raise UserError(
            f"There is no model at {path}. Name a run's folder, once it has saved, "
            f"or its {layout.MODEL}."
        )
    return path


def read(run: Path) -> ModelFile:
    path = locate(run)
    try:
        with safe_open(path, "pt") as file:
            values = formats.upgrade("model", json.loads(file.metadata()[KEY]), path)
            renamed = values.pop("renamed", {})
            metadata = Metadata.model_validate(values)
            prompts = {
                prompt: file.get_tensor(f"prompts.{number}").numpy()
                for number, prompt in enumerate(metadata.prompts)
            }
            names = [name for name in file.keys() if name.startswith("weights.")]  # noqa: SIM118
            weights = {
                formats.tensor_name(name.removeprefix("weights."), renamed): file.get_tensor(name)
                for name in names
            }
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise UserError(f"{path} is incomplete, or is not a model file of t2i-dist.") from None
    return ModelFile(metadata, weights, prompts)
