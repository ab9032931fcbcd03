"""All of the `prepare` command: the set, and then its latents."""

__lazy_modules__ = ["t2i_dist.models.pretrained_codec", "t2i_dist.runs.autoencoders"]

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from t2i_dist.data.pairs import Pair, as_tar
from t2i_dist.data.prepare import Options
from t2i_dist.data.prepare import prepare as prepare_set
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.showcase import looks_like_digits
from t2i_dist.errors import UserError
from t2i_dist.models.pretrained_codec import describe, download
from t2i_dist.runs.autoencoders import add, find
from t2i_dist.runtime import hub, weights
from t2i_dist.runtime.world import World
from t2i_dist.text import encoders


def _fetch_resnet(data: Prepared) -> None:
    """Now, so that the default recipes then train offline."""
    try:
        if not looks_like_digits(data):
            weights.RESNET.path()
    except UserError as error:
        print(f"The set is ready, but `diffusion` and `dcgan` will need one more file. {error}")


def _prepare_pairs(source: Iterable[Pair], out: Path, options: Options, world: World) -> None:
    """Only rank 0 goes through its iterable."""
    with ExitStack() as stack:

        def write() -> Path:
            options.check_for_pairs()
            return stack.enter_context(as_tar(source, out))

        prepare_set(str(world.first(write)), out, options, world, "Found (image, caption) pairs.")


def prepare(
    source: str | os.PathLike[str] | Iterable[Pair],
    out: Path,
    options: Options,
    autoencoder: str | None,
    world: World,
) -> None:
    """A collective. A finished set can be given its autoencoder by the same command."""
    named = world.first(lambda: find(autoencoder)) if autoencoder else None
    if isinstance(source, str | os.PathLike):
        prepare_set(os.fspath(source), out, options, world)
    else:
        _prepare_pairs(source, out, options, world)
    world.first(lambda: _fetch_resnet(Prepared(out)))
    if named:
        add(Prepared(out), named, world)


def fetch(model: str) -> Path | None:
    """Download a pretrained text encoder or autoencoder, or note the folder that holds one."""
    identity = hub.identify(model)
    if encoder := encoders.pretrained(identity):
        return encoder.download()
    if describe(identity):
        return download(identity)
    raise UserError(f"{model} is not an open_clip model, a T5 or a diffusers AutoencoderKL.")
