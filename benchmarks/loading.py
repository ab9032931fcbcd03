"""Samples a second from the loader, beside the stock WebDataset pipeline on the same shards.

Ours also draws each sample a caption and fetches its features; the stock one has only the label.
"""

from collections.abc import Iterator
from itertools import islice

import webdataset
from torch.utils.data import DataLoader

from benchmarks.timing import prepared_mnist, rates
from t2i_dist import config
from t2i_dist.data.loader import Batch, Loader
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime import hardware

BATCH, BATCHES = 256, 40


def stock(data: Prepared, batch: int, workers: int) -> Iterator[list]:
    """Endless [images [B, H, W] in [0, 1], labels], as WebDataset's own examples have it."""
    shards = [str(data.folder / name) for name in data.train.shards]
    pipeline = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000)
    pipeline = pipeline.decode("torchl").to_tuple("png", "cls").batched(batch)
    return iter(DataLoader(pipeline, batch_size=None, num_workers=workers))


def ours(data: Prepared, workers: int | None) -> Iterator[Batch]:
    loader = Loader(
        data.train, config.Data(workers=workers or 1), 0, BATCH, hardware.default_device()
    )
    if workers is None:
        loader.keep_in_memory()
    return map(loader.assemble, loader.feeds(range(1, 10**9), range(BATCH)))


if __name__ == "__main__":
    hardware.tune()
    data, cores = Prepared(prepared_mnist()), min(8, hardware.cores())
    for title, streams in {
        "In memory": {
            "t2i-dist": ours(data, None),
            f"WebDataset, {cores} workers": stock(data, BATCH, cores),
        },
        "Streamed, 1 worker": {"t2i-dist": ours(data, 1), "WebDataset": stock(data, BATCH, 1)},
        f"Streamed, {cores} workers": {
            "t2i-dist": ours(data, cores),
            "WebDataset": stock(data, BATCH, cores),
        },
    }.items():
        rates(
            f"{title}, samples/s",
            {
                name: lambda s=s: BATCH * sum(1 for _ in islice(s, BATCHES))
                for name, s in streams.items()
            },
        )
