"""Sets of images to score: generated or real, each in a fixed order."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from t2i_dist import seeds
from t2i_dist.config import Sampling
from t2i_dist.data import order
from t2i_dist.data.batch import to_pixels, to_signed
from t2i_dist.data.prepared import EMPTY_CAPTION, Prepared, Split
from t2i_dist.errors import UserError
from t2i_dist.inference.pipeline import Pipeline, image_seeds
from t2i_dist.methods.latent import Latent
from t2i_dist.runtime import hardware

LOOKED_AT = 200_000  # samples, when classes are evened out


class Subject(Protocol):
    count: int
    batch_size: int
    labels: np.ndarray  # what each image should show, or -1
    captioned: bool

    def pixels(self, rows: np.ndarray) -> Tensor:
        """uint8 [rows, H, W, C]."""

    def captions(self, rows: np.ndarray) -> list[str]: ...


def draw_rows(split: Split, count: int, draw: int, like_test: bool = False) -> np.ndarray:
    """Up to `count` random samples. The classes of a labelled set take turns.

    With `like_test`, each class gets as many as a model is asked for, however rare it is.
    """
    looked_at = min(len(split), max(count, LOOKED_AT))
    rows = order.samples_at(np.arange(looked_at), len(split), seeds.derive("draw", draw))
    if split.data.manifest["captioned"]:
        return rows[:count]
    labels = split.samples["label"][rows]
    by_class = np.argsort(labels, kind="stable")
    turns = np.arange(looked_at) - np.searchsorted(labels[by_class], labels[by_class])
    in_turn = np.argsort(turns, kind="stable")
    if like_test:
        asked = asked_split(split.data).samples["label"][asked_rows(split.data, count)]
        quota = np.bincount(asked, minlength=len(split.data.classes))
        matching = in_turn[(turns < quota[labels[by_class]])[in_turn]]
        in_turn = matching if len(matching) > 1 else in_turn
    return rows[by_class[in_turn][:count]]


def asked_split(data: Prepared) -> Split:
    """Whose captions are the prompts. A set with no test image has only training captions."""
    return data.test if len(data.test) else data.train


def asked_rows(data: Prepared, count: int) -> np.ndarray:
    """The samples whose captions a model is asked for, repeated if they are too few."""
    return np.resize(draw_rows(asked_split(data), count, 0), count)


class Real:
    batch_size = 128
    captioned = True

    def __init__(self, split: Split, count: int, draw: int = 0) -> None:
        self.split, self.rows = split, draw_rows(split, count, draw, split.name == "train")
        self.count, self.labels = len(self.rows), split.samples["label"][self.rows]
        self.key = [split.data.fingerprint, split.name, self.count, draw]

    def pixels(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.split.images(self.rows[rows]))

    def captions(self, rows: np.ndarray) -> list[str]:
        return self.split.data.strings(self.split.first_captions(self.rows[rows]))


class Reconstructed(Real):
    """Real images through a latent model's autoencoder, which no model on it can better."""

    def __init__(self, real: Real, pipeline: Pipeline, method: Latent) -> None:
        vars(self).update(vars(real))
        self.pipeline, self.method, self.batch_size = pipeline, method, pipeline.batch_size
        codec = method.teacher.state_dict().values()
        own = [pipeline.metadata.spec.model_dump()["teacher"]["model"], pipeline.bf16]
        self.key = [*real.key, own, [float(tensor.double().sum()) for tensor in codec]]

    def pixels(self, rows: np.ndarray) -> Tensor:
        images = to_signed(super().pixels(rows).to(self.pipeline.device))
        with hardware.autocast(images.device, self.pipeline.bf16):
            return to_pixels(self.method.reconstruct(images))


class Generated:
    """The model's images for the first captions of the test images that it is compared with."""

    captioned = True

    def __init__(
        self, pipeline: Pipeline, data: Prepared, count: int, sampling: Sampling, seed: int = 0
    ) -> None:
        shape = pipeline.metadata.spec.shape
        if shape.image != data.shape.image:
            raise UserError(
                f"The model's images are {shape}, and those of {data.folder} are {data.shape}. "
                "Name its own set with --data."
            )
        shape.text.require(data.shape.text, "The model", str(data.folder))
        rows = asked_rows(data, count)
        self.pipeline, self.data = pipeline, data
        self.sampling = sampling.model_copy(update={"size": None})  # the set's
        self.count, self.batch_size = count, pipeline.batch_size
        self.labels = asked_split(data).samples["label"][rows]
        self.numbers = asked_split(data).first_captions(rows)
        self.seeds = image_seeds(data.strings(self.numbers), seed)
        [self.empty] = data.features(np.array([EMPTY_CAPTION]))

    def pixels(self, rows: np.ndarray) -> Tensor:
        numbers = [self.seeds[row] for row in rows]
        features = self.data.features(self.numbers[rows])
        return self.pipeline.draw(features, numbers, self.sampling, self.empty)

    def captions(self, rows: np.ndarray) -> list[str]:
        return self.data.strings(self.numbers[rows])
