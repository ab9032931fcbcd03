"""Handing an order to submitit."""

import io
import os
import shlex
import shutil
import signal
import textwrap
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from t2i_dist.cluster.orders import Order
from t2i_dist.cluster.settings import Cluster
from t2i_dist.cluster.task import Main, Task, perform
from t2i_dist.errors import UserError
from t2i_dist.runtime import files

NO_LIMIT = 10**8  # minutes


class _Slurm(submitit.SlurmExecutor):
    def __init__(self, order: Order, cluster: Cluster) -> None:
        super().__init__(order.folder)
        gres = ":".join(filter(None, ["gpu", cluster.gpu_type, str(cluster.gpus_per_node)]))
        places = cluster.model_dump(include={"partition", "account", "qos", "constraint"})
        switches = {"true": True, "false": False}
        extra = {name: switches.get(str(value), value) for name, value in cluster.sbatch.items()}
        extra = {name: value for name, value in extra.items() if value is not False}
        self.update_parameters(
            job_name=order.name,
            nodes=cluster.nodes,
            ntasks_per_node=cluster.tasks,
            cpus_per_task=cluster.cpus,
            gres=gres if cluster.gpus_per_node else None,
            mem=None if cluster.memory_gb == "auto" else f"{cluster.memory_gb}G",
            time=cluster.minutes,
            signal_delay_s=cluster.warning_seconds,
            array_parallelism=cluster.at_once,
            setup=cluster.setup.splitlines() or None,
            wckey=None,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, **extra},
            # Since Slurm 22.05, srun does not inherit the job's CPUs for each task.
            srun_args=["--kill-on-bad-exit=1", f"--cpus-per-task={cluster.cpus}"],
            **{name: value or None for name, value in places.items()},
        )

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def script(self, count: int) -> str:
        self.parameters["map_count"] = count if count > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, uid="")


def preview(order: Order, cluster: Cluster) -> str:
    """The sbatch script, and as comments the commands that it would run."""
    runs = [
        f"On {cluster.nodes} × {cluster.tasks} ranks: {shlex.join(['t2i-dist', *task.words])}"
        for task in order.tasks
    ]
    notes = textwrap.indent("\n".join([*runs, f"Logs: {order.folder}"]), "# ")
    return notes if cluster.local else f"{_Slurm(order, cluster).script(len(runs))}\n{notes}"


def _make_private(folder: Path) -> None:
    """The job unpickles what it finds here, so nobody else may be able to put it there."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
        raise UserError(f"{folder} is another user's. Name your own with cluster.log_root.")
    folder.chmod(0o700)


def _announce(verb: str, job: submitit.Job[Any], task: Task) -> None:
    purpose = f" for {task.run}" if task.run else ""
    print(f"{verb} job {job.job_id}{purpose}. Log: {job.paths.stdout}", flush=True)


def _queue(order: Order, cluster: Cluster, main: Main) -> None:
    work = partial(perform, main, threads=cluster.cpus, variables={})
    try:
        with redirect_stderr(io.StringIO()):  # submitit prints sbatch's error, and raises it too
            jobs = _Slurm(order, cluster).map_array(work, order.tasks)
    except FailedJobError as error:
        reason = " ".join(str(error).split()).replace("sbatch: error: ", "")
        raise UserError(
            f"Slurm refused the job: {reason}\n"
            "Fit the profile to your cluster, with keys such as cluster.partition=NAME."
        ) from None
    for job, task in zip(jobs, order.tasks, strict=True):
        _announce("Submitted", job, task)


def _run_here(order: Order, cluster: Cluster, main: Main, task: Task) -> None:
    """Wait for the job, as this machine has no queue to keep a sweep's runs from colliding."""
    executor = submitit.LocalExecutor(order.folder)
    executor.update_parameters(
        tasks_per_node=cluster.tasks, timeout_min=NO_LIMIT, stderr_to_stdout=True
    )
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}  # submitit resets it
    # Inherited: on Ctrl-C, submitit's controller would give the ranks only a second to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    job = executor.submit(perform, main, task, cluster.cpus, gpus)
    job.paths.result_pickle.unlink(missing_ok=True)  # the id is a process's, and may recur
    stops: list[int] = []

    def stop(number: int, frame: object) -> None:
        stops.append(number)
        if not job.done():
            os.kill(int(job.job_id), signal.SIGTERM)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    _announce("Running", job, task)
    job.wait()
    if stops:
        print(f"Stopped job {job.job_id}.")
        raise SystemExit(128 + stops[0])
    if not job.paths.result_pickle.exists() or job.task(0).exception():
        raise UserError(f"Job {job.job_id} did not finish. See {job.paths.stdout}")
    print(f"Job {job.job_id} has finished.")


def submit(order: Order, cluster: Cluster, main: Main) -> None:
    if not cluster.local and not (shutil.which("sbatch") and shutil.which("srun")):
        raise UserError("There is no Slurm here. Submit from a login node, or use --cluster local.")
    _make_private(order.folder)
    for path, text in order.frozen.items():
        files.write(path, text.encode())
    if cluster.local:
        for task in order.tasks:
            _run_here(order, cluster, main, task)
    else:
        _queue(order, cluster, main)
