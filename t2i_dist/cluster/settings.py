"""A cluster profile: what a job asks for, and of whom."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, ConfigDict, Field

from t2i_dist.config import Auto, Count, Name, Section, Whole, validate
from t2i_dist.errors import UserError
from t2i_dist.runs import recipes
from t2i_dist.runtime import hardware

PROFILES = Path(__file__).with_name("profiles")


def _one_line(text: str) -> str:
    """A second line would leave its `#SBATCH` comment, and be run."""
    if not text.isprintable():
        raise ValueError("it must be one line of text")
    return text


type Line = Annotated[str, AfterValidator(_one_line)]
type Option = Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")]


class Cluster(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # accounts are often numbers

    scheduler: Literal["slurm", "local"] = "slurm"
    nodes: Count = 1
    gpus_per_node: Whole = 0
    gpu_type: Line = ""
    ranks_per_node: Auto | Count = "auto"
    cpus_per_rank: Auto | Count = "auto"
    memory_gb: Auto | Count = "auto"
    minutes: Count = 240
    warning_seconds: Annotated[int, Field(ge=1, le=65535)] = 120
    partition: Line = ""
    account: Line = ""
    qos: Line = ""
    constraint: Line = ""
    at_once: Count = 256
    setup: str = ""
    sbatch: dict[Option, Line | bool] = Field(default_factory=dict)
    log_root: Name | None = None

    @property
    def local(self) -> bool:
        return self.scheduler == "local"

    @property
    def tasks(self) -> int:
        """The ranks on each node."""
        if self.ranks_per_node != "auto":
            return self.ranks_per_node
        return max(1, torch.cuda.device_count() if self.local else self.gpus_per_node)

    @property
    def cpus(self) -> int:
        """The cores of each rank."""
        if self.cpus_per_rank != "auto":
            return self.cpus_per_rank
        return max(1, hardware.cores() // self.tasks) if self.local else 4


def resolve(name: str, overrides: Sequence[str] = ()) -> Cluster:
    values = recipes.read_yaml(recipes.find(name, PROFILES, "cluster profile"))
    for override in overrides:
        key, _, value = override.removeprefix("cluster.").partition("=")
        recipes.assign(values, key, value)
    cluster = validate(Cluster, values, "cluster.")
    if cluster.local and cluster.nodes > 1:
        raise UserError("This machine is one node. For more ranks, set cluster.ranks_per_node.")
    if not cluster.local and 0 < cluster.gpus_per_node < cluster.tasks:
        raise UserError(
            f"cluster.ranks_per_node={cluster.tasks} needs a GPU for each rank, and "
            f"cluster.gpus_per_node is {cluster.gpus_per_node}. Change one of them."
        )
    if not cluster.local and cluster.warning_seconds >= 60 * cluster.minutes:
        raise UserError(
            f"cluster.minutes={cluster.minutes} leaves no time before the warning, which comes "
            f"{cluster.warning_seconds} s early. Raise it, or lower cluster.warning_seconds."
        )
    return cluster
