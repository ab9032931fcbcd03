import pytest
import torch

from t2i_dist import hardware


@pytest.mark.parametrize(("visible", "expected"), [(8, 5), (1, 0)])
def test_a_rank_chooses_among_the_gpus_that_it_can_see(monkeypatch, visible, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert hardware.default_device(local_rank=5) == torch.device("cuda", expected)
