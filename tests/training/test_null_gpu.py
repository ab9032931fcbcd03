"""The CUDA path, on a GPU that computes nothing: what runs and what is launched, but no values."""

import pytest

import jobs
import on_null_gpu

GRAPH = ["engine.graph=true", "engine.precision=bf16"]
ONE_GPU = ["diffusion", "dcgan", "paper-diffusion", "paper-dcgan"]


@pytest.fixture
def case(overrides, tmp_path):
    made = []

    def get(work, recipe, *extra, steps=3):
        made.append(tmp_path / f"run-{len(made)}")
        return work, recipe, overrides(recipe, made[-1], *GRAPH, *extra, steps=steps)

    return get


def test_every_method_trains_resumes_scores_and_samples_with_graphs(
    null_gpu, case, bucket_data, tmp_path
):
    cases = {recipe: case("whole_life", recipe) for recipe in jobs.METHODS}
    cases["streamed"] = case("whole_life", "diffusion", "data.stream=true", "train.micro_batch=4")
    cases["buckets"] = case("whole_life", "transformer", f"data.dir={bucket_data}")
    found, output = on_null_gpu.run(null_gpu, cases, tmp_path)
    assert output.count("bf16, as a CUDA graph") == 2 * len(cases)
    assert output.count("Resuming from step 3 of 5") == len(cases)
    assert "failed" not in output
    del found["autoencoder"]
    assert all(replayed <= 12 < eager for eager, replayed in found.values()), found


def test_a_step_on_one_gpu_stays_within_its_budget(null_gpu, case, tmp_path):
    cases = {recipe: case("cost", recipe) for recipe in ONE_GPU}
    cases["muon"] = case("layouts", "diffusion", "engine.graph=false")
    cases["norms"] = case("layouts", "paper-diffusion", "engine.graph=false")
    found, _ = on_null_gpu.run(null_gpu, cases, tmp_path)
    assert (found.pop("muon")["muon"], found.pop("norms")["norms"]) == (["torch.bfloat16"], [True])
    assert all(launches <= 30 and syncs == 0 for launches, syncs in found.values()), found


def test_two_ranks_stay_within_their_budget_and_agree_on_collectives(null_gpu, case, tmp_path):
    cases = {recipe: case("cost", recipe) for recipe in ("diffusion", "dcgan")}
    for stage in range(4):
        for recipe in ("diffusion", "dcgan"):
            changes = [f"engine.zero_stage={stage}", "train.batch_size=13", "train.micro_batch=4"]
            cases[f"{recipe}-{stage}"] = case("collectives", recipe, *changes)
    cases["life"] = case("whole_life", "diffusion")
    found, output = on_null_gpu.run(null_gpu, cases, tmp_path, 2, NULLGPU_TRACE=f"{tmp_path}/trace")
    assert all(found[name][0] <= 80 and found[name][1] == 0 for name in ("diffusion", "dcgan"))
    assert output.count("as a CUDA graph") == 10  # all but those at stage 3
    first, second = ((tmp_path / f"trace.{rank}").read_text().splitlines() for rank in (0, 1))
    assert first == second
    assert {line.split()[0] for line in first} >= {"ncclAllReduce", "ncclAllGather"}


def test_a_graph_that_fails_is_named_in_one_line_and_the_work_goes_on(null_gpu, case, tmp_path):
    cases = {
        "sync": case("with_a_sync", "diffusion"),
        "images": case("with_other_images", "diffusion", "engine.graph=false"),
        "collecting": case("collecting", "diffusion"),
    }
    found, output = on_null_gpu.run(null_gpu, cases, tmp_path)
    assert found.pop("collecting") == [False, True]  # a collection would spoil a capture
    assert output.count("The CUDA graph failed, so steps run eagerly") == 1
    assert (output.count("Finished 3 steps"), output.count("as a CUDA graph")) == (2, 0)
    for [warning] in found.values():
        assert warning.startswith("The CUDA graph failed, so sampling is eager")
    assert "differed from the eager sampler's by 50%" in found["images"][0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_a_compiled_step_is_captured_whole(recipe, null_gpu, case, tmp_path):
    cases = {"cost": case("cost", recipe, "engine.compile=true")}
    found, output = on_null_gpu.run(null_gpu, cases, tmp_path, TORCH_LOGS="graph_breaks,recompiles")
    assert "compiled, as a CUDA graph" in output
    assert "Graph break" not in output
    assert found["cost"][0] <= 30
