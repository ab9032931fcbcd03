import json

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import jobs
import plain
from t2i_dist.runs import recipes
from t2i_dist.runtime import world
from t2i_dist.training import plan, preflight, state
from t2i_dist.training.trainer import Trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STAGES = [0, 1, 2, 3]
# The gap is relative to how far the weights moved. Adam turns rounding in a gradient near zero
# into a whole step of one weight; a wrong gradient or a lost update gives a gap near 1.
ROUNDING = 2e-3


@pytest.fixture
def ranks():
    with world.join() as joined:
        yield joined


@pytest.fixture
def build(ranks, overrides, tmp_path):
    def get(recipe, *extra):
        config = recipes.resolve(recipe, overrides(recipe, tmp_path, *extra))
        return Trainer(config, preflight.check(config, 1), None, ranks)

    return get


def take_step(trainer, step=1):
    return trainer.step(step, trainer.loader.feed(step, trainer.plan.rows), 1.0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_updates_equal_plain_pytorchs(recipe, stage, device, ranks, overrides, tmp_path):
    extra = [f"engine.zero_stage={stage}", f"train.micro_batch={4 if stage % 2 else 10}"]
    assert ranks.device.type == device
    assert plain.largest_gap(recipe, overrides(recipe, tmp_path, *extra, steps=3), ranks) < ROUNDING


@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_stage_3_gathers_each_weight_for_its_use(recipe, ranks, overrides, tmp_path, monkeypatch):
    monkeypatch.setattr("t2i_dist.training.engine.LARGEST_KEPT_WHOLE", 0)  # as in a large network
    changes = overrides(recipe, tmp_path, "engine.zero_stage=3", steps=3)
    assert plain.largest_gap(recipe, changes, ranks) < ROUNDING


def test_updates_on_three_uneven_ranks_equal_plain_pytorchs(overrides, bucket_data, tmp_path):
    cases = {}
    for number, recipe in enumerate(jobs.METHODS):
        for stage in STAGES if recipe in ("diffusion", "dcgan") else [number % 4]:
            extra = [f"engine.zero_stage={stage}", f"train.micro_batch={2 if stage > 1 else 10}"]
            name = f"{recipe}-{stage}"
            cases[name] = (
                recipe,
                overrides(recipe, tmp_path / name, *extra, "train.batch_size=13", steps=3),
            )
    own = [f"data.dir={bucket_data}", "engine.zero_stage=3", "engine.recompute=true"]
    cases["buckets"] = "transformer", overrides("transformer", tmp_path / "buckets", *own, steps=4)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    jobs.finish(jobs.start([*jobs.launcher("plain", 3), tmp_path / "cases.json"]))
    gaps = json.loads((tmp_path / "cases.out").read_text())
    assert gaps.keys() == cases.keys()
    assert max(gaps.values()) < ROUNDING, gaps


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("recipe", ["diffusion", "dcgan", "paper-diffusion"])
def test_convolutions_run_channels_last_in_bf16_under_fused_adamw(recipe, stage, device, build):
    trainer = build(recipe, f"engine.zero_stage={stage}", "engine.precision=bf16")
    with Recorder() as recorder:
        metrics = take_step(trainer)
    convolutions = [args[:2] for name, args in recorder.calls if name == "convolution"]
    assert len(convolutions) >= 4
    for tensor in (tensor for pair in convolutions for tensor in pair):
        assert (tensor.dtype, tensor.device.type, tensor.stride(1)) == (torch.bfloat16, device, 1)
    fused = [args[0] for name, args in recorder.calls if name == "_fused_adamw_"]
    assert len(fused) == len(trainer.engines)
    assert {weight.dtype for weights in fused for weight in weights} == {torch.float32}
    assert {(v.dtype, bool(v.isfinite())) for v in metrics.values()} == {(torch.float32, True)}


class SyncCounter(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = (
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "unique",
            "__bool__",
            "__float__",
            "__int__",
        )
        self.found += [function] * (getattr(function, "__name__", "") in waits)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_a_step_reads_nothing_back_from_the_device(recipe, stage, build):
    trainer = build(recipe, f"engine.zero_stage={stage}")
    take_step(trainer)
    with SyncCounter() as counter:
        take_step(trainer, 2)
    assert counter.found == []


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_a_step_makes_no_cuda_sync(recipe, build):
    trainer = build(recipe)
    take_step(trainer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = take_step(trainer, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda for value in metrics.values())


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("recipe", ["diffusion", "paper-dcgan"])
def test_a_step_that_is_not_finite_changes_nothing(recipe, stage, build):
    trainer = build(recipe, f"engine.zero_stage={stage}")

    def held():
        fragments = {k: v for engine in trainer.engines for k, v in state.fragments(engine).items()}
        return {name: fragment.values.clone() for name, fragment in fragments.items()}

    take_step(trainer)
    before, assemble = held(), trainer.run.assemble

    def spoilt(feed):
        batch = assemble(feed)
        batch.images[3, 0, 5, 5] = torch.nan
        return batch

    trainer.run.assemble = spoilt
    metrics = take_step(trainer, 2)
    trainer.run.assemble = assemble
    after = held()
    assert not any(v.isfinite() for name, v in metrics.items() if name.startswith("gradient_norm"))
    assert all(tensor.isfinite().all() for tensor in after.values())
    for name in before:
        if not name.startswith("average") and "running" not in name and "tracked" not in name:
            assert torch.equal(after[name], before[name]), name
    assert all(value.isfinite() for value in take_step(trainer, 3).values())


@pytest.mark.parametrize("bare", [0.25, 1])
def test_text_is_centred_for_the_captions_that_the_run_trains_on(bare, build):
    trainer = build("paper-dcgan", f"data.bare_labels={bare}", "train.batch_size=1000")
    text = trainer.loader.batch(1, range(1000)).text
    centred = trainer.method.generator.reader.standardise.pooled(text)
    assert centred.mean(0).square().mean() < 0.01
    assert centred.square().mean() < 1.1


def test_the_average_follows_its_closed_form(build):
    trainer, history = build("diffusion", "optim.ema=0.5"), []
    [engine] = trainer.engines
    name = "network.stem.weight"
    for step in (1, 2, 3):
        take_step(trainer, step)
        history.append(engine.parameters[name].detach().clone())
    expected = history[0] / 6 + history[1] / 3 + history[2] / 2
    torch.testing.assert_close(plain.averaged(engine)[f"denoiser.{name}"], expected)


def test_a_batch_that_does_not_fit_is_accumulated(build, monkeypatch):
    assert build("diffusion").plan.parts == [range(10)]
    monkeypatch.setattr(plan, "CPU_ACTIVATIONS", 1)
    assert build("diffusion").plan.parts == [range(n, n + 2) for n in range(0, 10, 2)]


@pytest.mark.parametrize(
    ("setting", "compiles"),
    [
        ("engine.precision=bf16", True),
        ("engine.precision=fp32", False),
        ("engine.zero_stage=3", False),
        ("train.steps=10", False),
    ],
)
def test_a_cpu_compiles_only_long_runs_in_bf16(setting, compiles, monkeypatch):
    monkeypatch.setattr(plan, "_can_compile", lambda: True)
    config = recipes.resolve("paper-diffusion", ["engine.precision=bf16", setting])
    assert plan.make(config, world.World(torch.device("cpu")), 1e6).compile == compiles


def test_without_a_compiler_training_goes_on(build, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    trainer = build("diffusion", "engine.compile=true")
    assert "no C++ compiler" in capsys.readouterr().out
    assert take_step(trainer)["loss/flow"].isfinite()


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_updates_equal_plain_pytorchs(device, ranks, overrides, tmp_path):
    changes = overrides(
        "autoencoder", tmp_path, "engine.compile=true", "model.latent_side=14", steps=2
    )
    assert plain.largest_gap("autoencoder", changes, ranks) < (ROUNDING if device == "cpu" else 0.1)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_a_tiny_share_of_a_gpu_points_to_the_large_recipes():
    gpus = world.World(torch.device("cuda"), size=8)
    assert "diffusion-a100" in plan.advice(recipes.resolve("diffusion"), gpus, 28**2)
    assert plan.advice(recipes.resolve("diffusion-a100"), gpus, 28**2) is None
