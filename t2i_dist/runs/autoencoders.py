"""A prepared set's autoencoder: a model file in its folder, with the latents that it made."""

import os
from pathlib import Path
from typing import cast

from t2i_dist.config import Sampling
from t2i_dist.data.latents import Latents
from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import UserError
from t2i_dist.methods.autoencoding import Autoencoding
from t2i_dist.models import pretrained_codec
from t2i_dist.models.pretrained_codec import PretrainedSettings
from t2i_dist.runs import layout, model_file
from t2i_dist.runs.model_file import Metadata, ModelFile, ModelSpec
from t2i_dist.runtime import files, hub
from t2i_dist.runtime.world import World

FILE = "autoencoder.safetensors"

type Named = Path | PretrainedSettings  # the model file of a run of ours, or someone else's


def latents_path(data: Prepared, codec: object, flip: bool, otherwise: Path) -> Path:
    """In the set's folder, for all runs to share, unless that is read-only."""
    name = f"latents-{files.fingerprint([data.fingerprint, codec, flip])[:16]}.bin"
    shared = (data.folder / name).exists() or os.access(data.folder, os.W_OK)
    return (data.folder if shared else otherwise) / name


def find(name: str) -> Named:
    """What `--autoencoder` names, checked and downloaded before any other work."""
    if (
        Path(name).is_file()
        or Path(name, layout.MODEL).is_file()
        or layout.is_checkpoint(Path(name))
    ):
        metadata = model_file.read(Path(name)).metadata
        if metadata.spec.method != "autoencoder":
            raise UserError(f"{name} is a run of {metadata.recipe}, and not of autoencoder.")
        return model_file.locate(Path(name))
    if not (settings := pretrained_codec.describe(hub.identify(name))):
        raise UserError(f"--autoencoder {name} is neither a diffusers AutoencoderKL nor a run.")
    pretrained_codec.download(settings.identity)
    return settings


def _install(data: Prepared, named: Named) -> None:
    path = data.folder / FILE
    draft = files.draft_of(path)
    try:
        if isinstance(named, Path) and layout.is_checkpoint(named.parent):
            model_file.read(named).save(draft)
        elif isinstance(named, Path):
            files.write(draft, named.read_bytes())
        else:
            settings = named.model_dump()
            spec = ModelSpec(
                method="pretrained", model=settings, shape=data.shape, sample=Sampling()
            )
            metadata = Metadata(recipe=named.identity, spec=spec, step=0, data="", prompts=())
            ModelFile(metadata, {}, {}).save(draft)
        cast(Autoencoding, model_file.read(draft).method()).codec.latent_shape(data.shape)
        if path.exists() and files.seal(path) != files.seal(draft):
            raise UserError(
                f"{data.folder} already has another autoencoder, which its runs need. "
                f"To replace it, remove {path}."
            )
        files.commit(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def add(data: Prepared, named: Named, world: World) -> None:
    """A collective, which carries on after a kill."""
    world.first(lambda: _install(data, named))
    path = data.folder / FILE
    codec = cast(Autoencoding, model_file.read(path).method().to(world.device)).codec
    latents = latents_path(data, files.seal(path)["sha256"], False, data.folder)
    Latents(latents, codec.encode, data.train, False, world)
    height, width = (shape := codec.latent_shape(data.shape)).sides
    world.say(
        f"Stored latents of {width}×{height}×{shape.channels}. To train on them: "
        f"t2i-dist train --config transformer data.dir={data.folder}"
    )
