import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from t2i_dist import config
from t2i_dist.data import order, prepared
from t2i_dist.data.batch import to_pixels
from t2i_dist.data.loader import Loader, choose
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime.world import part
from t2i_dist.seeds import StepNoise

CPU = torch.device("cpu")
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(1, 3000), st.integers(0, 2**70), st.integers(0, 10**6))
def test_an_epoch_holds_each_sample_once(count, seed, epoch):
    rows = order.samples_at(epoch * count + np.arange(count), count, seed)
    assert sorted(rows) == list(range(count))


def test_a_set_sorted_by_class_is_well_shuffled_and_anew_each_epoch():
    first, second = order.samples_at(np.arange(120_000), 60_000, 0).reshape(2, -1)
    counts = np.stack(
        [np.bincount(batch // 6000, minlength=10) for batch in first.reshape(-1, 100)]
    )
    assert counts.var() == pytest.approx(9, rel=0.1)  # as for independent draws
    for a, b in [(first, second), (first[1:], first[:-1]), (first, np.arange(60_000))]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.015


@quick
@given(st.integers(1, 600), st.integers(1, 9))
def test_noise_does_not_depend_on_the_split(batch, ranks):
    def draws(rows):
        noise = StepNoise(torch.from_numpy(order.keys(np.array(rows), 3)))
        return torch.cat([noise.normal(5), noise.uniform(2)], 1)

    parts = [rows for rank in range(ranks) if (rows := part(batch, rank, ranks))]
    assert torch.equal(torch.cat(list(map(draws, parts))), draws(range(batch)))


def test_noise_is_normal_and_independent():
    noise = StepNoise(torch.from_numpy(order.keys(np.arange(300), 0)))
    first, second, flat = noise.normal(301), noise.normal(301), noise.uniform(300)
    assert stats.kstest(first.flatten(), "norm").pvalue > 0.01
    assert stats.kstest(flat.flatten(), "uniform").pvalue > 0.01
    for values in (first, flat):  # no row or column resembles another
        for table in (values, values.T, values.square().T):
            assert (table.corrcoef() - torch.eye(len(table))).abs().max() < 0.33
    assert abs(float((first * second).mean())) < 0.01
    assert abs(float((first[:, 1:] * first[:, :-1]).mean())) < 0.01


def loader(folder, resident, **changes):
    found = Loader(Prepared(folder).train, config.Data(**changes), 1, 30, CPU)
    if resident:
        found.keep_in_memory()
    return found


@pytest.mark.parametrize(
    ("resident", "ranks", "workers"), [(False, 1, 1), (False, 4, 3), (True, 7, 1)]
)
def test_batches_are_the_same_streamed_and_on_any_number_of_ranks(
    tiny_data, resident, ranks, workers
):
    changes = {"flip": True, "caption_dropout": 0.2}
    reference = loader(tiny_data, True, **changes)
    steps, parts = range(5, 15), [part(30, rank, ranks) for rank in range(ranks)]
    found = loader(tiny_data, resident, workers=workers, **changes)
    for step, *feeds in zip(steps, *(found.feeds(steps, rows) for rows in parts), strict=True):
        whole = reference.batch(step, range(30))
        for rows, batch in zip(parts, map(found.assemble, feeds), strict=True):
            assert torch.equal(batch.images, whole.images[rows])
            assert torch.equal(batch.labels, whole.labels[rows])
            assert torch.equal(batch.text.pooled, whole.text.pooled[rows])
            tokens = whole.text.tokens[rows][whole.text.mask[rows]]
            assert torch.equal(batch.text.tokens[batch.text.mask], tokens)


def test_a_batch_pairs_images_with_their_captions(tiny_data):
    found = loader(tiny_data, True, flip=True)
    split, batch = found.split, found.batch(2, range(30))
    choice = choose(split, np.arange(30, 60), 1, found.settings)
    images = split.images(choice.rows)
    assert 0 < choice.flips.sum() < 30
    images[choice.flips] = images[choice.flips, :, ::-1]
    np.testing.assert_array_equal(to_pixels(batch.images), images)
    for caption, label in zip(
        split.data.strings(choice.captions), batch.labels.tolist(), strict=True
    ):
        assert str(label) in caption or ("zero", "one", "two")[label] in caption


def test_captions_are_drawn_in_the_stated_shares(tiny_data):
    data = Prepared(tiny_data)
    choice = choose(
        data.train, np.arange(20_000), 0, config.Data(caption_dropout=0.1, bare_labels=0.5)
    )
    lengths = np.array(list(map(len, data.strings(choice.captions))))
    assert ((lengths == 0).mean(), (lengths == 1).mean()) == pytest.approx((0.1, 0.45), abs=0.015)
    assert len(set(choice.captions)) == len(data.captions)
    assert (choice.labels[lengths == 0] == -1).all()
    assert not choice.flips.any()


def test_a_rank_reads_only_its_share_wherever_it_starts(tiny_data, monkeypatch):
    read, images = prepared.read_spans, []

    def counting(path, offsets, lengths):
        images.extend(lengths if path.suffix == ".tar" else [])
        return read(path, offsets, lengths)

    monkeypatch.setattr(prepared, "read_spans", counting)
    list(loader(tiny_data, False).feeds(range(10**6, 10**6 + 4), part(30, 1, 3)))
    assert len(images) == 4 * 10
