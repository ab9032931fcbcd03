"""`model.safetensors`: weights, and all that is needed to sample from them. See docs/formats.md."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from t2i_dist import formats, seeds
from t2i_dist.config import Sampling, Section, Whole
from t2i_dist.errors import UserError
from t2i_dist.methods import METHODS
from t2i_dist.methods.base import Method, Shape
from t2i_dist.methods.latent import Latent
from t2i_dist.runs import layout
from t2i_dist.runs.checkpoint import MANIFEST, Checkpoint, length_of
from t2i_dist.runtime import files
from t2i_dist.text.features import Features

KEY = "t2i_dist"
ENCODER = "teacher.autoencoder.encoder."  # a latent model's; earlier releases left it out
DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"}
DTYPES |= {torch.uint8: "U8", torch.bool: "BOOL"}
# Building a model may allocate this many times the file's numbers, plus this many, since the
# file leaves out the networks that only training needs.
BUILD_FACTOR, BUILD_ALLOWANCE = 4, 2**28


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
        if self.teacher.method not in kind.teachers if self.teacher else kind.teachers:
            raise UserError(f"The method {self.method} has the wrong teacher.")
        teacher = self.teacher and self.teacher.build()
        with seeds.seeded("weights", seed):
            method = kind(kind.parse_settings(self.model), self.shape, teacher)
        if self.sample.size and "size" not in method.sampler_options:
            raise UserError("These networks draw one fixed shape. Leave sample.size out.")
        return method.requires_grad_(False).eval()


class Metadata(Section):
    """It holds no path and no training caption but class names, so the file can be shared."""

    format_version: int = formats.VERSION
    recipe: str
    spec: ModelSpec
    step: Whole
    finished: bool = False  # the step is the run's last
    data: str  # the prepared set's fingerprint
    prompts: tuple[str, ...]  # whose features the file holds; the first is ""
    data_dir: str | None = None  # only format 1 has it: the set's path from the run's folder


class _AllocationLimit(TorchFunctionMode):
    """Stops a constructor before it allocates far more than the file could fill.

    Building on the meta device would show that too, but its imports take two seconds.
    """

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.left = numbers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn):
            count = math.prod(args if isinstance(args[0], int) else args[0])
            self.left -= count // 8 if kwargs.get("dtype") == torch.uint8 else count
            if self.left < 0:
                raise UserError("It describes a far larger model than it holds.")
        return func(*args, **kwargs)


class Lazy(Mapping[str, Tensor]):
    """Tensors that are made whenever they are asked for, so that only one is held at a time."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]]) -> None:
        self.makers = makers

    def __getitem__(self, name: str) -> Tensor:
        return self.makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.makers)

    def __len__(self) -> int:
        return len(self.makers)


def averaged(saved: Checkpoint, shapes: Mapping[str, torch.Size]) -> Lazy:
    """A checkpoint's EMA. Buffers that have no average are taken as they are."""
    stored = saved.lengths

    def read(name: str) -> Tensor:
        kind = "average" if f"average/{name}" in stored else "weights"
        return saved.read(f"{kind}/{name}", 0, shapes[name].numel()).view(shapes[name])

    return Lazy({name: partial(read, name) for name in shapes})


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _tensor_hash(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(_bytes_of(tensor))
    return digest.hexdigest()


@dataclass(frozen=True)
class ModelFile:
    metadata: Metadata
    weights: Mapping[str, Tensor]
    prompts: Mapping[str, Features]
    name: str = "The model file"  # for messages

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights alone."""
        return _tensor_hash(self.weights)

    def method(self) -> Method:
        stored = sum(tensor.numel() for tensor in self.weights.values())
        try:
            with _AllocationLimit(BUILD_FACTOR * stored + BUILD_ALLOWANCE):
                method = self.metadata.spec.build()
        except UserError as error:
            raise UserError(f"{self.name} cannot be loaded. {error}") from None
        own = exported(method, method.state_dict())
        if isinstance(method, Latent) and not any(n.startswith(ENCODER) for n in self.weights):
            needed = {name: tensor for name, tensor in own.items() if not name.startswith(ENCODER)}
            method.has_encoder, own = len(needed) == len(own), needed
        if wrong := misfit(self.weights, own) or misfit(own, self.weights):
            raise UserError(f"{self.name} does not match its own description, at {wrong}.")
        method.load_state_dict(self.weights, strict=False)
        return method

    def save(self, path: Path) -> None:
        makers: dict[str, Callable[[], Tensor]] = {
            f"weights.{name}": partial(self.weights.__getitem__, name) for name in self.weights
        }
        for number, prompt in enumerate(self.metadata.prompts):
            makers[f"prompts.{number}"] = partial(torch.tensor, self.prompts[prompt])
        header = self.metadata.model_dump(mode="json", exclude={"data_dir"})
        header["format_version"] = formats.VERSION
        write(path, header, Lazy(makers))


def write(path: Path, header: formats.Header, tensors: Mapping[str, Tensor]) -> None:
    """The header gets one checksum, of itself and of the tensors.

    safetensors' own writer needs all tensors at once, which may be more than a rank should hold.
    """
    checked = header | {"sha256": files.fingerprint([header, _tensor_hash(tensors)])}
    kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    names = sorted(kinds, key=lambda name: (-kinds[name][0].itemsize, name))  # so all are aligned
    index: dict[str, Any] = {"__metadata__": {KEY: json.dumps(checked)}}
    start = 0
    for name in names:
        dtype, shape = kinds[name]
        span = start, (start := start + dtype.itemsize * shape.numel())
        index[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    contents = (_bytes_of(tensors[name]) for name in names)
    files.write(path, chain([len(text).to_bytes(8, "little"), text], contents))


def misfit(weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> str | None:
    """The first of the weights that has no place of its shape and type in a state dict."""
    for name, tensor in weights.items():
        place = state.get(name)
        if place is None or (place.shape, place.dtype) != (tensor.shape, tensor.dtype):
            return name
    return None


def exported[V](method: Method, state: Mapping[str, V]) -> dict[str, V]:
    """The entries of a state dict that belong in the model file."""
    left_out = tuple(
        f"{owner}.{part}.".lstrip(".")
        for owner, module in method.named_modules()
        if isinstance(module, Method)
        for part in module.training_only
    )
    return {name: value for name, value in state.items() if not name.startswith(left_out)}


def locate(run: Path) -> Path:
    """The file that stands for the model: of a checkpoint, its manifest, which seals the rest."""
    if layout.is_checkpoint(run):
        if not run.is_dir():
            there = ", ".join(p.name for p in layout.checkpoint_folders(run.parent.parent)[-10:])
            raise UserError(f"There is no checkpoint {run}. The run has {there or 'none'}.")
        return run / MANIFEST
    path = run / layout.MODEL if run.is_dir() else run
    if not path.is_file():
        raise UserError(
            f"There is no model at {path}. Name a run's folder, once it has saved, "
            f"its {layout.MODEL}, or one of its {layout.CHECKPOINTS}/step-* folders."
        )
    return path


def _is_manifest(path: Path) -> bool:
    return path.name == MANIFEST and layout.is_checkpoint(path.parent)


def home(run: Path) -> Path:
    """The folder of the run that a model file or a checkpoint is in."""
    path = locate(run)
    if not _is_manifest(path):
        return path.resolve().parent
    # checkpoints/ may be a link to another disk, and the checkpoint may be named by a link.
    named = Path(os.path.normpath(path.parent.absolute()))
    return (named if named.parent.name == layout.CHECKPOINTS else named.resolve()).parent.parent


def _from_checkpoint(folder: Path) -> ModelFile:
    """Its EMA, with the description, the sampler and the teacher of the run's model file."""
    try:
        saved = Checkpoint(folder).verify()
    except ValueError as error:
        raise UserError(f"{error}. Name another checkpoint.") from None
    if not (path := home(folder) / layout.MODEL).is_file():
        raise UserError(
            f"{folder} needs its run's {layout.MODEL}, which describes the networks, at {path}.\n"
            "Keep the checkpoint in its run's folder. Repeating the train command writes that file."
        )
    model, progress = _read(path), saved.progress
    spec, config = model.metadata.spec, progress["config"]
    kind = METHODS.get(spec.method)
    if (progress["data"], config["method"]) != (model.metadata.data, spec.method) or (
        kind and kind.parse_settings(config.get("model", {})) != kind.parse_settings(spec.model)
    ):
        raise UserError(f"{folder} is from another run than {path}.")
    trained = {n: t.shape for n, t in model.weights.items() if not n.startswith("teacher.")}
    step = {"step": progress["step"], "finished": progress["step"] == length_of(progress)}
    weights = {**model.weights, **averaged(saved, trained)}
    return ModelFile(model.metadata.model_copy(update=step), weights, model.prompts, str(folder))


def _features(tensor: Tensor, spec: ModelSpec) -> Features:
    rows, width = tensor.shape
    if (tensor.dtype, width) != (torch.float16, spec.shape.text.width) or rows < 2:
        raise ValueError("not a caption's features")
    return tensor.numpy()


def read(run: Path) -> ModelFile:
    """From a run's folder, a model file, or a checkpoint."""
    path = locate(run)
    return _from_checkpoint(path.parent) if _is_manifest(path) else _read(path)


def _read(path: Path) -> ModelFile:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[KEY])
            checksum = header.pop("sha256", None)
            values = dict(formats.upgrade("model", header, path))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format_version"] != 1 and checksum != files.fingerprint(
            [header, _tensor_hash(tensors)]
        ):
            raise UserError(
                f"{path} is damaged (its checksum does not match). "
                "Copy it again, or repeat its run's train command to write it anew."
            )
        renamed = values.pop("renamed", {})
        metadata = Metadata.model_validate(values)
        prompts = {
            prompt: _features(tensors[f"prompts.{number}"], metadata.spec)
            for number, prompt in enumerate(metadata.prompts)
        }
        weights = {
            formats.tensor_name(name.removeprefix("weights."), renamed): tensor
            for name, tensor in tensors.items()
            if name.startswith("weights.")
        }
    except (SafetensorError, *formats.MALFORMED):
        raise UserError(f"{path} is incomplete, or is not a model file of t2i-dist.") from None
    return ModelFile(metadata, weights, prompts, str(path))
