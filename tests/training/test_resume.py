import re
import shutil
import signal
import sys
import threading

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jobs
from t2i_dist.training import saving, state
from t2i_dist.training.saving import Saver
from t2i_dist.training.trainer import Trainer

STEPS = 9


def faulty(ranks, arguments, fault, *options, cwd=None):
    """A job in which `fault` happens; see faults.py."""
    return jobs.start([*jobs.launcher("faults", ranks, *options), *arguments], cwd, FAULT=fault)


def logged_steps(folder):
    events = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}).Reload()
    return {tag: [e.step for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def pairwise(recipe, stage, ranks):
    """Each stage and each method once or more in CI. `-m exhaustive` runs the rest."""
    if recipe in ("diffusion", "dcgan"):
        chosen = stage % 2 == (recipe == "dcgan") and ranks == (2 if stage == 1 else 1)
    else:
        chosen = (stage, ranks) == (jobs.METHODS.index(recipe) % 4, 1)
    return pytest.param(recipe, stage, ranks, marks=[] if chosen else [pytest.mark.exhaustive])


@pytest.mark.parametrize(
    ("recipe", "stage", "ranks"),
    [
        pairwise(recipe, stage, ranks)
        for recipe in jobs.METHODS
        for stage in range(4)
        for ranks in (1, 2)
    ],
)
def test_a_killed_run_ends_with_the_unbroken_runs_bits(
    recipe, stage, ranks, overrides, bucket_data, tmp_path
):
    def arguments(name):
        extra = [
            f"engine.zero_stage={stage}",
            "checkpoint.every=3",
            "log.every=1",
            "train.micro_batch=24",
            *[f"data.dir={bucket_data}"] * (recipe == "transformer"),
        ]
        # 200 samples in batches of 48: step 5 crosses into the second epoch.
        return [
            "--config",
            recipe,
            *overrides(recipe, tmp_path / name, *extra, "train.batch_size=48", steps=STEPS),
        ]

    def run(name):
        if ranks == 1:
            assert jobs.command("train", *arguments(name)) == 0
        else:
            jobs.finish(jobs.start([*jobs.launcher("t2i_dist.train", ranks), *arguments(name)]))

    run("unbroken")
    jobs.finish(faulty(ranks, arguments("killed"), f"KILL step=6 rank={ranks - 1} at=commit"), None)
    assert [path.name for path in jobs.checkpoints(tmp_path / "killed")] == ["step-00000003"]
    run("killed")
    jobs.assert_same_run(tmp_path / "killed", tmp_path / "unbroken")
    assert logged_steps(tmp_path / "killed") == logged_steps(tmp_path / "unbroken")
    assert not list((tmp_path / "killed").rglob("*.draft"))


@pytest.mark.parametrize(
    "recipe", ["diffusion", pytest.param("transformer", marks=pytest.mark.exhaustive)]
)
def test_diffusion_moves_between_rank_counts_and_stages(recipe, overrides, bucket_data, tmp_path):
    def arguments(name, stage):
        own = [f"engine.zero_stage={stage}", *[f"data.dir={bucket_data}"] * (recipe != "diffusion")]
        return ["--config", recipe, *overrides(recipe, tmp_path / name, *own, steps=STEPS)]

    assert jobs.command("train", *arguments("unmoved", 0)) == 0
    for ranks, stage, fault in [(2, 1, "TERM step=2 rank=1"), (1, 2, "INT step=4 rank=0")]:
        output = jobs.finish(faulty(ranks, arguments("moved", stage), fault), None)
        assert output.count(f"stopped on SIG{fault.split()[0]}") == 1
    output = jobs.finish(faulty(3, arguments("moved", 3), "USR2 step=7 rank=2"), None)
    assert "Resuming from step 4" in output
    shards = [len(list(path.glob("rank-*"))) for path in jobs.checkpoints(tmp_path / "moved")]
    assert shards == [2, 1, 3]
    assert jobs.command("train", *arguments("moved", 0)) == 0
    jobs.assert_same_run(tmp_path / "moved", tmp_path / "unmoved", tolerance=1e-4)


def test_a_moved_dcgan_keeps_its_state_and_its_data_order(overrides, tmp_path, monkeypatch):
    def arguments(name, stage):
        return [
            "--config",
            "dcgan",
            *overrides("dcgan", tmp_path / name, f"engine.zero_stage={stage}"),
        ]

    jobs.finish(faulty(2, arguments("run", 3), "TERM step=3 rank=0"), None)
    saved, seen, step = jobs.state(tmp_path / "run"), {}, Trainer.step

    def spy(trainer, number, feed, rate):
        if number == 4:
            fragments = {
                k: v for engine in trainer.engines for k, v in state.fragments(engine).items()
            }
            seen[trainer.folder.name] = {
                k: v.values.flatten().clone() for k, v in fragments.items()
            }
            seen[trainer.folder.name, "images"] = trainer.loader.assemble(feed).images
        return step(trainer, number, feed, rate)

    monkeypatch.setattr(Trainer, "step", spy)
    assert (
        jobs.command("train", *arguments("run", 2))
        == jobs.command("train", *arguments("new", 0))
        == 0
    )
    torch.testing.assert_close(seen["run"], saved, rtol=0, atol=0)
    assert torch.equal(seen["run", "images"], seen["new", "images"])


def test_torchrun_restarts_a_job_whose_rank_died(overrides, tmp_path):
    arguments = overrides("diffusion", tmp_path / "run", "checkpoint.every=2")
    job = faulty(2, arguments, "KILL step=3 rank=0", "--max-restarts=1")
    output = jobs.finish(job)
    assert "Resuming from step 2" in output
    assert jobs.command("train", *overrides("diffusion", tmp_path / "alone")) == 0
    jobs.assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4)


def test_a_second_job_is_refused_until_the_first_is_dead(overrides, tmp_path, capsys):
    arguments = overrides("diffusion", tmp_path / "run", "checkpoint.every=2")
    first = faulty(1, arguments, "STOP step=3 rank=0")
    try:
        jobs.wait_for(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED, first)
        assert jobs.command("train", *arguments) == 1
        assert "Another job is training" in capsys.readouterr().err
    finally:
        jobs.kill(first)
    assert jobs.command("train", *arguments) == 0
    assert "Resuming from step 2" in capsys.readouterr().out


def test_a_finished_run_says_so_and_more_steps_carry_it_on(run, capsys):
    assert run.train() == 0
    assert "already finished" in capsys.readouterr().out
    assert run.train("train.steps=8", "checkpoint.keep=2") == 0
    assert re.search("Resuming from step 6 of 8.*longer schedule", capsys.readouterr().out, re.S)
    assert [path.name for path in jobs.checkpoints(run.folder)] == [
        "step-00000006",
        "step-00000008",
    ]
    assert logged_steps(run.folder)["loss/flow"] == list(range(1, 9))


def test_a_lost_model_file_is_written_again(run, trained):
    (run.folder / "model.safetensors").unlink()
    assert run.train() == 0
    jobs.assert_same_run(run.folder, trained("diffusion"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("run.seed=1", "run.seed was 0, and is now 1"),
        ("train.batch_size=12", "train.batch_size was 10, and is now 12"),
        ("train.steps=5", "train.steps was 6, and is now 5"),
        ("start_from=other", "start_from was None, and is now other"),
        ("model.skip=concat", "model.skip was add, and is now concat"),
    ],
)
def test_another_runs_folder_is_left_alone(run, change, message, capsys):
    before = jobs.snapshot(run.folder)
    assert run.train(change) == 1
    assert message in capsys.readouterr().err
    assert jobs.snapshot(run.folder) == before


def test_the_data_may_move_but_not_change(run, tiny_data, other_data, tmp_path, capsys):
    assert run.train(f"data.dir={other_data}") == 1
    assert "not the set that it was trained on" in capsys.readouterr().err
    assert (
        run.train(f"data.dir={shutil.copytree(tiny_data, tmp_path / 'moved')}", "train.steps=7")
        == 0
    )


def test_saving_by_the_clock(overrides, tmp_path):
    assert (
        jobs.command(
            "train",
            *overrides("diffusion", tmp_path, "checkpoint.minutes=1e-9", "checkpoint.keep=9"),
        )
        == 0
    )
    assert len(jobs.checkpoints(tmp_path)) == 6


def test_the_exit_status_names_the_signal(overrides, tmp_path):
    line = [sys.executable, "-m", "faults", *overrides("diffusion", tmp_path)]
    jobs.finish(jobs.start(line, FAULT="USR2 step=1 rank=0"), 128 + signal.SIGUSR2)
    assert [path.name for path in jobs.checkpoints(tmp_path)] == ["step-00000001"]


def test_no_thread_outlives_a_save(tiny_data, tmp_path, monkeypatch):
    """Its idle OpenMP team would halve a CPU's speed."""
    writers, lingering, wait, write = [], [], Saver.wait, saving.write_model

    def noted(*arguments):
        writers.append(threading.current_thread())
        write(*arguments)

    def watched(saver):
        wait(saver)
        for thread in writers:
            thread.join(30)
            lingering.append(thread.is_alive())

    monkeypatch.setattr(saving, "write_model", noted)
    monkeypatch.setattr(Saver, "wait", watched)
    jobs.train("diffusion", tiny_data, tmp_path, "checkpoint.every=2")
    assert len(jobs.checkpoints(tmp_path)) == len(writers) == 3 and not any(lingering)
