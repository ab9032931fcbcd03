import signal
import sys
import time

import psutil

import jobs

KILLED = -signal.SIGALRM
ALONE = """
import ctypes, os, signal, time
from t2i_dist.runtime import progress, signals, watchdog

def work():
    {}

signals.listen()
with watchdog.watch(2, rank=5):
    work()
"""


def alone(*lines):
    return jobs.start([sys.executable, "-c", ALONE.format("\n    ".join(lines))])


def test_every_kind_of_stall_is_reported_with_its_stack():
    stalls = [
        ["time.sleep(999)"],
        ["os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(999)"],  # it is woken to report
        ["ctypes.PyDLL(None).sleep(999)"],  # which keeps the interpreter's lock
        ["os.kill(os.getpid(), signal.SIGTERM)", "time.sleep(999)"],
        [
            "watchdog.START_UP = 1",
            "signal.raise_signal(15)",
            "with watchdog.slow(): time.sleep(999)",
        ],
    ]
    processes = [alone("watchdog.step_done()", *lines) for lines in stalls]
    for output in jobs.finish_all(processes, *[KILLED] * len(stalls)):
        assert output.startswith("Error: Rank 5 on ") and "has made no progress for 2 s" in output
        assert " in work\n" in output


def test_slow_work_is_not_a_stall():
    bar = "bar = progress.bar('Images', 50, 'images', show=False)"
    processes = [
        alone("time.sleep(5)"),  # still starting up
        alone("watchdog.step_done()", "with watchdog.slow(): time.sleep(5)"),
        alone("watchdog.step_done()", bar, "for _ in range(50): bar.update(); time.sleep(0.1)"),
    ]
    assert jobs.finish_all(processes, 0, 0, 0) == ["", "", ""]


def test_a_suspended_job_is_not_stalled():
    process = alone(
        "print(flush=True)", "for _ in range(20): watchdog.step_done(); time.sleep(0.1)"
    )
    process.stdout.readline()
    whole_job = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    for each in whole_job:
        each.suspend()
    time.sleep(3)
    for each in reversed(whole_job):
        each.resume()
    assert jobs.finish(process) == ""


TWO_RANKS = """
import time
from t2i_dist.runtime import watchdog, world

def hang():
    time.sleep(999)

def prepare():
    for _ in range(80):
        watchdog.beat()
        time.sleep(0.1)

with world.join() as ranks, watchdog.watch(3, ranks.rank, ranks.store):
    watchdog.step_done()
    ranks.first(prepare)
    print("Waited", flush=True)
    ranks.gather(hang() if ranks.rank == 1 else None)
"""


def test_a_rank_waits_for_one_that_works_and_the_one_that_hangs_is_named():
    ranks = jobs.start_ranks([[sys.executable, "-c", TWO_RANKS]] * 2)
    waiting, hung = jobs.finish_all(ranks, None, KILLED)
    assert "Waited" in waiting and "has made no progress" not in waiting
    assert "Waited\nError: Rank 1 on " in hung and " in hang\n" in hung


def test_torchrun_restarts_a_stopped_rank(overrides, trained, tmp_path):
    settings = overrides("diffusion", tmp_path, "checkpoint.every=2", "engine.timeout=15")
    line = [*jobs.launcher("faults", 1, "--max-restarts=1"), *settings]
    output = jobs.finish(jobs.start(line, FAULT="STOP step=3 rank=0"))
    assert "Error: Rank 0 on " in output and " in run_steps\n" in output
    assert "Resuming from step 2" in output and "leaked" not in output
    jobs.assert_same_run(tmp_path, trained("diffusion"))
