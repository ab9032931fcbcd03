"""What a user sees of a run: previews of their own prompts, and the terminal's lines."""

import shlex

import numpy as np
import pytest
from PIL import Image

import jobs
import t2i_dist
from t2i_dist.data.prepared import Prepared
from t2i_dist.report.findings import read_curves
from t2i_dist.runs import layout, recipes
from t2i_dist.training import epilogue, previews


def test_a_run_shows_the_users_prompts_its_scores_and_what_to_run_next(
    overrides, tiny_data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.txt").write_bytes(b"\xef\xbb\xbf2\r\n\r\n  a handwritten zero \r\n")
    sheets, sheet = [], previews.sheet
    monkeypatch.setattr(previews, "sheet", lambda *rows: sheets.append(rows) or sheet(*rows))
    words = ["log.prompts=own.txt", "log.held_out_every=3", "evaluate.every=6", "evaluate.count=10"]
    words.append("evaluate.metrics=novelty")
    assert jobs.command("train", *overrides("diffusion", "my run", *words)) == 0

    [(made, real)], run = sheets, tmp_path / "my run"
    assert Image.open(layout.preview(run, 6)).size == sheet(made, real).size
    assert [prompt for prompt, _ in made] == ["2", "a handwritten zero"]
    pipeline, train = t2i_dist.load(run, precision="fp32"), Prepared(tiny_data).train
    pictures, labels = train.images(np.arange(len(train))), train.samples["label"]
    for (prompt, drawn), (_, shown), label in zip(made, real, (2, 0), strict=True):
        sampled = np.stack(pipeline.generate([prompt] * len(drawn), seed=0))
        assert np.abs(np.subtract(drawn[..., 0], sampled, dtype=int)).max() <= 1
        assert [labels[(pictures == each).all((1, 2, 3))][0] for each in shown] == [label] * 2

    output, curves = capsys.readouterr().out, read_curves(run)
    assert f"Step 3: held-out loss {curves['held_out/loss'][3]:.4g}\n" in output
    assert "Step 6: novelty " in output and "in my run/checkpoints/step-00000006. Next:" in output
    sample, *others = (shlex.split(line) for line in output.partition("Next:\n")[2].splitlines())
    assert [words[1:3] for words in others] == [["evaluate", "my run"], ["report", "my run"]]
    assert jobs.command(*sample[1:]) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"\r\n \n", "holds no prompt"),
        ("a cat".encode("utf-16"), "UTF-8"),
        (b"a cat\n" * 33, "at most 32"),
    ],
)
def test_a_bad_prompts_file_stops_the_start(content, message, overrides, tmp_path, capsys):
    if content:
        (tmp_path / "own.txt").write_bytes(content)
    words = overrides("diffusion", tmp_path / "run", f"log.prompts={tmp_path / 'own.txt'}")
    assert jobs.command("train", *words) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_rising_held_out_loss_points_to_the_better_checkpoint(trained):
    config = recipes.resolve("diffusion", [f"run.dir={trained('diffusion')}"])
    assert epilogue.overfitting(config, {2: 0.5, 4: 0.4, 6: 0.41}) == []
    assert epilogue.overfitting(config, {2: 0.5, 4: 0.4, 6: 0.5})[0].endswith("step-00000004")
    assert "Fewer train.steps" in epilogue.overfitting(config, {3: 0.4, 6: 0.5})[0]
    finishing = config.model_copy(update={"model": {"finishing_share": 0.2}})
    assert epilogue.overfitting(finishing, {3: 0.4, 6: 0.5}) == []
    assert epilogue.overfitting(finishing, {2: 0.3, 3: 0.4, 6: 0.5})
