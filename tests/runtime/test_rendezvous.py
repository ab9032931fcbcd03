import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jobs
from t2i_dist.runtime import gpus
from t2i_dist.runtime.rendezvous import Member, device_problem

JOIN = """
import os, sys, torch.distributed as dist
from t2i_dist.errors import UserError
from t2i_dist.runtime import world

try:
    with world.join() as ranks:
        groups = [dist.group.WORLD, ranks.control, dist.new_group()]  # the last as DeepSpeed does
        days = {group._get_backend(ranks.device).options._timeout.days for group in groups}
        print(ranks.gather(os.environ["GLOO_SOCKET_IFNAME"]), days)
except UserError as error:
    sys.exit(str(error))
"""
JOINER = [sys.executable, "-c", JOIN]


@pytest.fixture
def nodes(tmp_path):
    """Command prefixes for two nodes on a network of their own, each with Debian's /etc/hosts."""
    unshare = ["unshare", "--net", "--uts", "--mount"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    holders = [jobs.start([*unshare, "sh", "-c", "echo; exec sleep 600"]) for _ in range(2)]
    try:
        for holder in holders:
            holder.stdout.readline()
        enter = [["nsenter", f"--target={holder.pid}", *unshare[1:]] for holder in holders]
        link = f"ip link add wire0 type veth peer name wire1 netns {holders[1].pid}"
        if subprocess.run([*enter[0], *link.split()]).returncode:
            pytest.skip("this kernel has no virtual Ethernet")
        for own, other in [(0, 1), (1, 0)]:
            hosts = tmp_path / f"hosts{own}"
            hosts.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 node{own}\n192.0.2.{1 + other} node{other}\n"
            )
            script = f"""hostname node{own}; mount --bind "$0" /etc/hosts; ip link set lo up
                ip address add 192.0.2.{1 + own}/24 dev wire{own}; ip link set wire{own} up"""
            subprocess.run([*enter[own], "sh", "-ec", script, hosts], check=True)
        yield enter
    finally:
        for holder in holders:
            jobs.kill(holder)


def test_two_nodes_connect_when_their_own_names_lead_to_the_loopback(nodes):
    ranks = jobs.start_ranks([[*node, *JOINER] for node in nodes], master="node0")
    for output in jobs.finish_all(ranks, 0, 0):
        assert output.endswith("['wire0', 'wire1'] {1}\n")


def test_the_users_interface_is_kept_and_a_bad_one_fails_soon(nodes):
    hasty = JOIN.replace("try:", "world.CONNECTING /= 60\ntry:")
    lines = [[*node, sys.executable, "-c", hasty] for node in nodes]
    ranks = jobs.start_ranks(lines, master="node0", GLOO_SOCKET_IFNAME="lo")
    for output in jobs.finish_all(ranks, 1, 1):
        assert "cannot connect to the others through the interface lo" in output


def test_two_ranks_on_one_gpu_are_refused(null_gpu):
    for output in jobs.finish_all(jobs.start_ranks([[*null_gpu, *JOINER]] * 2), 1, 1):
        assert "would share one GPU" in output and "Traceback" not in output


def test_an_old_driver_stops_training(null_gpu, tmp_path):
    line = [*null_gpu, "env", "CUDA_VISIBLE_DEVICES=0", *jobs.launcher("t2i_dist.train", 1)]
    cause, cure = jobs.finish(jobs.start(line, tmp_path, NULLGPU_DRIVER="12040"), 1).splitlines()
    assert "driver on your system is too old (found version 12040)" in cause
    assert "CUDA_VISIBLE_DEVICES=''" in cure and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "device_file", "refused"),
    [
        ({}, "nvidiactl", False),
        ({}, "nvidia0", True),
        ({"CUDA_VISIBLE_DEVICES": ""}, "nvidia0", False),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, "null", True),
        ({"SLURM_JOB_ID": "1"}, "nvidia0", False),  # a CPU job on a GPU node
        ({"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "8"}, "null", True),
    ],
)
def test_only_a_job_with_gpus_needs_them(variables, device_file, refused, monkeypatch, tmp_path):
    def init():
        raise AssertionError("Torch not compiled with CUDA enabled")

    Path(tmp_path, device_file).touch()
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert ("not compiled with CUDA" in (gpus.unusable() or "")) == refused


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([("a", "x", None), ("a", "y", None), ("b", "x", None)], None),
        ([("a", None, None), ("a", None, None)], None),
        ([("a", "x", None), ("b", None, None)], "Rank 0 on a has a GPU, and rank 1 on b has none"),
        ([("a", "x", None), ("b", None, "Old driver.")], "Rank 1 on b: Old driver."),
        ([("a", "x", None), ("b", "y", None), ("b", "y", None)], "2 ranks on b would share"),
    ],
)
def test_ranks_must_agree_on_their_devices(ranks, message):
    problem = device_problem([Member(host, None, gpu, problem) for host, gpu, problem in ranks])
    assert problem is None if message is None else problem.startswith(message)
