import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jobs
from t2i_dist.evaluation import kept
from t2i_dist.runtime import hardware


def test_training_logs_and_the_report_shows_it_on_one_page(
    trained, overrides, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "uses_bf16", lambda precision, _: precision != "fp32")
    run, out = tmp_path / "<script>$x^$", tmp_path / "report.html"
    assert (
        jobs.command("train", *overrides("diffusion", run, "evaluate.every=3", "evaluate.count=12"))
        == 0
    )
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) >= {
        *("loss/flow", "learning_rate", "gradient_norm/denoiser", "speed/images_per_second"),
        *("memory/gib", "held_out/loss", "scores/accuracy"),
    }
    assert [event.step for event in events.Scalars("scores/accuracy")] == [3, 6]
    assert (events.Tags()["images"], events.Tags()["tensors"]) == (
        ["samples"],
        ["config"],
    )

    assert [path.name for path in jobs.checkpoints(run)] == ["step-00000003", "step-00000006"]
    quick_look = ["--count", 2, "--metrics", "accuracy", "--json", run / "scores.json"]
    assert jobs.command("evaluate", run, *quick_look) == 0

    alone = shutil.copy(trained("dcgan") / "model.safetensors", tmp_path / "alone.safetensors")
    assert (
        jobs.command("report", run, alone, trained("autoencoder"), "--count", 12, "--out", out) == 0
    )
    page = out.read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;$x^$" in page
    assert f"{events.Scalars('scores/accuracy')[-1].value:.2%}" in page
    # Training ran in fp32. Its scores are still those of the model file at its default precision.
    for name, score in kept.recall(run)[-1].scores.items():
        assert events.Scalars(f"scores/{name}")[-1].value == pytest.approx(score["mean"], rel=1e-6)
    assert ">2 images" not in page
    assert page.count("<td>Real images</td>") == 1
    sources = re.findall(r'(?:src|href)="([^,"]*)', page)
    assert sorted(sources) == ["data:image/png;base64"] * 7 + ["data:image/svg+xml;base64"] * 4
