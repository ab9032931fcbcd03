"""Pretrained models that the user names: by their name on the hub, or as a folder.

Only configs, vocabularies and safetensors are fetched, so no code comes with them.
"""

import importlib.util
import json
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from t2i_dist.errors import UserError
from t2i_dist.runtime import files, weights

LOCAL = "folder:"
HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
VOCABULARIES = ("*.json", "*.model", "*.txt")


def require_extra(purpose: str, *modules: str) -> None:
    if absent := [name for name in modules if not importlib.util.find_spec(name)]:
        raise UserError(
            f"{purpose} needs {' and '.join(absent)}. "
            'In a clone of t2i-dist, run: pip install ".[pretrained]"'
        )
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # those are code from the network


def _note(identity: str) -> Path:
    return files.cache_folder() / "models" / files.fingerprint(identity)[:32]


@cache
def identify(model: str) -> str:
    """The name that sets and model files store. A folder's is a hash, and never its path.

    The folder's place is noted in the user's cache.
    """
    place = Path(model).resolve()
    if not place.is_dir():
        if not HUB_NAME.fullmatch(model):
            raise UserError(f"{model} is neither a folder nor a name on the hub, as OWNER/MODEL.")
        return model
    if not (tensors := sorted(place.glob("*.safetensors"))):
        raise UserError(f"{model} has no .safetensors file. Pickled weights could run code.")
    identity = LOCAL + files.fingerprint([files.seal(path) for path in tensors])[:16]
    files.write(_note(identity), os.fsencode(place))
    return identity


def folder(identity: str, needed: str, *patterns: str) -> Path:
    """With the files that match. Only if `needed` is not in the cache is the network used."""
    if identity.startswith(LOCAL):
        with suppress(OSError):
            if (place := Path(os.fsdecode(_note(identity).read_bytes()))).is_dir():
                return place
        raise UserError(
            f"The pretrained model {identity} came from a folder, which is not known here. "
            "Run `t2i-dist fetch FOLDER` once."
        )
    from huggingface_hub import constants, snapshot_download

    if not HUB_NAME.fullmatch(identity):
        raise UserError(f"{identity!r} is not the name of a pretrained model.")
    # The hub's cache cannot tell a whole download from an interrupted one, so this mark does.
    mark = _note(json.dumps([constants.HF_HUB_CACHE, identity, needed, patterns]))
    with suppress(OSError):
        if any((place := Path(os.fsdecode(mark.read_bytes()))).glob(needed)):
            return place
    weights.cap_timeout()
    try:
        place = Path(snapshot_download(identity, allow_patterns=[needed, *patterns]))
    except (OSError, ValueError) as error:
        raise weights.missing(identity, f"t2i-dist fetch {identity}") from error
    with suppress(OSError):  # a read-only home folder only means asking the hub again
        files.write(mark, os.fsencode(place))
    return place


def configs(identity: str) -> dict[str, dict[str, Any]]:
    """Its small JSON files that describe it, by name."""
    found = {}
    for path in folder(identity, "*config.json").glob("*config.json"):
        try:
            found[path.name] = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise UserError(f"{path} is not a model's config.") from None
    return found
