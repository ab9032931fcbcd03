import os
import platform
import subprocess
import sys

import pytest
import torch

from t2i_dist.runtime import hardware


@pytest.mark.parametrize(("visible", "expected"), [(8, 5), (1, 0)])
def test_a_rank_chooses_among_the_gpus_that_it_can_see(monkeypatch, visible, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert hardware.default_device(local_rank=5) == torch.device("cuda", expected)


FAULTS = """
import resource, torch
from t2i_dist.runtime import hardware

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        [torch.ones(500_000) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

hardware.expect_large_tensors()
print(faults() / (20 * 8 * 2_000_000 / resource.getpagesize()))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc's allocator")
def test_freed_activations_are_reused_and_not_faulted_in_again():
    assert float(subprocess.check_output([sys.executable, "-c", FAULTS])) < 0.25


@pytest.mark.skipif(platform.system() != "Linux", reason="Linux's scheduler")
@pytest.mark.parametrize(("cores", "expected"), [({0, 2, 4, 6}, [[4, 6]]), (set(range(6)), [])])
def test_ranks_get_cores_of_their_own_only_if_they_fill_the_machine(cores, expected, monkeypatch):
    policies, pinned = [], []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: pinned.append(own))
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, policy, __: policies.append(policy))
    hardware.settle_rank(local_rank=1, local_ranks=2)
    assert (policies, pinned) == ([os.SCHED_BATCH], expected)
