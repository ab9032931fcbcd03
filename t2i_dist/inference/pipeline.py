"""From a model file and prompts to images."""

__lazy_modules__ = ["t2i_dist.inference.variation"]  # it brings in every image decoder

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
from t2i_dist.inference import variation
from t2i_dist.inference.replay import ReplayingSampler
from t2i_dist.inference.walks import FRAMES, BlendedNoise, Walk, blend
from t2i_dist.methods.base import Source
from t2i_dist.runs import model_file
from t2i_dist.runs.model_file import ModelFile
from t2i_dist.runtime import hardware, pictures
from t2i_dist.seeds import ImageNoise, Noise
from t2i_dist.text import prompts as prompt_cache
from t2i_dist.text.features import Features, Text, padded_length

MAX_IMAGES = 10_000_000

type OneSeed = int | torch.Generator | None
type Setting = float | tuple[int, int] | None
type Seed = OneSeed | Sequence[OneSeed]
type Picture = str | PathLike[str] | Image.Image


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


def _to_pil(batches: Iterator[np.ndarray]) -> list[Image.Image]:
    return [pictures.to_pil(pixels) for batch in batches for pixels in batch]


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
        image: Picture | None = None,
        strength: float | None = None,
        **settings: Setting,
    ) -> list[Image.Image]:
        """An image for each prompt. Repeat a prompt to get several different images of it.

        The `seed` is a number, a `torch.Generator`, None for torch's global generator, or a list
        with one of those for each prompt.

        The `settings` are `steps`, `guidance`, `autoguidance`, `discriminator_guidance` and `size`
        (a side, or the width and the height), and default to the recipe's. Guidance steers away
        from `negative`.

        With an `image`, a file or a PIL image, the results are variations of it (img2img). A
        `strength` of 0 keeps all of it, and 1 nothing.
        """
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        sampling = self.sampling(settings, negative)
        source = self.source(image, strength, sampling)
        return _to_pil(self.stream(listed, seed, sampling, negative, source))

    def walk(
        self,
        prompt: str,
        to_prompt: str | None = None,
        *,
        seed: OneSeed = 0,
        to_seed: OneSeed = None,
        frames: int = FRAMES,
        negative: str = "",
        image: Picture | None = None,
        strength: float | None = None,
        **settings: Setting,
    ) -> list[Image.Image]:
        """Interpolate from `generate(prompt, seed)` to another prompt, another seed, or both.

        Without `to_seed`, all the frames have the same noise. The rest is as for `generate`.
        """
        walk = Walk(to_prompt, None if to_seed is None else _number(to_seed), frames)
        sampling = self.sampling(settings, negative)
        source = self.source(image, strength, sampling)
        return _to_pil(self.stream([prompt], seed, sampling, negative, source, walk))

    def source(
        self, image: Picture | None, strength: float | None, sampling: Sampling
    ) -> Source | None:
        """The picture to vary, at the size that will be drawn."""
        if image is None:
            if strength is not None:
                raise UserError("A strength says how far to vary a picture. Give the image too.")
            return None
        if not self.method.varies:
            raise UserError(
                f"A {self.metadata.recipe} model cannot vary a picture. That takes a flow model: "
                "a run of diffusion, latent-diffusion, transformer or guide."
            )
        shape = self.metadata.spec.shape
        sides = sampling.size[::-1] if sampling.size else shape.sides
        return variation.read(image, strength, sides, shape.channels, self.device)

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
        self,
        prompts: Sequence[str],
        seed: Seed,
        sampling: Sampling,
        negative: str = "",
        source: Source | None = None,
        walk: Walk | None = None,
    ) -> Iterator[np.ndarray]:
        """The images in order, as uint8 [B, H, W, C], a batch at a time.

        With a `walk`, each prompt's image is followed by the rest of its frames.
        """
        frames = walk.frames if walk else 1
        if (count := len(prompts) * frames) > MAX_IMAGES:
            raise UserError(f"{count:,} images are asked for; the limit is {MAX_IMAGES:,}.")
        ends = walk.ends(prompts) if walk else []
        for prompt in (*prompts, *ends, negative):
            prompt_cache.check(prompt)
        numbers = end_numbers = image_seeds(prompts, seed)
        if walk and walk.to_seed is not None:
            end_numbers = image_seeds(ends, walk.to_seed)
        [against] = self.prompts.features([negative])
        at_once = self.batch_size
        if sampling.size:
            at_once = hardware.inference_batch(self.device, math.prod(sampling.size))
        for start in range(0, count, at_once):
            places = range(start, min(count, start + at_once))
            rows = [place // frames for place in places]
            captions = self.prompts.features([prompts[row] for row in rows])
            own = [numbers[row] for row in rows]
            if not (walk or source):
                yield self.draw(captions, own, sampling, against).cpu().numpy()
                continue
            noise: Noise = ImageNoise(own, self.device)
            if walk:
                shares = [walk.share(place % frames) for place in places]
                if walk.to_prompt is not None:
                    [end] = self.prompts.features([walk.to_prompt])
                    captions = [blend(c, end, s) for c, s in zip(captions, shares, strict=True)]
                noise = BlendedNoise(own, [end_numbers[row] for row in rows], shares, self.device)
            texts = Text.pad(captions).to(self.device), Text.pad([against]).to(self.device)
            yield self._sample(*texts, noise, sampling, source).cpu().numpy()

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

    @torch.no_grad()
    def _sample(
        self,
        text: Text,
        negative: Text,
        noise: Noise,
        sampling: Sampling,
        source: Source | None = None,
    ) -> Tensor:
        with hardware.autocast(self.device, self.bf16):
            if source:
                return to_pixels(self.method.vary(text, negative, noise, sampling, source))
            return to_pixels(self.method.sample(text, negative, noise, sampling))
