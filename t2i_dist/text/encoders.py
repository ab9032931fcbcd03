"""The text encoders, by the name that `prepare --text` takes."""

from t2i_dist.config import suggest
from t2i_dist.errors import UserError
from t2i_dist.text.base import TextEncoder, TextSpec
from t2i_dist.text.clip import Clip

ENCODERS: dict[str, type[TextEncoder]] = {
    "clip": Clip,
}


def by_name(name: str) -> type[TextEncoder]:
    if name not in ENCODERS:
        raise UserError(f"There is no text encoder {name}. {suggest(name, list(ENCODERS))}")
    return ENCODERS[name]


def by_spec(spec: TextSpec) -> type[TextEncoder]:
    """The encoder that made a stored set's or model's features."""
    for encoder in ENCODERS.values():
        if encoder.spec == spec:
            return encoder
    raise UserError(f"This release has no text encoder {spec.name}. Upgrade t2i-dist.")
