"""The text encoders, by the name that `prepare --text` takes."""

from pathlib import Path

from t2i_dist.config import suggest
from t2i_dist.errors import UserError
from t2i_dist.runtime import hub
from t2i_dist.text.base import PretrainedEncoder, TextEncoder, TextSpec
from t2i_dist.text.clip import Clip
from t2i_dist.text.open_clip_towers import OpenClipTower
from t2i_dist.text.t5 import T5

ENCODERS: dict[str, type[TextEncoder]] = {
    "clip": Clip,
}
FAMILIES: tuple[type[PretrainedEncoder], ...] = (OpenClipTower, T5)


def pretrained(identity: str) -> type[PretrainedEncoder] | None:
    for family in FAMILIES:
        if spec := family.describe(identity):
            return family.member(spec)
    return None


def by_name(name: str) -> type[TextEncoder]:
    """One of `ENCODERS`, or a pretrained model's name on the hub, or its folder."""
    if name in ENCODERS:
        return ENCODERS[name]
    if "/" not in name and not Path(name).is_dir():
        raise UserError(
            f"There is no text encoder {name}. {suggest(name, list(ENCODERS))}\n"
            "Others go by their folder, or their name on the hub, such as google/flan-t5-base."
        )
    if encoder := pretrained(hub.identify(name)):
        return encoder
    raise UserError(f"--text {name} is neither an open_clip model nor a T5.")


def by_spec(spec: TextSpec) -> type[TextEncoder]:
    """The encoder that made a stored set's or model's features."""
    kind, _, identity = spec.name.partition(":")
    named = pretrained(identity) if kind in (family.kind for family in FAMILIES) else None
    for encoder in filter(None, (named, *ENCODERS.values())):
        if encoder.spec == spec:
            return encoder
    raise UserError(f"This release has no text encoder {spec.name}. Upgrade t2i-dist.")
