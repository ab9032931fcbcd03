"""From a model file and prompts to images."""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from t2i_dist import seeds
from t2i_dist.config import Sampling, validate
from t2i_dist.data.batch import to_pixels
from t2i_dist.errors import UserError
from t2i_dist.inference.replay import ReplayingSampler
from t2i_dist.runs import model_file
from t2i_dist.runs.model_file import ModelFile
from t2i_dist.runtime import hardware, pictures
from t2i_dist.seeds import Noise
from t2i_dist.text import prompts as prompt_cache
from t2i_dist.text.features import Features, Text, padded_length

MAX_IMAGES = 10_000_000

type OneSeed = int | torch.Generator | None
type Setting = float | tuple[int, int] | None
type Seed = OneSeed | Sequence[OneSeed]


def _number(seed: object) -> int:
    """A generator moves on, as it would if the image's noise were drawn from it."""
    if seed is None or isinstance(seed, torch.Generator):
        device = "cpu" if seed is None else seed.device
        return int(torch.randint(2**62, (), generator=seed, device=device))
    try:
        return operator.index(seed)  # type: ignore[arg-type]
    except TypeError:
        raise UserError(
            f"A seed is a whole number, a torch.Generator or None, and {seed!r} is not."
        ) from None


def image_seeds(prompts: Sequence[str], seed: Seed) -> list[int]:
    """With one seed for all, an image's index counts the earlier images of the same prompt."""
    if isinstance(seed, list | tuple | range) or getattr(seed, "ndim", False):
        listed = list(cast(Sequence[OneSeed], seed))
        if len(listed) != len(prompts):
            raise UserError(f"There are {len(listed)} seeds for {len(prompts)} prompts.")
        return [image_seeds([p], _number(own))[0] for p, own in zip(prompts, listed, strict=True)]
    seed = _number(seed)
    seen: Counter[str] = Counter()
    found = []
    for prompt in prompts:
        found.append(seeds.derive("image", seed, prompt, seen[prompt]))
        seen[prompt] += 1
    return found


class Pipeline:
    def __init__(self, model: ModelFile, device: torch.device, precision: str = "auto") -> None:
        self.metadata, self.device = model.metadata, device
        self.bf16 = hardware.uses_bf16(precision, device)
        self.method = model.method().to(device)
        self.prompts = prompt_cache.Prompts(self.metadata.spec.shape.text, device, model.prompts)
        self.batch_size = hardware.inference_batch(device, self.metadata.spec.shape.pixels)
        self.sampler = ReplayingSampler(self._sample, device)
        hardware.expect_large_tensors()

    @classmethod
    def load(cls, run: str | PathLike[str], device: str | None, precision: str) -> "Pipeline":
        where = torch.device(device) if device else hardware.default_device()
        return cls(model_file.read(Path(run)), where, precision)

    def generate(
        self,
        prompts: str | Sequence[str],
        seed: Seed = 0,
        *,
        negative: str = "",
        **settings: Setting,
    ) -> list[Image.Image]:
        """An image for each prompt. Repeat a prompt to get several different images of it.

        The `seed` is a number, a `torch.Generator`, None for torch's global generator, or a list
        with one of those for each prompt.

        The `settings` are `steps`, `guidance`, `discriminator_guidance` and `size` (a side, or the
        width and the height), and default to the recipe's. Guidance steers away from `negative`.
        """
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        batches = self.stream(listed, seed, self.sampling(settings, negative), negative)
        return [pictures.to_pil(pixels) for batch in batches for pixels in batch]

    def sampling(self, settings: Mapping[str, Setting], negative: str = "") -> Sampling:
        """The model's defaults with these changes. One that would be ignored is an error."""
        defaults = self.metadata.spec.sample.model_dump()
        asked = {**settings, "negative": negative or None}
        if isinstance(side := asked.get("size"), int):
            asked["size"] = side, side
        defaults["size"] = defaults["size"] or self.metadata.spec.shape.sides[::-1]
        changes = {k: v for k, v in asked.items() if v is not None and v != defaults.get(k)}
        if unknown := [name for name in changes if name not in self.method.sampler_options]:
            takes = ", ".join(self.method.sampler_options) or "no sampler setting"
            fixed = " Its networks draw one fixed shape; a transformer's draw any."
            raise UserError(
                f"A {self.metadata.recipe} model has no setting `{unknown[0]}`. It takes {takes}."
                + fixed * (unknown[0] == "size")
            )
        changes.pop("negative", None)
        sampling = validate(Sampling, self.metadata.spec.sample.model_dump() | changes)
        if negative and sampling.guidance == 1:
            raise UserError("A negative prompt acts through guidance. Set the guidance above 1.")
        return sampling

    def stream(
        self, prompts: Sequence[str], seed: Seed, sampling: Sampling, negative: str = ""
    ) -> Iterator[np.ndarray]:
        """The images in order, as uint8 [B, H, W, C], a batch at a time."""
        if len(prompts) > MAX_IMAGES:
            raise UserError(f"{len(prompts):,} images are asked for; the limit is {MAX_IMAGES:,}.")
        for prompt in (*prompts, negative):
            prompt_cache.check(prompt)
        numbers = image_seeds(prompts, seed)
        [against] = self.prompts.features([negative])
        at_once = self.batch_size
        if sampling.size:
            at_once = hardware.inference_batch(self.device, math.prod(sampling.size))
        for start in range(0, len(prompts), at_once):
            rows = slice(start, start + at_once)
            pixels = self.draw(
                self.prompts.features(prompts[rows]), numbers[rows], sampling, against
            )
            yield pixels.cpu().numpy()

    @torch.no_grad()
    def draw(
        self,
        captions: Sequence[Features],
        numbers: Sequence[int],
        sampling: Sampling,
        negative: Features,
    ) -> Tensor:
        """One batch, with a seed for each image, as uint8 [B, H, W, C] on the device."""
        length = max(map(len, captions)) - 1
        if self.device.type == "cuda":  # few shapes, so that a graph fits many batches
            length = padded_length(length)
        return self.sampler(Text.pad(captions, length), Text.pad([negative]), numbers, sampling)

    def _sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        with hardware.autocast(self.device, self.bf16):
            return to_pixels(self.method.sample(text, negative, noise, sampling))
