"""The fast step and its check, with real values: on a CPU, or where there is one, a GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import jobs
import t2i_dist
from t2i_dist.runs import recipes
from t2i_dist.runtime import world
from t2i_dist.training import plan, preflight, replay, trainer
from t2i_dist.training.step import DirectStep, StepInput

FAST = ["engine.compile=true", "train.steps=3"]


@pytest.fixture
def uncompiled(monkeypatch):
    """The compiled step's path, without the compiler's minute."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def plant(monkeypatch, spoil):
    """The fast step gets `spoil(first, given)` for its input, as from a graph that froze some."""

    class Spoilt(DirectStep):
        def __init__(self, loader, engines, compiled=False):
            super().__init__(loader, engines)
            self.fast, self.first = compiled, {}

        def __call__(self, given):
            first = self.first.setdefault(given.variant, given)
            return super().__call__(spoil(first, given) if self.fast else given)

    monkeypatch.setattr(trainer, "DirectStep", Spoilt)


def stale(*fields):
    return lambda first, given: given._replace(
        feed=given.feed._replace(**{name: getattr(first.feed, name) for name in fields})
    )


def stale_rate(index):
    def spoil(first, given):
        rates = given.rates.clone()
        rates[index] = first.rates[index]
        return StepInput(given.due, rates, given.feed)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (stale("keys"), "batch"),
        (stale("images"), "batch"),
        (stale_rate(0), "rate"),
        (stale_rate(1), "average"),
    ],
)
def test_a_planted_mismatch_is_found_and_the_run_goes_on_eagerly(
    spoil, kind, overrides, tmp_path, monkeypatch, capsys
):
    assert jobs.command("train", *overrides("diffusion", tmp_path / "eager", steps=3)) == 0
    plant(monkeypatch, spoil)
    capsys.readouterr()
    assert jobs.command("train", *overrides("diffusion", tmp_path / "planted", *FAST)) == 0
    output = capsys.readouterr().out
    assert output.count(f"The compiled step failed, so steps run eagerly: its {kind} differed") == 1
    assert ", compiled" not in output
    jobs.assert_same_run(tmp_path / "planted", tmp_path / "eager")


def test_wrong_gradients_are_found(overrides, tmp_path, monkeypatch, capsys):
    def halved(function, **_):
        def loss(batch):
            terms = function(batch)
            return {name: (term + term.detach()) / 2 for name, term in terms.items()}

        return function if function.__name__ == "assemble" else loss

    monkeypatch.setattr(torch, "compile", halved)
    changes = overrides("paper-diffusion", tmp_path, *FAST)
    assert jobs.command("train", "--config", "paper-diffusion", *changes) == 0
    assert "its momentum differed" in capsys.readouterr().out


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("recipe", ["diffusion", "dcgan"])
def test_the_check_leaves_no_trace(recipe, stage, overrides, tmp_path, uncompiled, monkeypatch):
    def run(name):
        changes = overrides(recipe, tmp_path / name, *FAST, f"engine.zero_stage={stage}")
        assert jobs.command("train", "--config", recipe, *changes) == 0

    run("checked")
    monkeypatch.setattr(trainer, "WARM_UP_STEPS", 0)
    monkeypatch.setattr(trainer, "TRIAL_RATES", ())
    run("unchecked")
    jobs.assert_same_run(tmp_path / "checked", tmp_path / "unchecked")


@pytest.fixture(scope="module")
def mixed_lengths(tmp_path_factory):
    """Two long captions among short ones."""
    source = tmp_path_factory.mktemp("mixed")
    for number in range(200):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(source / f"{number}.png")
        words = 30 if number % 100 == 0 else 1 + number % 5
        (source / f"{number}.txt").write_text("red " * words)
    out = source.with_name("mixed-set")
    assert jobs.command("prepare", source, "--out", out) == 0
    return out


def test_captions_of_mixed_length_compile_once_and_give_one_graph(
    mixed_lengths, tmp_path, monkeypatch
):
    # Tracing decides both, and generating code would take minutes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    changes = jobs.overrides("diffusion", mixed_lengths, tmp_path, *FAST, "train.batch_size=4")
    config = recipes.resolve(
        "diffusion", [*changes, "preset=digits", "engine.zero_stage=1", "model.width=4"]
    )
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with world.join() as ranks:
        built = trainer.build(config, preflight.check(config, 1), None, ranks)
    assert (built.plan.compile, built.loader.lengths) == (True, [7, 32])
    assert not torch._dynamo.utils.counters["graph_break"]
    assert all(p.data_ptr() % 16 == 0 for p in built.method.parameters())
    seen = set()
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(1, 60):
            feed = built.loader.feed(step, built.plan.rows)
            seen.add(feed.mask.shape[1])
            assert built.step(step, feed, 0.1)["loss/flow"].isfinite()
            halves = [
                built.loader.feed(step, rows).mask.shape[1] for rows in (range(2), range(2, 4))
            ]
            assert halves == [feed.mask.shape[1]] * 2  # so all ranks replay the same graph
    assert seen == {7, 32}


@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_no_loss_breaks_the_compilers_graph(recipe, overrides, tmp_path, monkeypatch, capsys):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **kept: compile_(f, backend="eager", fullgraph=True, **kept)
    )
    torch.compiler.reset()
    assert jobs.command("train", "--config", recipe, *overrides(recipe, tmp_path, *FAST)) == 0
    assert ", compiled" in capsys.readouterr().out


@pytest.mark.parametrize("every", [1, 2])
def test_a_phase_runs_at_its_own_interval(every, overrides, tmp_path, uncompiled):
    config = recipes.resolve("dcgan", overrides("dcgan", tmp_path, *FAST))
    with world.join() as ranks:
        built = trainer.Trainer(config, preflight.check(config, 1), None, ranks)
    built.engines[1].phase = built.engines[1].phase._replace(every=every)
    assert built.speed_up() is None
    for step in range(1, 5):
        metrics = built.step(step, built.loader.feed(step, built.plan.rows), 1.0)
        assert ("loss/discriminator" in metrics) == (step % every == 0)
    assert [int(engine.optimizer.updates) for engine in built.engines] == [4, 4 // every]


@pytest.mark.parametrize(
    ("setting", "graph"),
    [("run.seed=0", True), ("train.steps=50", False), ("engine.zero_stage=3", False)],
)
def test_graphs_are_the_default_on_cuda_unless_the_run_is_short(setting, graph):
    config = recipes.resolve(
        "diffusion", [setting, "train.micro_batch=96", "engine.precision=bf16"]
    )
    assert plan.make(config, world.World(torch.device("cuda")), 1e5).graph == graph
    assert not plan.make(config, world.World(torch.device("cpu")), 1e5).graph


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_a_real_graph_passes_its_check(recipe, stage, overrides, tmp_path):
    changes = ["engine.graph=true", "engine.precision=auto", f"engine.zero_stage={stage}"]
    config = recipes.resolve(recipe, overrides(recipe, tmp_path, *changes))
    with world.join() as ranks:
        built = trainer.Trainer(config, preflight.check(config, 1), None, ranks)
        assert built.speed_up() is None, built.gaps
        assert isinstance(built.run, replay.ReplayedStep)
        built.close()


@pytest.mark.gpu
def test_a_real_samplers_graph_draws_the_eager_images(trained):
    pipeline = t2i_dist.load(trained("diffusion"))
    first, *_, last = (np.stack(pipeline.generate(["1", "2"])).astype(int) for _ in range(10))
    assert pipeline.sampler.replay
    assert np.abs(first - last).max() <= 1
