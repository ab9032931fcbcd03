"""Reading a sharded checkpoint of named tensors. See docs/formats.md."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import torch
from pydantic import Field, TypeAdapter
from safetensors import SafetensorError, safe_open
from torch import Tensor

from t2i_dist import formats
from t2i_dist.config import Count
from t2i_dist.errors import UserError
from t2i_dist.runs import layout
from t2i_dist.runtime import files

MANIFEST = "manifest.json"


class Progress(TypedDict):
    """All that a checkpoint holds beside its tensors."""

    step: Count
    seconds: float  # spent in training so far
    config: dict[str, Any]
    data: str  # the prepared set's fingerprint
    teacher: str | None  # the hash of the teacher's model file
    first_steps: Count  # train.steps when the run was first started
    first_loss: float | None  # what divergence is measured from


class _Manifest(TypedDict):
    progress: Progress
    shards: dict[Annotated[str, Field(pattern=r"^rank-\d+\.safetensors$")], files.Seal]
    renamed: NotRequired[dict[str, str]]


_MANIFEST = TypeAdapter(_Manifest)


def length_of(progress: Progress) -> int:
    """The train.steps of the command that wrote the checkpoint."""
    return progress["config"]["train"]["steps"]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Raises ValueError, with the reason, if the manifest cannot be trusted."""
        self.folder, path = folder, folder / MANIFEST
        stored = files.read_checked_json(path)
        try:
            upgraded = formats.upgrade("checkpoint", stored, path)
            manifest = _MANIFEST.validate_python(upgraded, strict=True)
            config = manifest["progress"]["config"]
            whole = {"recipe", "method"} <= config.keys() and type(config["train"]["steps"]) is int
        except formats.MALFORMED:
            whole = False
        if not whole:
            raise ValueError(f"{path} is damaged")
        self._renamed = manifest.get("renamed", {})
        self.progress, self.shards = manifest["progress"], manifest["shards"]
        self._places: dict[str, list[tuple[int, int, Any, str]]] = defaultdict(list)

    def index(self) -> "Checkpoint":
        """Read the shards' headers. Raises ValueError for a shard that has none."""
        for shard in self.shards:
            try:
                file = safe_open(self.folder / shard, "pt")
                for key in file.keys():  # noqa: SIM118
                    stored, _, first = key.rpartition("@")
                    kind, _, name = stored.partition("/")
                    tensor = f"{kind}/{formats.tensor_name(name, self._renamed)}"
                    [count] = file.get_slice(key).get_shape()
                    self._places[tensor].append((int(first), count, file, key))
            except (SafetensorError, FileNotFoundError, ValueError):
                raise ValueError(f"{self.folder / shard} is missing or damaged") from None
        return self

    def verify(self) -> "Checkpoint":
        """Hash every shard, and `index` them. Raises ValueError for one that has changed."""
        for name, seal in self.shards.items():
            if problem := files.damage(self.folder / name, seal, read=True):
                raise ValueError(problem)
        return self.index()

    @property
    def lengths(self) -> dict[str, int]:
        """The number of elements of each tensor."""
        return {name: sum(place[1] for place in places) for name, places in self._places.items()}

    def read(self, name: str, start: int, length: int) -> Tensor:
        """A range of a flattened tensor, from whichever shards hold it."""
        found = [
            file.get_slice(key)[max(0, start - first) : min(count, start + length - first)]
            for first, count, file, key in sorted(self._places[name], key=lambda place: place[0])
            if first < start + length and start < first + count
        ]
        if sum(map(len, found)) != length:
            raise UserError(f"{self.folder} does not fit the model that it describes, at {name}.")
        return torch.cat(found)


def history(run: Path) -> list[Progress]:
    """Of each checkpoint whose manifest is whole, oldest first."""
    found = []
    for folder in layout.checkpoint_folders(run):
        with suppress(ValueError):
            if (progress := Checkpoint(folder).progress)["step"] == layout.step_of(folder):
                found.append(progress)
    return found


def stored_config(run: Path) -> dict[str, Any] | None:
    """The newest checkpoint's settings, with the length that the run was first started with.

    So the run's first command means the same again, whatever train.steps was given since.
    """
    if not (found := history(run)):
        return None
    config = found[-1]["config"]
    return config | {"train": config["train"] | {"steps": found[-1]["first_steps"]}}
