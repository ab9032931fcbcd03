"""All that `submit` does before it needs a Slurm."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
from t2i_dist import UserError
from t2i_dist.cluster import orders, settings, task
from t2i_dist.runs import recipes
from t2i_dist.runtime import files


def contents(folder="."):
    return [path.name for path in Path(folder).iterdir()]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def submit(tiny_data, capsys):
    def run(*extra, cluster="a100", folder="run"):
        capsys.readouterr()
        arguments = jobs.train_arguments("dcgan", tiny_data, folder, *extra)
        status = jobs.command("submit", "--cluster", cluster, *arguments)
        return status, *capsys.readouterr()

    return run


def test_help_imports_nothing_slow():
    """Even with every import eager, as on Python 3.12: signal handlers must come before torch."""
    code = "import sys\n"
    code += "getattr(sys, 'set_lazy_imports_filter', id)(lambda *_: False)\n"
    code += "import t2i_dist.commands.cli\n"
    code += "print({'torch', 'submitit', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_dry_run_prints_the_script_and_writes_nothing(submit):
    Path("site.yaml").write_text("gpus_per_node: 4\naccount: 1234\nsbatch: {exclusive: true}\n")
    changes = ["cluster.nodes=2", "cluster.qos=007", "cluster.sbatch.comment=a $(b) 'c'"]
    status, script, _ = submit("--dry-run", *changes, cluster="site.yaml", folder="my run")
    assert status == 0 and contents() == ["site.yaml"]
    lines = [shlex.split(line) for line in script.splitlines()]
    assert {line[1] for line in lines if line[:1] == ["#SBATCH"]} >= {
        *("--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4", "--account=1234", "--qos=007"),
        *("--exclusive", "--requeue", "--signal=USR2@120", "--comment=a $(b) 'c'"),
        f"--output={Path.cwd()}/my run/slurm/%j_0_log.out",
    }
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_dry_run_does_not_prepare_the_default_data():
    assert jobs.command("submit", "--cluster", "a100", "--dry-run") == 0
    assert contents() == []


def test_a_sweep_is_the_product_of_its_texts(submit):
    assert orders.combinations(["a=007,no", "b=[1,2],[3]"]) == [
        ("a=007", "b=[1,2]"), ("a=007", "b=[3]"), ("a=no", "b=[1,2]"), ("a=no", "b=[3]"),
    ]  # fmt: skip
    _, script, _ = submit("--dry-run", "--sweep", "run.seed=0,1,2", "--sweep=optim.lr=0.1,0.2")
    assert "#SBATCH --array=0-5" in script and "run/run.seed=2,optim.lr=0.1 " in script


@pytest.mark.parametrize("recipe", jobs.TINY)
def test_the_job_gets_the_config_that_was_checked(recipe, overrides):
    overrides = overrides(recipe, "a ${b", "optim.lr=1e-5")
    order = orders.training(recipe, overrides, [], settings.resolve("a100"), dry_run=True)
    [(path, text)] = order.frozen.items()
    files.write(path, text.encode())
    _, _, copy, *words = order.tasks[0].words
    assert recipes.resolve(copy, words) == recipes.resolve(recipe, overrides)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cluster.node=2", "Did you mean cluster.nodes?"),
        ("cluster.nodes=0", "cluster.nodes=0 is not valid"),
        ("cluster.nodes=2", "16 ranks"),
        ("cluster.ranks_per_node=9", "a GPU for each rank"),
        ("cluster.minutes=2", "leaves no time"),
        ("cluster.scheduler=local cluster.nodes=2", "one node"),
        ("cluster.partition=a\nb", "one line"),
        ("--cluster a10", "Did you mean a100?"),
        ("--dryrun", "--dry-run"),
        ("train.step=2", "Did you mean train.steps?"),
        ("data.dir=nowhere", "nowhere"),
        ("run.dir=100%", "cluster.log_root"),
        ("--sweep run.seed", "Write a sweep as"),
        ("--sweep run.seed=1,x", "run.seed=x is not valid"),
        ("--sweep run.seed=1,1", "share a folder"),
        ("--sweep run.seed=1 --sweep run.seed=2", "swept twice"),
        ("--sweep run.dir=a,b", "cannot be swept"),
        ("run.seed=1", "no Slurm here"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(submit, words, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, _, error = submit(*words.split(" "))
    assert status != 0 and message in error and len(error.splitlines()) <= 2
    assert contents() == []


def test_another_runs_folder_is_refused(submit, trained):
    status, _, error = submit("--dry-run", "run.seed=9", folder=trained("dcgan"))
    assert status == 1 and "run.seed was 0, and is now 9" in error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "does not exist"),
        ([".", "--cuont", "4"], "--count"),
        ([".", "--metrics", "fid"], "needs --data"),
        ([".", "--sweep", "run.seed=0,1"], "takes no"),
    ],
)
def test_an_evaluation_is_checked(words, message, capsys):
    assert jobs.command("submit", "--cluster", "a100", "--dry-run", "evaluate", *words) != 0
    assert message in capsys.readouterr().err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's folder")
def test_pickles_never_go_in_another_users_folder(submit):
    Path("run/slurm").mkdir(parents=True)
    os.chown("run/slurm", 12345, 12345)
    status, _, error = submit(cluster="local")
    assert status == 1 and "another user's" in error and contents("run/slurm") == []


def test_a_profile_must_be_settings():
    Path("list.yaml").write_text("- nodes\n")
    with pytest.raises(UserError, match="must hold settings"):
        settings.resolve("list.yaml")


@pytest.mark.parametrize(
    ("seen", "status", "steps", "outcome"),
    [
        ("RUNNING  N/A", task.WARNED, 2, "requeued"),
        ("RUNNING  N/A", task.WARNED, 1, "Raise cluster.minutes"),
        ("RUNNING  2027-01-02T03:04:05", task.TERMINATED, 1, "requeued"),
        ("RUNNING  N/A", task.TERMINATED, 2, "143"),
        ("COMPLETING  N/A", task.WARNED, 2, "140"),  # cancelled while it saved
        ("COMPLETING  2027-01-02T03:04:05", task.TERMINATED, 2, "143"),  # or in its grace time
    ],
)
def test_when_a_stopped_job_is_requeued(seen, status, steps, outcome, monkeypatch):
    calls = []
    monkeypatch.setattr(task, "_slurm", lambda *words: calls.append(words) or seen)
    try:
        task.requeue_if_due("7_1", status, steps)
    except SystemExit as stop:
        assert outcome in str(stop.code)
    assert (("scontrol", "requeue", "7_1") in calls) == (outcome == "requeued")


def test_prepare_is_checked_before_it_is_queued(photo_tars, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["submit", "--cluster", "a100", "--dry-run", "prepare"]
    assert jobs.command(*words, photo_tars, "--out", "set", "--size", 32, "--in-place") == 0
    assert "runs/prepare/slurm" in capsys.readouterr().out
    assert jobs.command(*words, "nowhere", "--out", "set") == 1
    assert jobs.command(*words, photo_tars, "--out", "set", "--size", 4) == 1
    assert not list(tmp_path.iterdir())
