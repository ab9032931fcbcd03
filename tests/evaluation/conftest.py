import pytest

from t2i_dist.evaluation import networks


@pytest.fixture
def small_inception(monkeypatch):
    """The real network on 75 pixels, the least that it takes, for a twentieth of the work."""
    monkeypatch.setattr(networks.TimmInception, "side", 75)
