"""From a recipe's name or file, and the command line's overrides, to a checked config."""

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from t2i_dist.config import Config, flatten, suggest, validate
from t2i_dist.data.prepared import MANIFEST, Prepared
from t2i_dist.errors import UserError
from t2i_dist.methods import METHODS
from t2i_dist.runs import autoencoders, fine_tuning, presets
from t2i_dist.runs.checkpoint import stored_config

RECIPES = Path(__file__).parents[1] / "configs"
DEFAULT = "diffusion"
LARGEST_FILE = 1 << 16  # bytes
DEEPEST = 16  # sections in a key, and files that build on each other


def shipped_in(folder: Path) -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


def find(name: str, folder: Path, kind: str, beside: Path = Path()) -> Path:
    """A shipped file by its bare name, or else the user's own by its path."""
    shipped = shipped_in(folder)
    if name in shipped:
        return shipped[name]
    if not (beside / name).is_file():
        raise UserError(f"There is no {kind} or file named {name}. {suggest(name, list(shipped))}")
    return beside / name


def read_yaml(path: Path) -> dict[str, Any]:
    """`${...}` in a value stays text."""
    if path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{path} is too large for settings: the limit is {LARGEST_FILE:,} bytes.")
    content = io.BytesIO(path.read_bytes())
    try:
        values = OmegaConf.to_container(OmegaConf.load(content), resolve=False)
    except OSError:  # OmegaConf's word for a file that holds a bare number
        values = None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be settings.") from None
    except Exception as error:  # a bad tag, such as `!!int x`, can raise nearly anything
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not valid YAML: {reason}") from None
    if not values or not isinstance(values, dict):
        raise UserError(f"{path} must hold settings, as lines of `key: value`.")
    return {str(key): value for key, value in values.items()}


def assign(values: dict[str, Any], key: str, value: object) -> None:
    """Set a dotted key. A mapping is merged into what is there."""
    if isinstance(value, dict):
        for name, inner in value.items():
            assign(values, f"{key}.{name}", inner)
        return
    *sections, last = key.split(".")
    if len(sections) > DEEPEST:
        raise UserError(f"There is no setting {key[:60]}...")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[last] = value


class _Layers(NamedTuple):
    origin: str | None  # the nearest shipped recipe
    shipped: dict[str, Any]  # by dotted key
    given: dict[str, Any]  # by the user's own files


def _inherit(path: Path, heirs: tuple[Path, ...] = ()) -> _Layers:
    if path.resolve() in heirs:
        raise UserError(f"{path} is its own base.")
    if len(heirs) > DEEPEST:
        raise UserError(f"{heirs[0]} builds on more than {DEEPEST} other files.")
    own = read_yaml(path)
    base = own.pop("base", None if "method" in own else DEFAULT)
    layers = _Layers(None, {}, {})
    if base is not None:
        layers = _inherit(find(str(base), RECIPES, "recipe", path.parent), (*heirs, path.resolve()))
    if path.resolve().parent == RECIPES.resolve():
        return _Layers(path.stem, layers.shipped | flatten(own), {})
    return layers._replace(given=layers.given | flatten(own))


def _nest(*layers: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            assign(values, key, value)
    return values


def _same_recipe(stored: dict[str, Any], config: Config) -> bool:
    name = "origin" if stored.get("origin") else "recipe"
    may_take_latents = (
        config.method == "flow" and flatten(stored).get("model.backbone") == "transformer"
    )
    methods = (config.method, "latent") if may_take_latents else (config.method,)
    return stored[name] == getattr(config, name) and stored["method"] in methods


def _is_transformer(config: Config) -> bool:
    return config.method == "flow" and config.model.get("backbone") == "transformer"


def _latents(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The transformer and `latent-diffusion` take the set's autoencoder, unless given another."""
    path = Path(config.data.dir, autoencoders.FILE)
    if config.method != "latent" and ("method" in given or not _is_transformer(config)):
        return {}
    if config.teacher:
        return {"method": "latent"}
    own = {"method": "latent", "teacher": str(path), "data.dir": config.data.dir}
    return own if path.is_file() else {}


def _stated(given: dict[str, Any]) -> dict[str, Any]:
    """`preset=auto` states nothing: the choice that it leads to is what a run stores."""
    return {key: value for key, value in given.items() if (key, value) != ("preset", "auto")}


def _without_model(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("model.")}


def follows_data(config: Config) -> bool:
    return config.origin in (*presets.FOR_PICTURES, *presets.TOKENS)


def _fitted(shipped: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The shipped settings, as the set and any `start_from` model change them."""
    config = validate(Config, _nest(shipped, given))
    if not Path(config.data.dir, MANIFEST).is_file():
        return shipped | _latents(config, given)
    data, source = Prepared(Path(config.data.dir)), fine_tuning.source(config)
    knows_data = "data.dir" in given or not config.teacher  # or it takes its teacher's set later
    is_other = bool(source and knows_data and source.data != data.fingerprint)
    if source and (follows_data(config) or is_other):
        shipped = _without_model(shipped) | fine_tuning.inherited(source.spec)
    shipped = shipped | _latents(validate(Config, _nest(shipped, given)), given)
    chosen = presets.choose(validate(Config, _nest(shipped, given)), data.folder, given)
    found = shipped | (_without_model(chosen) if source else chosen)
    if source and is_other:
        found |= fine_tuning.on_other_data(source.spec, validate(Config, _nest(found, given)), data)
    return found


def by_key(overrides: Mapping[str, object] | Sequence[str]) -> dict[str, object]:
    """From nested or dotted values, or from words, whose values stay text until checked."""
    if isinstance(overrides, Mapping):
        values = flatten(overrides).items()
        return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values}
    found: dict[str, object] = {}
    for word in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, found[key] = word.partition("=")
        if not equals:
            raise UserError(f"Write settings as key=value, not {word!r}; a recipe is --config.")
    return found


def _names(path: Path, origin: str | None, given: dict[str, Any]) -> dict[str, Any]:
    recipe = given.get("recipe", path.stem)
    return {"recipe": recipe, "origin": origin, "run.dir": f"runs/{recipe}"}


def as_written(name: str) -> Config:
    """With every default filled in, but without a look at any set or run. It may lack a teacher."""
    path = find(name, RECIPES, "recipe")
    origin, shipped, given = _inherit(path)
    return _complete(validate(Config, _nest(_names(path, origin, given), shipped, given)))


def resolve(name: str = DEFAULT, overrides: Mapping[str, object] | Sequence[str] = ()) -> Config:
    """The shipped recipe, under the user's files, under the overrides.

    Some recipes also take a preset that suits the data, and `start_from` brings defaults too.
    If run.dir holds a run of that recipe, its stored settings take the shipped ones' place, so a
    release with other defaults still resumes it. Whoever prepares the set afterwards must call
    this again.
    """
    path = find(name, RECIPES, "recipe")
    origin, shipped, given = _inherit(path)
    given |= by_key(overrides)
    # A config that we wrote has its `origin`, and holds the steps that the minutes came to.
    if {"train.steps", "train.minutes"} <= given.keys() and "origin" not in given:
        raise UserError("Give train.minutes or train.steps, and not both.")
    names = _names(path, origin, given)
    config = validate(Config, _nest(names, shipped, given))
    latents = _latents(config, given)
    shipped |= presets.for_student(config, given)
    if (stored := stored_config(Path(config.run.dir))) and _same_recipe(stored, config):
        has_sets_own = Path(str(stored.get("teacher"))).name == autoencoders.FILE  # which may move
        with suppress(UserError):  # then the plain settings' own fault, or change, is reported
            own = latents if has_sets_own else {}
            return parse(_nest(flatten(stored), names, own, _stated(given)))
    return parse(_nest(_fitted(names | shipped, given), _stated(given)))


def _complete(config: Config) -> Config:
    if config.method not in (known := [name for name, kind in METHODS.items() if kind.trains]):
        hint = suggest(config.method, known)
        raise UserError(f"There is no method {config.method}. {hint}")
    model = METHODS[config.method].parse_settings(config.model)
    return config.model_copy(update={"model": model.model_dump(mode="json")})


def parse(values: object) -> Config:
    """Check a whole config, and fill in every default, the method's included."""
    config = _complete(validate(Config, values))
    method = METHODS[config.method]
    if method.teachers and not config.teacher:
        raise UserError(
            f"{config.recipe} builds on a run of the method {method.teachers[0]}. "
            "Train one, and name its folder with teacher=RUN."
        )
    if config.teacher and not method.teachers:
        raise UserError(f"{config.recipe} takes no teacher. Leave that setting out.")
    return config
