import io
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import jobs
import t2i_dist
from t2i_dist import UserError, api
from t2i_dist.data.prepared import Prepared
from t2i_dist.training.trainer import Trainer

SCRIPT = """
    import os, random, signal, sys, warnings
    import numpy as np, torch, torch.distributed as dist
    from t2i_dist import api

    def state():
        return [
            dict(os.environ), list(warnings.filters),
            random.getstate(), np.random.get_state()[1].tolist(),
            [signal.getsignal(n) for n in signal.valid_signals()], torch.get_rng_state().tolist(),
            sys.float_info.min / 2, torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32,
            torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
            dist.is_initialized(),
        ]

    signal.signal(signal.SIGTERM, print)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    before = state()
    for name, stage in [("first", 0), ("second", 1)]:
        run = api.train("diffusion", [*sys.argv[1:], f"engine.zero_stage={stage}"], out=name)
        assert state() == before, [(a, b) for a, b in zip(before, state()) if a != b]
"""


def tiny(overrides, *extra, **options):
    words = overrides("diffusion", "", *extra, **options)
    return [word for word in words if not word.startswith("run.dir")]


def test_calls_leave_a_fresh_process_as_it_was_and_train_as_the_command_does(
    overrides, trained, tmp_path
):
    line = [sys.executable, "-c", textwrap.dedent(SCRIPT), *tiny(overrides)]
    jobs.finish(jobs.start(line, tmp_path))
    jobs.assert_same_run(tmp_path / "first", trained("diffusion"))
    jobs.assert_same_run(tmp_path / "second", trained("diffusion"), 1e-4)


@pytest.mark.exhaustive
def test_ranks_stay_connected_between_calls(overrides, trained, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, numpy as np\nfrom t2i_dist import api\n"
        "data = api.prepare(((np.full((8, 8), n, 'uint8'), 'x') for n in range(9)), 'set')\n"
        "runs = [api.train('diffusion', sys.argv[1:], out=name) for name in 'ab']\n"
        "print(data.train_images + data.test_images, api.evaluate(runs[1], count=4, "
        "metrics='novelty')['novelty']['images'])"
    )
    output = jobs.finish(jobs.start([*jobs.launcher("script", 2), *tiny(overrides)], tmp_path))
    assert output.count("9 4") == 2
    jobs.assert_same_run(tmp_path / "b", trained("diffusion"), 1e-4)


def test_results_lead_into_the_next_call_even_in_a_thread(overrides, tiny_data, tmp_path):
    settings = dict(word.split("=") for word in jobs.TINY["diffusion"])
    settings |= {"train": {"steps": 2, "batch_size": 4}, "data.dir": tiny_data}
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(api.train, "diffusion", settings, out=tmp_path).result()
    assert (run.config.train.steps, run.config.model["width"]) == (2, 8)
    assert run.model.is_file() and run.samples.is_file()
    assert list(run.curves["loss/flow"]) == [1, 2] and run.held_out_loss > 0
    assert api.train("diffusion", settings, out=run) == run
    assert t2i_dist.load(run).generate("1")[0].size == (28, 28)
    assert api.evaluate(run, count=4, metrics=["novelty"])["novelty"]["images"] == 4


def test_ctrl_c_saves_and_the_same_call_resumes(overrides, trained, tmp_path, monkeypatch):
    step = Trainer.step

    def interrupted(trainer, number, *rest):
        if number == 2:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, number, *rest)

    monkeypatch.setattr(Trainer, "step", interrupted)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="saved, and stopped on SIGINT"):
        api.train("diffusion", tiny(overrides), out=tmp_path)
    assert signal.getsignal(signal.SIGINT) is handler
    jobs.assert_same_run(
        api.train("diffusion", tiny(overrides), out=tmp_path), trained("diffusion")
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.train("difusion"), "Did you mean diffusion"),
        (lambda: api.train(settings={"train": {"step": 1}}), "Did you mean train.steps"),
        (lambda: api.train(settings=["run.dir=a"], out="b"), "run.dir is given twice"),
        (lambda: api.evaluate("nowhere"), "does not exist"),
        (lambda: api.evaluate("nowhere", metrics=["fdi"]), "not valid"),
        (lambda: api.prepare("mnist", "out", fit="squash"), "one of auto, crop"),
        (lambda: api.prepare("mnist", "out", size="big"), r"or \(width, height\)"),
        (lambda: api.prepare([], "out"), "gave no"),
        (lambda: api.prepare([], "out", in_place=True), "in_place is for a source on disk"),
        (lambda: api.prepare(["a.png"], "out"), r"Item 0 .* \(image, caption\)"),
        (lambda: api.prepare([("a.png", "a cat")], "out"), "No such file"),
        (lambda: api.prepare([(b"", "a"), (b"", 7)], "out"), "Item 1 .* a caption is text"),
        (lambda: api.prepare([(None, "a")], "out"), "not NoneType"),
        (lambda: api.prepare([(np.zeros((3, 9, 9)), "a")], "out"), r"\[H, W, C\]"),
        (lambda: api.prepare([(torch.full((3, 9, 9), -1.0), "a")], "out"), "from 0 to 1"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_an_iterable_keeps_its_pixels_and_its_captions(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 12, 3), np.uint8)
    Image.fromarray(pixels[4]).save(tmp_path / "4.bmp")
    Image.fromarray(pixels[5]).save(buffer := io.BytesIO(), "TIFF")
    images = [Image.fromarray(pixels[0]), pixels[1], pixels[2] / 255]
    images += [torch.tensor(pixels[3]).permute(2, 0, 1), tmp_path / "4.bmp", buffer.getvalue()]
    captions = ["007", "two\nlines", "猫", "NaN", ["first", "second"], '"{x}"']

    def prepare(captions):
        pairs = zip([*images, b"no image"], [*captions, "damaged"], strict=True)
        return api.prepare(pairs, tmp_path / "set", size=(12, 10), test_share=0)

    made = prepare(captions)
    assert (made.train_images, made.test_images, made.size, made.channels) == (6, 0, (12, 10), 3)
    data, rows = Prepared(made.folder), np.arange(6)
    np.testing.assert_array_equal(data.train.images(rows), pixels)
    assert data.strings(data.train.first_captions(rows)) == [*captions[:4], "first", captions[5]]
    assert data.train.samples["captions"].tolist() == [1, 1, 1, 1, 2, 1]
    assert "Skipped 1," in capsys.readouterr().out
    assert prepare(captions) == made
    with pytest.raises(UserError, match="already holds something else"):
        prepare(captions[::-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4.bmp", "set"]
