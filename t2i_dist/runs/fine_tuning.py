"""The defaults of a run with `start_from`: its networks, and gentler rates on other data."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from t2i_dist.config import Config, flatten
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.methods import METHODS
from t2i_dist.methods.autoencoding import Autoencoding
from t2i_dist.methods.flow import Flow
from t2i_dist.models.layers import Sides, halvings, shrunk
from t2i_dist.models.unet import LARGEST_CORE_SIDE
from t2i_dist.runs import model_file, presets
from t2i_dist.runs.model_file import Metadata, ModelSpec

type Settings = dict[str, Any]  # by dotted key

FOLLOW_THE_DATA = ("patch", "latent_side", "finishing_share")  # of model.*
RATE_SHARE = 0.5  # of the recipe's learning rates
MOST_EPOCHS = 40
WARMUP_SHARE = 0.1  # of the steps, at most
PATCHES = range(1, 9)  # that the U-Net takes


def related(first: str, second: str) -> bool:
    """Whether two methods have the same networks and settings, as `flow` and `latent` do."""
    flows = (name in METHODS and issubclass(METHODS[name], Flow) for name in (first, second))
    return first == second or all(flows)


def source(config: Config) -> Metadata | None:
    """The model whose settings the run takes. The preflight reports one that is of no use."""
    method = METHODS.get(config.method)
    if not (config.start_from and method) or (method.teachers and method.shares_teachers_data):
        return None  # the networks of `distill` and `guide` follow their teacher
    with suppress(UserError):
        found = model_file.read(Path(config.start_from)).metadata
        own = found.spec.model.get("backbone")
        if related(found.spec.method, config.method) and config.model.get("backbone", own) == own:
            return found
    return None


def inherited(spec: ModelSpec) -> Settings:
    own = METHODS[spec.method].parse_settings(spec.model)
    return flatten(own.model_dump(mode="json"), "model.")


def _denoised(shape: Shape, teacher: ModelSpec | None) -> Sides:
    """The sides of what a backbone is given."""
    if teacher and not (codec := teacher.build()).generates:
        return cast(Autoencoding, codec).codec.latent_shape(shape).sides
    return shape.sides


def _unet_patch(old: Sides, patch: int, new: Sides) -> int:
    """The one that keeps the U-Net's maps nearest their size, so that its inner layers all fit."""

    def levels(maps: Sides) -> int:
        return halvings(maps, LARGEST_CORE_SIDE) * (max(maps) > LARGEST_CORE_SIDE)

    def distance(candidate: int) -> tuple[int, float]:
        maps = shrunk(new, candidate)
        return abs(levels(maps) - levels(before)), abs(
            math.log(math.prod(maps) / math.prod(before))
        )

    before = shrunk(old, patch)
    return min(sorted(PATCHES, key=lambda each: each != patch), key=distance)


def _resized(spec: ModelSpec, config: Config, shape: Shape) -> Settings:
    """The model settings that follow the image's size."""
    if spec.method == "autoencoder":
        factor = 2 ** halvings(spec.shape.sides, spec.model["latent_side"])
        return {"model.latent_side": min(128, max(2, *shrunk(shape.sides, factor)))}
    if not related(spec.method, "flow"):
        return {}
    teacher = model_file.read(Path(config.teacher)).metadata.spec if config.teacher else None
    old, new = _denoised(spec.shape, spec.teacher), _denoised(shape, teacher)
    found: Settings = {"model.finishing_share": 0.0} if teacher else {}
    if spec.model["backbone"] == "unet":
        found["model.patch"] = _unet_patch(old, spec.model["patch"], new)
    if not spec.model.get("unshifted_side"):  # a larger image needs more noise, as in presets.py
        shift = 0.25 * math.log(math.prod(new) / math.prod(old))
        found["model.time_mean"] = round(spec.model["time_mean"] + shift, 2)
    return found


def on_other_data(spec: ModelSpec, config: Config, data: Prepared) -> Settings:
    """`config` is what the run would be from scratch, but for its model settings."""
    found = flatten(spec.sample.model_dump(mode="json", exclude={"size"}), "sample.")
    with suppress(UserError):  # the preflight reports a teacher that is of no use
        found |= _resized(spec, config, data.shape)
    most = max(presets.FEWEST_STEPS, MOST_EPOCHS * len(data.train) // config.train.batch_size)
    steps = min(most, config.train.steps)
    return found | {
        "train.steps": steps,
        "optim.lr": float(f"{RATE_SHARE * config.optim.lr:.3g}"),
        "optim.muon_lr": float(f"{RATE_SHARE * config.optim.muon_lr:.3g}"),
        "optim.warmup": min(config.optim.warmup, math.ceil(WARMUP_SHARE * steps)),
        "log.held_out_every": min(config.log.held_out_every, max(1, steps // 10)),
    }
