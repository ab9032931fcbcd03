import pytest

import jobs
from t2i_dist.report.findings import read_curves
from t2i_dist.training import stopping


@pytest.mark.parametrize(("silence", "shown"), [(0, [1, 2, 3, 4]), (jobs.DEADLINE, [3, 4])])
def test_slow_steps_are_shown_at_once(silence, shown, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "LONGEST_SILENCE", silence)
    curves = read_curves(jobs.train("diffusion", tiny_data, tmp_path, "log.every=3", steps=4))
    assert list(curves["speed/images_per_second"]) == shown
    assert list(curves["loss/flow"]) == [1, 2, 3, 4]
