"""Holds a job at known points until a signal comes, so that none can miss a run of a few steps.

On PYTHONPATH, it makes the rank that commits a file or folder named in HOLD_AT leave a mark
beside it, and wait. Saves do not overlap training then, so that the steps wait too.
"""

import os
import time
from concurrent import futures
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Slurm overrides what the tests set
real_replace, real_submit = os.replace, futures.ThreadPoolExecutor.submit


def replace(source, target, **options):
    real_replace(source, target, **options)
    if Path(target).name in os.environ.get("HOLD_AT", "").split(","):
        from t2i_dist.runtime import signals

        Path(target).with_name(f"held-{Path(target).name}").touch()
        deadline = time.monotonic() + 600
        while not signals.received and time.monotonic() < deadline:
            time.sleep(0.05)


def submit(pool, work, *arguments, **options):
    future = real_submit(pool, work, *arguments, **options)
    while getattr(work, "__qualname__", "").startswith("Saver.") and not future.done():
        time.sleep(0.01)
    return future


os.replace, futures.ThreadPoolExecutor.submit = replace, submit
