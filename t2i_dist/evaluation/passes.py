"""One pass over a set of images, shared among the ranks, for all the networks that need it."""

import functools
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import classifier, metrics, neighbours, networks
from t2i_dist.evaluation.subjects import Real, Subject, draw_rows
from t2i_dist.runtime import cache, files, hardware, progress
from t2i_dist.runtime.chunks import chunks
from t2i_dist.runtime.world import World
from t2i_dist.text.clip import Clip

LARGE_NETWORK_BATCH = {"cpu": 4, "cuda": 128}
NOVELTY_QUERIES = 2000


class Probe(NamedTuple):
    """A feature extractor: a row of numbers for each image. Its network loads on first use."""

    key: str  # names the function in the cache
    run: Callable[[Subject, np.ndarray, Tensor], Tensor]  # of the subject, rows and their pixels


class Rows:
    """This rank's share of a probe's rows. Both properties are collectives."""

    def __init__(self, own: Tensor, start: int, world: World) -> None:
        self.own, self.start, self.world = own, start, world

    def columns(self, columns: slice) -> "Rows":
        return Rows(self.own[:, columns], self.start, self.world)

    def first(self, count: int) -> "Rows":
        return Rows(self.own[: max(0, count - self.start)], self.start, self.world)

    @cached_property
    def whole(self) -> Tensor:
        return self.world.concatenate(self.own.contiguous() if self.world.size > 1 else self.own)

    @cached_property
    def moments(self) -> metrics.Moments:
        own = metrics.Moments.of(self.own)
        return metrics.Moments(*map(self.world.add, (own.count, own.total, own.products)))


def _cache_path(*key: object) -> Path:
    return files.cache_folder() / "evaluation" / f"{files.fingerprint(key)[:32]}.entry"


def _store(path: Path, tensors: dict[str, Tensor]) -> None:
    cache.store(path, safetensors.torch.save({k: v.contiguous() for k, v in tensors.items()}))


def _recall(path: Path) -> dict[str, Tensor] | None:
    content = cache.recall(path)
    return safetensors.torch.load(content) if content else None


def _large(build: Callable[[], nn.Module], world: World, bf16: bool) -> Callable[[Tensor], Tensor]:
    network = functools.cache(lambda: build().to(world.device))

    def run(pixels: Tensor) -> Tensor:
        with hardware.autocast(world.device, bf16):
            batches = pixels.split(LARGE_NETWORK_BATCH[world.device.type])
            return torch.cat([network()(batch).float() for batch in batches])

    return run


def inception_probe(choice: str, world: World, bf16: bool) -> Probe:
    bf16 &= choice == networks.TIMM  # the 2015 network always runs in fp32
    run = _large(lambda: networks.inception(choice), world, bf16)
    return Probe(f"{networks.inception_name(choice)} {bf16=}", lambda _, __, pixels: run(pixels))


def clip_probe(world: World, bf16: bool) -> Probe:
    """100 times the cosine between an image and its caption, and no less than 0.

    Both sides are CLIP's own, whichever text encoder the model is conditioned on.
    """
    clip = functools.cache(lambda: Clip(world.device))
    embed = _large(lambda: networks.ClipImages(world.device), world, bf16)

    def run(subject: Subject, rows: np.ndarray, pixels: Tensor) -> Tensor:
        tokens = [clip().tokenize(caption)[0] for caption in subject.captions(rows)]
        pooled = torch.from_numpy(np.stack([caption[0] for caption in clip().features(tokens)]))
        return 100 * F.cosine_similarity(embed(pixels).cpu(), pooled.float()).clamp(min=0)[:, None]

    return Probe(f"{networks.CLIP_NAME} {bf16=}", run)


def match_probe(data: Prepared, world: World) -> Probe:
    matcher = functools.cache(lambda: neighbours.Matcher(data.test, world.device))
    return Probe("match", lambda subject, rows, pixels: matcher()(pixels, subject.captions(rows)))


def trained_classifier(data: Prepared, world: World) -> classifier.Classifier:
    """Rank 0 trains it, once for a set."""
    path = _cache_path(classifier.design(data.shape.channels).name, data.fingerprint)

    def obtain() -> dict[str, Tensor]:
        if stored := _recall(path):
            return stored
        print("Training the classifier that judges this set. It is kept for next time.", flush=True)
        rows = np.sort(draw_rows(data.train, classifier.MOST_IMAGES, 0))
        images = [
            torch.from_numpy(data.train.images(rows[part])) for part in chunks(range(len(rows)))
        ]
        labels = torch.from_numpy(data.train.samples["label"][rows].astype(np.int64))
        small = torch.cat([classifier.shrink(part) for part in images])
        state = classifier.fit(small, labels, len(data.classes), world.device).cpu().state_dict()
        _store(path, state)
        return state

    model = classifier.Classifier(data.shape.channels, len(data.classes))
    model.load_state_dict(world.first(obtain))
    return model.eval().requires_grad_(False).to(world.device)


def classifier_probe(data: Prepared, world: World) -> Probe:
    """The classifier's features, then its label."""
    model = trained_classifier(data, world)

    def run(subject: Subject, rows: np.ndarray, pixels: Tensor) -> Tensor:
        features, logits = model(pixels)
        return torch.cat([features, logits.argmax(1, keepdim=True)], 1)

    return Probe(f"{model.design.name} {float(model.head.weight.cpu().double().sum())}", run)


def _pass(
    subject: Subject, count: int, probes: Mapping[str, Probe], world: World, keep: int
) -> dict[str, Tensor]:
    """Each probe's rows for this rank's share, and the pixels of those among the first `keep`."""
    share = world.share(count)
    found: dict[str, Tensor] = {}
    kept = []
    name = f"{subject.split.name.capitalize()} images" if isinstance(subject, Real) else "Scoring"
    bar = progress.bar(name, len(share), "images", show=world.leads, brief=True)
    with world.together(), torch.no_grad(), bar:
        # A rank with no share still runs one image, to learn how wide the rows are.
        for rows in chunks(share or range(1), subject.batch_size):
            pixels = subject.pixels(rows).to(world.device)
            kept.append(pixels[: max(0, keep - rows[0])].to("cpu", copy=True))
            for kind, probe in probes.items():
                values = probe.run(subject, rows, pixels)
                if kind not in found:
                    found[kind] = torch.empty(max(1, len(share)), values.shape[1])
                first = rows[0] - share.start if share else 0
                found[kind][first : first + len(rows)] = values
            bar.update(len(rows))
    return {
        kind: rows[: len(share)] for kind, rows in (found | {"pixels": torch.cat(kept)}).items()
    }


def _novelty(pixels: Tensor, data: Prepared, world: World) -> Tensor:
    """[rows, 2]: each image's distances to the nearest two training images."""
    with world.together():
        rows = neighbours.parts(data.train, len(data.train) if len(pixels) else 0)
        return neighbours.two_nearest(pixels.to(world.device), data.train, rows).cpu()


def measure(
    subject: Subject,
    count: int,
    probes: Mapping[str, Probe],
    world: World,
    novel_to: Prepared | None,
) -> dict[str, Rows]:
    """Each probe's rows for the first `count` images, and with `novel_to` their novelty.

    Those of real images are cached.
    """
    keys = {kind: probe.key for kind, probe in probes.items()} | (
        {"novelty": "two nearest"} if novel_to else {}
    )
    paths = (
        {kind: _cache_path(key, subject.key, count) for kind, key in keys.items()}
        if isinstance(subject, Real)
        else {}
    )
    found = {}
    for kind, path in paths.items():
        stored = _recall(path)
        if all(world.gather(stored is not None)) and stored:
            share = world.share(len(stored["rows"]))
            found[kind] = Rows(stored["rows"][share.start : share.stop], share.start, world)
    if missing := [kind for kind in keys if kind not in found]:
        wanted = {kind: probes[kind] for kind in missing if kind in probes}
        own = _pass(subject, count, wanted, world, NOVELTY_QUERIES if "novelty" in missing else 0)
        if novel_to and "novelty" in missing:
            own["novelty"] = _novelty(own["pixels"], novel_to, world)
        for kind in missing:
            found[kind] = Rows(own[kind], world.share(count).start, world)
            if kind in paths:
                whole = found[kind].whole
                if world.leads:
                    _store(paths[kind], {"rows": whole})
    return found
