"""What each rank of a submitted job runs. It imports torch late, to listen for signals first."""

import os
import signal
import subprocess
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import submitit

from t2i_dist.runs import layout
from t2i_dist.runtime import signals

WARNED, TERMINATED = 128 + signal.SIGUSR2, 128 + signal.SIGTERM  # exit statuses of `train`
PORTS = range(20000, 32000)  # below those that the kernel hands out by itself

type Main = Callable[[list[str]], None]  # runs a `t2i-dist` command, given its arguments


class Task(NamedTuple):
    words: list[str]  # what follows `t2i-dist`
    run: str | None = None  # the folder that it trains in


def _rank_variables(job: submitit.JobEnvironment) -> dict[str, str]:
    port = PORTS[zlib.crc32(job.job_id.encode()) % len(PORTS)]
    return {
        "MASTER_ADDR": job.hostnames[0] if job.num_nodes > 1 else "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(job.global_rank),
        "WORLD_SIZE": str(job.num_tasks),
        "LOCAL_RANK": str(job.local_rank),
        "LOCAL_WORLD_SIZE": str(job.num_tasks // job.num_nodes),
    }


def _slurm(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        reason = " ".join(done.stderr.split())
        sys.exit(f"Error: {words[0]} failed: {reason}\nThe run is saved. Submit it again.")
    return done.stdout


def requeue_if_due(job_id: str, status: int, steps: int) -> None:
    """Requeue a job that a signal stopped after `steps` steps, or else exit as failed."""
    # Pre-emption and scancel both send TERM, and requeueing would revive a cancelled job.
    found = _slurm("squeue", "--noheader", "--states=all", "-j", job_id, "-O", "State,PreemptTime")
    state, _, preempt_time = found.strip().partition(" ")
    preempted = any(map(str.isdigit, preempt_time))
    if state != "RUNNING" or not (preempted or status == WARNED):
        sys.exit(status)
    if not preempted and steps <= 1:  # a run takes one step even if it is stopped before it starts
        sys.exit(
            "Error: The time ran out before training got going, so the job is not requeued.\n"
            "Raise cluster.minutes, and submit it again."
        )
    print(f"Requeueing job {job_id}: {'pre-empted' if preempted else 'time limit'}.", flush=True)
    _slurm("scontrol", "requeue", job_id)


def perform(main: Main, task: Task, threads: int, variables: Mapping[str, str | None]) -> None:
    """Failures leave as `SystemExit`: submitit would print any other with a traceback."""
    job = submitit.JobEnvironment()
    on_slurm = job.cluster == "slurm"
    # In place of submitit's handlers, which would exit mid-step. An evaluation that is pre-empted
    # goes on until Slurm kills it, since only then is it requeued.
    signals.listen(signal.SIGTERM, signal.SIGUSR2)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    if not on_slurm and not task.run:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    for name, value in {**variables, **_rank_variables(job)}.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    start = layout.last_step(Path(task.run)) if task.run else 0
    try:
        main(task.words)
    except SystemExit as stop:
        if not (on_slurm and task.run and stop.code in (WARNED, TERMINATED)):
            raise
        if job.global_rank == 0:
            steps = layout.last_step(Path(task.run)) - start
            requeue_if_due(job.job_id, int(stop.code), steps)
        sys.exit(0)  # another rank's bad exit would have srun kill rank 0 before it has decided
