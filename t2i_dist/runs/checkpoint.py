"""Reading a sharded checkpoint of named tensors. See docs/formats.md."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from t2i_dist import formats
from t2i_dist.runs import layout
from t2i_dist.runtime import files

MANIFEST = "manifest.json"


class Progress(TypedDict):
    """All that a checkpoint holds beside its tensors."""

    step: int
    seconds: float  # spent in training so far
    config: dict[str, Any]
    data: str  # the prepared set's fingerprint
    teacher: str | None  # the hash of the teacher's model file


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Raises ValueError, with the reason, if the manifest cannot be trusted."""
        self.folder, path = folder, folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            intact = manifest.pop("sha256") == files.fingerprint(manifest)
        except FileNotFoundError:
            raise ValueError(f"{path} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise ValueError(f"{path} is damaged")
        manifest = formats.upgrade("checkpoint", manifest, path)
        self._renamed = manifest.get("renamed", {})
        self.progress: Progress = manifest["progress"]
        self.shards: dict[str, files.Seal] = manifest["shards"]
        self._places: dict[str, list[tuple[int, int, Any, str]]] = defaultdict(list)

    def index(self) -> "Checkpoint":
        """Read the shards' headers. Raises ValueError for a shard that has none."""
        for shard in self.shards:
            try:
                file = safe_open(self.folder / shard, "pt")
            except (SafetensorError, FileNotFoundError):
                raise ValueError(f"{self.folder / shard} is missing or damaged") from None
            for key in file.keys():  # noqa: SIM118
                stored, _, first = key.rpartition("@")
                kind, _, name = stored.partition("/")
                tensor = f"{kind}/{formats.tensor_name(name, self._renamed)}"
                [count] = file.get_slice(key).get_shape()
                self._places[tensor].append((int(first), count, file, key))
        return self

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
        return torch.cat(found)


def stored_config(run: Path) -> dict[str, Any] | None:
    """The settings in the newest checkpoint whose manifest is whole."""
    for folder in reversed(layout.checkpoint_folders(run)):
        with suppress(ValueError):
            return Checkpoint(folder).progress["config"]
    return None
