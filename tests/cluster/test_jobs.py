"""Whole jobs: on a real slurmctld and slurmd, and on this machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

import jobs

ROOT = Path(__file__).parents[2]
STEPS = 8
FIRST, SECOND = "step-00000002", "step-00000004"
GATED = {**jobs.ONE_THREAD, "PYTHONPATH": jobs.python_path(Path(__file__).with_name("gate"))}
ENDS = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


def slurm(*words):
    return subprocess.check_output([str(word) for word in words], text=True).strip()


class Job:
    def __init__(self, number, log):
        self.id, self.log = number, Path(log)

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    def wait_for(self, condition):
        def met():
            ended = self.field("JobState") in ENDS
            if condition():
                return True
            assert not ended, self.log.read_text()
            time.sleep(0.3)

        jobs.wait_for(met)

    def ends(self, state, restarts=0):
        self.wait_for(lambda: self.field("JobState") in ENDS)
        log = self.log.read_text()
        assert (self.field("JobState"), int(self.field("Restarts"))) == (state, restarts), log
        return log


def held(folder, name):
    return Path(folder, "checkpoints", f"held-{name}").exists


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {**GATED, "PYTHON": sys.executable}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def arguments(tiny_data):
    def make(folder, *extra):
        words = ("checkpoint.every=2", *extra)
        return jobs.train_arguments("dcgan", tiny_data, folder, *words, steps=STEPS)

    return make


@pytest.fixture
def unbroken(once, arguments):
    def build(folder):
        jobs.finish(jobs.start([*jobs.launcher("t2i_dist.train", 2), *arguments(folder)]))

    return once("unbroken-on-two-ranks", build)


@pytest.fixture
def cluster(monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("a private Slurm needs root")
    if not all(shutil.which(name) for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip")):
        pytest.skip("slurmctld, slurmd, slurm-client, munge or iproute2 is not installed")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("this container may not make namespaces")
    process = jobs.start([ROOT / "slurm/private.sh"])
    clients = Path(process.stdout.readline().strip())
    assert clients.is_absolute() and clients.is_dir(), jobs.finish(process, None)
    monkeypatch.setenv("PATH", f"{clients}:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_CONF", raising=False)
    yield
    inside = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    jobs.finish(process, None)
    assert not clients.exists() and not any(each.is_running() for each in inside)


@pytest.fixture
def submit(cluster, capsys):
    def run(*words):
        capsys.readouterr()
        assert jobs.command("submit", "--cluster", "a100", "cluster.gpus_per_node=1", *words) == 0
        lines = re.findall(r"Submitted job ([\d_]+).*Log: (.*)", capsys.readouterr().out)
        return [Job(*line) for line in lines]

    return run


def sbatch(words, *options):
    script = ROOT / "slurm/train.sbatch"
    number = slurm("sbatch", "--parsable", "--gres=gpu:1", *options, script, *words)
    return Job(number, f"slurm-{number}.out")


@pytest.mark.slurm
def test_jobs_outlive_preemption_and_the_time_limit(submit, arguments, unbroken, monkeypatch):
    """Both kinds of job go through it side by side, to share Slurm's pauses before a restart."""
    monkeypatch.setenv("HOLD_AT", f"{FIRST},{SECOND}")
    odd = "by submit's $(id) #1"
    runs = {odd: submit("cluster.nodes=2", *arguments(odd))[0], "a b": sbatch(arguments("a b"))}
    for folder, job in runs.items():
        job.wait_for(held(folder, FIRST))
    slurm("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true")
    for folder, job in runs.items():
        job.wait_for(held(folder, SECOND))
        slurm("scancel", "--signal=USR2", job.id)
    for folder, job in runs.items():
        log = job.ends("COMPLETED", restarts=2)
        assert re.findall(r"Resuming from step (\d+)", log) == ["3", "5"]
        assert re.findall(r"stopped on (\w+)", log) == ["SIGTERM", "SIGUSR2"]
        jobs.assert_same_run(folder, unbroken)
    assert "Traceback" not in runs[odd].log.read_text()
    assert Path(odd, "slurm").stat().st_mode & 0o777 == 0o700


@pytest.mark.slurm
def test_a_cancelled_job_saves_and_stays_cancelled(submit, arguments, monkeypatch):
    monkeypatch.setenv("HOLD_AT", FIRST)
    runs = {"a": submit(*arguments("a"))[0], "b": sbatch(arguments("b"), "--nodes=1")}
    for folder, job in runs.items():
        job.wait_for(held(folder, FIRST))
        slurm("scancel", job.id)
    for folder, job in runs.items():
        job.ends("CANCELLED")
        assert jobs.checkpoints(folder)[-1].name == "step-00000003"


@pytest.mark.slurm
def test_a_job_that_makes_no_progress_is_not_requeued(cluster, arguments, monkeypatch):
    monkeypatch.setenv("HOLD_AT", "config.yaml")
    job = sbatch(arguments("a"), "--nodes=1")
    job.wait_for(Path("a/held-config.yaml").exists)
    slurm("scancel", "--signal=USR2", job.id)
    assert "the job is not requeued" in job.ends("FAILED")
    assert jobs.checkpoints("a")[-1].name == "step-00000001"


@pytest.mark.slurm
def test_each_run_of_a_sweep_has_its_own_folder_and_fate(submit, arguments):
    good, bad = submit("--sweep", "run.seed=1,2", "cluster.sbatch.hold=true", *arguments("sweep"))
    array = good.field("ArrayJobId")
    assert (good.id, bad.id) == (f"{array}_0", f"{array}_1")
    Path("sweep/run.seed=2/samples").mkdir(parents=True)  # a mistake made while it waits
    slurm("scontrol", "release", array)
    assert f"Finished {STEPS} steps" in good.ends("COMPLETED")
    assert yaml.safe_load(Path("sweep/run.seed=1/config.yaml").read_text())["run"]["seed"] == 1
    log = bad.ends("FAILED")
    assert "Error: sweep/run.seed=2 is not a run" in log and "Traceback" not in log


@pytest.mark.slurm
def test_a_submitted_evaluation_writes_its_scores(submit, trained):
    shutil.copy(trained("dcgan") / "model.safetensors", ".")
    options = ["--count", "12", "--metrics", "novelty", "--json", "my scores.json"]
    [job] = submit("evaluate", "model.safetensors", *options)
    job.ends("COMPLETED")
    assert json.loads(Path("my scores.json").read_text())["novelty"]["images"] == 12


@pytest.mark.slurm
@pytest.mark.exhaustive
def test_two_nodes_prepare_the_set_of_one(submit, photo_tars, bucket_data):
    options = ["--size", "32", "--fit", "buckets", "--in-place", "--test-share", "0.2"]
    [job] = submit("cluster.nodes=2", "prepare", photo_tars, "--out", "my set", *options)
    assert job.ends("COMPLETED").count("Skipped 2") == 1
    assert jobs.snapshot("my set") == jobs.snapshot(bucket_data)


@pytest.mark.slurm
def test_slurms_refusal_is_short(cluster, arguments, capsys):
    assert jobs.command("submit", "--cluster=a100", "cluster.partition=none", *arguments("a")) == 1
    refusal, _ = capsys.readouterr().err.splitlines()
    assert "invalid partition" in refusal


def test_the_local_profile_trains(arguments, unbroken, capsys):
    assert (
        jobs.command("submit", "--cluster=local", "cluster.ranks_per_node=2", *arguments("a")) == 0
    )
    log = re.search("Log: (.*)", capsys.readouterr().out)[1]
    assert f"Finished {STEPS} steps" in Path(log).read_text()
    jobs.assert_same_run("a", unbroken)


def test_ctrl_c_saves_a_local_job(arguments):
    line = [sys.executable, "-m", "t2i_dist", "submit", "--cluster=local", *arguments("a")]
    process = jobs.start(line, **GATED, HOLD_AT=FIRST)
    jobs.wait_for(held("a", FIRST), process)
    parent = psutil.Process(process.pid)
    for each in [parent, *parent.children(recursive=True)]:  # as a terminal does
        each.send_signal(signal.SIGINT)
    assert "Stopped job" in jobs.finish(process, 130)
    assert jobs.checkpoints("a")[-1].name == "step-00000003"


def test_the_launcher_restarts_two_nodes_and_passes_on_a_signal(arguments):
    port = jobs.free_port()
    line = [ROOT / "launch/torchrun.sh", "--nodes=2", "--master", "127.0.0.1", "--port", port]
    shared = {**GATED, "HOLD_AT": f"{FIRST},{SECOND}", "PET_LOCAL_ADDR": "127.0.0.1"}
    nodes = [
        jobs.start([*line, *arguments("a")], NODE_RANK=rank, RANKS_PER_NODE="1", **shared)
        for rank in "01"
    ]
    try:
        jobs.wait_for(held("a", FIRST), nodes[0])
        psutil.Process(nodes[1].pid).children()[0].kill()
        jobs.wait_for(held("a", SECOND), nodes[0])
        for node in nodes:
            node.send_signal(signal.SIGUSR2)
        output = "".join(jobs.finish(node, None) for node in nodes)
    finally:
        for node in nodes:
            jobs.kill(node)
    assert "Resuming from step 2" in output and "Saved step 5, and stopped on SIGUSR2" in output


def test_the_launcher_gives_ranks_ten_minutes_to_save():
    code = """
import runpy
from torch.distributed.elastic.multiprocessing.api import SubprocessContext
SubprocessContext._close = lambda self, death_sig, timeout: print("Waiting for", timeout)
runpy.run_module("t2i_dist.cluster.torchrun", run_name="__main__")
"""
    line = [sys.executable, "-c", code, *jobs.LOCAL_RENDEZVOUS, "--no-python", "true"]
    assert set(re.findall(r"Waiting for (\d+)", jobs.finish(jobs.start(line)))) == {"600"}


@pytest.mark.parametrize("words", ["--nodes 2", "--nodes", "--node-rank=1", "--restarts x"])
def test_the_launcher_names_a_mistake(words):
    process = jobs.start([ROOT / "launch/torchrun.sh", "--ranks-per-node=1", *words.split()])
    assert re.fullmatch("Error: .*\n", jobs.finish(process, 2))
