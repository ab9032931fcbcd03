"""The bundle that launch/bundle.sh makes, and that launch/gpu.sh unpacks on an offline machine."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import jobs
from t2i_dist.data.prepared import Prepared
from t2i_dist.text.prompts import Prompts

GPU_TESTS_PROMPTS = ["", "0", "1", "2", "a rather long way to ask for a zero"]


def test_the_fixtures_to_bundle(tiny_data):
    """bundle.sh runs this test, and keeps the set and the cache of prompts that it leaves."""
    spec, cpu = Prepared(tiny_data).shape.text, torch.device("cpu")
    Prompts(spec, cpu, {}).features(GPU_TESTS_PROMPTS)
    offline = Prompts(spec, cpu, {})
    offline.encoder = None
    assert len(offline.features(GPU_TESTS_PROMPTS)) == len(GPU_TESTS_PROMPTS)


@pytest.mark.skipif(not shutil.which("xz"), reason="xz is not installed")
def test_the_parts_may_arrive_one_at_a_time(pytestconfig, tmp_path):
    for folder in ("launch", "bundle", "contents/mnist"):
        (tmp_path / folder).mkdir(parents=True)
    script = shutil.copy(pytestconfig.rootpath / "launch/gpu.sh", tmp_path / "launch")
    (tmp_path / "contents/mnist/manifest.json").write_text("{}")
    whole = subprocess.check_output(["tar", "-C", tmp_path / "contents", "-cJ", "."])
    first, second = (Path(tmp_path, f"bundle/part-{number}-of-2") for number in (1, 2))

    def run(status):
        return jobs.finish(jobs.start([script], PYTHON="true"), status)

    second.write_bytes(whole[50:])
    assert run(1) == "Error: Copy the rest of the bundle, and run again: bundle/part-1-of-2\n"
    first.write_bytes(whole[:49])
    assert "a part is damaged" in run(1)
    first.write_bytes(whole[:50])
    assert run(0) == ""
    assert (tmp_path / "data/mnist/manifest.json").read_text() == "{}"
