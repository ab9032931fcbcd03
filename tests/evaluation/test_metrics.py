from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch
from torch_fidelity.metric_isc import isc_features_to_metric
from torchmetrics.image.fid import _compute_fid
from torchmetrics.image.kid import poly_mmd

from t2i_dist.evaluation import metrics, verdict
from t2i_dist.evaluation.metrics import Moments
from t2i_dist.runtime.world import World

CPU = World(torch.device("cpu"))


def features(count, width=24, seed=0, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=generator) / width**0.5
    return (torch.randn(count, width, generator=generator) @ mixing + shift).relu()


def distance(a, b):
    return metrics.frechet_distance(Moments.of(a), Moments.of(b))


def test_frechet_distance_equals_scipys_and_torchmetrics():
    a, b = features(300).double(), features(250, seed=1, shift=0.2).double()
    first, second = np.cov(a.numpy().T), np.cov(b.numpy().T)
    root = scipy.linalg.sqrtm(first @ second).real
    expected = float((a.mean(0) - b.mean(0)).square().sum()) + np.trace(first + second - 2 * root)
    assert distance(a, b) == pytest.approx(expected, rel=1e-8)
    assert distance(a, b) == pytest.approx(
        float(_compute_fid(a.mean(0), a.T.cov(), b.mean(0), b.T.cov()))
    )


def test_frechet_distance_with_fewer_images_than_features():
    a, b = features(20, 256).double(), features(30, 256, seed=1).double()
    x, y = (a - a.mean(0)) / 19**0.5, (b - b.mean(0)) / 29**0.5
    cross = scipy.linalg.svdvals((x @ y.T).numpy()).sum()
    expected = (
        (a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum() - 2 * cross
    )
    assert distance(a, b) == pytest.approx(float(expected), rel=1e-6)
    assert distance(a, a) == pytest.approx(0, abs=1e-6)


def test_inception_score_equals_torch_fidelitys():
    logits = 3 * features(200, 50)
    expected = isc_features_to_metric(logits, splits=10, shuffle=False)
    assert metrics.inception_score(logits) == pytest.approx(tuple(expected.values()), rel=1e-6)


def test_kernel_distance_equals_torchmetrics(monkeypatch):
    a, b = features(120), features(150, seed=1, shift=0.1)
    monkeypatch.setattr(metrics, "KID_SUBSET_SIZE", 50)
    generator = torch.Generator().manual_seed(0)
    picks = [[torch.randperm(len(x), generator=generator)[:50] for _ in range(100)] for x in (a, b)]
    each = torch.stack(
        [poly_mmd(a[i].double(), b[j].double()) for i, j in zip(*picks, strict=True)]
    )
    expected = float(each.mean()), float(each.std(correction=0))
    assert metrics.kernel_distance(a, b, CPU) == pytest.approx(expected, rel=1e-8)
    monkeypatch.setattr(metrics, "KID_WHOLE_KERNEL", 0)
    assert metrics.kernel_distance(a, b, CPU) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_precision_and_recall_equal_scipys(device, monkeypatch):
    monkeypatch.setattr(metrics, "ROWS_AT_ONCE", 66)  # a last tile has fewer than the neighbours
    a, b = features(200, 6), features(180, 6, seed=1)
    for manifold, queries in [(a, b), (b, a)]:
        radii = scipy.spatial.KDTree(manifold).query(manifold, k=4)[0][:, -1]
        expected = (scipy.spatial.distance.cdist(queries, manifold) <= radii).any(1).mean()
        assert 0.05 < expected < 0.95
        found = metrics.coverage(manifold, queries, World(torch.device(device)))
        assert found == pytest.approx(expected)


def test_precision_and_recall_never_hold_all_features_in_float64(monkeypatch):
    monkeypatch.setattr(metrics, "ROWS_AT_ONCE", 20)
    rows = features(400, 256)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert metrics.coverage(rows, rows[:50], CPU) == 1
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < rows.nbytes / 4


def test_a_rank_with_no_points_covers_nothing():
    idle = SimpleNamespace(device=CPU.device, share=lambda _: range(0), add=lambda tensor: tensor)
    assert metrics.coverage(features(2), features(2), idle) == 0


def test_nearest_distances_equal_scipys(digits):
    images = torch.tensor(digits[0][:300])
    distances = scipy.spatial.distance.cdist(images[90:130].flatten(1), images[:100].flatten(1))
    found, rows = metrics.nearest(images[90:130], images[:100])
    np.testing.assert_allclose(found, np.sort(distances)[:, :2] / 255, atol=1e-4)
    np.testing.assert_array_equal(rows, np.argsort(distances)[:, :2])
    assert found[:10, 0].tolist() == [0] * 10


def test_a_kernel_distance_of_one_subset_shows_no_deviation():
    found = metrics.kernel_distance(features(50), features(50, seed=1), CPU)
    assert "±" not in verdict.number("kid", *found)
    assert "±" in verdict.number("kid", *metrics.kernel_distance(features(50), features(60), CPU))


def test_identical_images_give_finite_scores():
    same, real = features(1).repeat(50, 1), features(50, seed=1)
    assert metrics.inception_score(same) == pytest.approx((1, 0))
    expected = (same[0] - real.mean(0)).square().sum() + real.T.cov().trace()
    assert distance(same, real) == pytest.approx(float(expected), rel=1e-5)
    assert np.isfinite(metrics.kernel_distance(same, real, CPU)).all()
    assert (metrics.coverage(same, real, CPU), metrics.coverage(same, same, CPU)) == (0, 1)
