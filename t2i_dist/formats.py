"""Format versions, and the migrations that bring old files up to date as they are read.

Stored files are never rewritten. A migration takes a file's JSON header from one version to the
next. It spells out the values of its day, since the rest of the package moves on.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from t2i_dist.errors import UserError

VERSION = 2
# What reading a header that no release wrote can raise.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, RecursionError)

type Header = dict[str, Any]
type Kind = Literal["set", "checkpoint", "model"]

_CLIP_1 = {"width": 512, "length": 77, "pooled": True, "start_marks": 1}
_FLOW_METHODS_1 = ("flow", "latent")


def _set_1(manifest: Header) -> Header:
    """Images have a height and a width, and the text encoder is described in full."""
    kept = {key: value for key, value in manifest.items() if key != "size"}
    text = {"name": manifest["text_encoder"], **_CLIP_1}
    return kept | {"height": manifest["size"], "width": manifest["size"], "text_encoder": text}


def _settings_1(owner: Header) -> Header:
    """Flow models name their backbone."""
    named = {"backbone": "unet"} if owner["method"] in _FLOW_METHODS_1 else {}
    return owner | {"model": named | owner["model"]}


def _renamed_1(owner: Header, prefix: str = "") -> dict[str, str]:
    """A flow model's network was called `unet`."""
    own = {f"{prefix}unet": f"{prefix}denoiser"} if owner["method"] in _FLOW_METHODS_1 else {}
    teacher = owner.get("teacher")
    return own | (_renamed_1(teacher, f"{prefix}teacher.") if isinstance(teacher, dict) else {})


def _checkpoint_1(manifest: Header) -> Header:
    config = manifest["progress"]["config"]
    progress = manifest["progress"] | {"config": _settings_1(config)}
    progress |= {"first_steps": config["train"]["steps"], "first_loss": None}
    return manifest | {"progress": progress, "renamed": _renamed_1(config)}


def _spec_1(blueprint: Header, encoder: str) -> Header:
    size, channels, classes, captioned = blueprint["shape"]
    shape = {"height": size, "width": size, "channels": channels, "classes": classes}
    shape |= {"captioned": captioned, "text": {"name": encoder, **_CLIP_1}}
    teacher = blueprint["teacher"] and _spec_1(blueprint["teacher"], encoder)
    return _settings_1(blueprint) | {"shape": shape, "teacher": teacher}


def _model_1(metadata: Header) -> Header:
    """The `blueprint` becomes the `spec`, whose shape holds the text encoder."""
    kept = {k: v for k, v in metadata.items() if k not in ("blueprint", "text_encoder")}
    spec = _spec_1(metadata["blueprint"], metadata["text_encoder"])
    return kept | {"spec": spec, "renamed": _renamed_1(spec)}


MIGRATIONS: dict[int, dict[Kind, Callable[[Header], Header]]] = {
    1: {"set": _set_1, "checkpoint": _checkpoint_1, "model": _model_1},
}


def release() -> str:
    """This package's version, for the record in scores and model cards."""
    from importlib import metadata

    try:
        return metadata.version("t2i-dist")
    except metadata.PackageNotFoundError:  # run from its source
        return "unknown"


def upgrade(kind: Kind, header: Header, path: Path) -> Header:
    """The header as this release would write it. Its `format_version` stays the file's own.

    Where tensors have new names, the result lists them under `renamed`: see `tensor_name`.
    A header that no release wrote raises one of `MALFORMED`.
    """
    version = header["format_version"]
    if version > VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}. Upgrade t2i-dist."
        )
    for old in range(version, VERSION):
        header = MIGRATIONS[old][kind](header)
    return header


def tensor_name(stored: str, renamed: dict[str, str]) -> str:
    """Today's name of a stored tensor. `renamed` maps old module paths to new ones."""
    for old, new in renamed.items():
        if stored == old or stored.startswith(f"{old}."):
            return new + stored.removeprefix(old)
    return stored
