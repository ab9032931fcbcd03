"""What to submit, checked as far as it can be before it waits in a queue."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from t2i_dist.cluster.settings import Cluster
from t2i_dist.cluster.task import Task
from t2i_dist.config import Config, parse_metrics
from t2i_dist.data import downloads
from t2i_dist.data.options import Options
from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator, job
from t2i_dist.runs import autoencoders, layout, model_file, recipes, training_set
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World
from t2i_dist.text import encoders
from t2i_dist.training import inputs, preflight, run_folder

EVALUATIONS = Path("runs/evaluate")  # for the logs, when the subject is not a run's folder
PREPARATIONS = Path("runs/prepare")


class Order(NamedTuple):
    name: str
    folder: Path  # for the logs, and submitit's own files
    tasks: list[Task]  # several make a job array
    frozen: dict[Path, str]  # recipes to write, which the tasks read


def _plain(text: str) -> str:
    return re.sub(r"[^\w.=,+-]", "_", text)


def _log_folder(default: Path, cluster: Cluster) -> Path:
    folder = Path(cluster.log_root or default).absolute() / layout.SLURM_LOGS
    if re.search(r"[%\\\n]", str(folder)):  # Slurm and submitit read these as patterns
        raise UserError(
            f"Logs cannot go in {str(folder)!r}, a path with a %, a backslash or a line break. "
            "Name another folder with cluster.log_root."
        )
    return folder


def combinations(sweeps: Sequence[str]) -> list[tuple[str, ...]]:
    """The overrides of each run. Values stay text, and a comma in brackets belongs to a list."""
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        values = re.split(r",(?![^\[]*\])", text)
        if not all(values):
            raise UserError(f"Write a sweep as --sweep run.seed=0,1,2, not {sweep!r}.")
        if key == "run.dir" or key.startswith("cluster."):
            raise UserError(f"{key} cannot be swept: an array has one root folder and one profile.")
        if key in axes:
            raise UserError(f"{key} is swept twice. Give all its values to one --sweep.")
        axes[key] = [f"{key}={value}" for value in values]
    return list(itertools.product(*axes.values()))


def _checked(recipe: str, overrides: Sequence[str], ranks: int, dry_run: bool) -> Config:
    config = inputs.with_teachers_data(recipes.resolve(recipe, overrides))
    preflight.check_ranks(config, ranks)
    run_folder.check_owner(Path(config.run.dir))
    if not inputs.lacks_default_data(config):
        preflight.peek_at_start(config, preflight.check(config, ranks), World(torch.device("cpu")))
    elif dry_run:
        preflight.check_before_mnist(config)
    else:
        inputs.prepare_default()  # here, as compute nodes are often offline
        return _checked(recipe, overrides, ranks, dry_run)
    return config


def training(
    recipe: str, overrides: Sequence[str], sweeps: Sequence[str], cluster: Cluster, dry_run: bool
) -> Order:
    points = combinations(sweeps)
    first = recipes.resolve(recipe, [*overrides, *points[0]])
    root = Path(first.run.dir)
    runs = {root / _plain(",".join(point)): point for point in points}
    if len(runs) < len(points):
        raise UserError("Two runs of the sweep would share a folder. Give each value once.")
    order = Order(_plain(first.recipe), _log_folder(root, cluster), [], {})
    for run, point in runs.items():
        settings = [*overrides, *point, f"run.dir={run}"]
        config = _checked(recipe, settings, cluster.nodes * cluster.tasks, dry_run)
        # The job reads a copy, as the recipe's file may be edited while it waits. Paths go on the
        # command line, where nothing can take them for YAML.
        values = config.model_dump(mode="json")
        paths = {
            "run.dir": values["run"].pop("dir"),
            "data.dir": values["data"].pop("dir"),
            "teacher": values.pop("teacher"),
        }
        copy = order.folder / f"recipe-{files.fingerprint(values)[:12]}.yaml"
        order.frozen[copy] = yaml.safe_dump(values, sort_keys=False)
        words = [f"{key}={path}" for key, path in paths.items() if path]
        order.tasks.append(Task(["train", "--config", str(copy), *words], config.run.dir))
    return order


def evaluation(words: list[str], options: Mapping[str, Any], cluster: Cluster) -> Order:
    """`options` are the `words` of the `evaluate` command, parsed."""
    target = options["target"]
    if not target.exists():
        raise UserError(f"{target} does not exist, so there is nothing to evaluate yet.")
    data = Prepared(options["data"]) if options["data"] else None
    if is_run := job.Request(target).is_run:
        metadata = model_file.read(target).metadata
        data = data or training_set.require(target, metadata)
    evaluator.chosen_metrics(parse_metrics(options["metrics"]), data)
    folder = _log_folder(target if is_run and target.is_dir() else EVALUATIONS, cluster)
    return Order("evaluate", folder, [Task(words)], {})


def preparation(words: list[str], options: Mapping[str, Any], cluster: Cluster) -> Order:
    """Downloads here, as compute nodes are often offline."""
    own = dict(options)
    source, _, autoencoder = (own.pop(name) for name in ("source", "out", "autoencoder"))
    encoders.by_name(Options(**own).text).download()
    if not Path(source).exists() and source != "mnist":
        if source not in downloads.DOWNLOADS:
            raise UserError(f"{source} does not exist, so there is nothing to prepare.")
        downloads.fetch(downloads.DOWNLOADS[source])
    if autoencoder:
        autoencoders.find(autoencoder)
    return Order("prepare", _log_folder(PREPARATIONS, cluster), [Task(words)], {})
