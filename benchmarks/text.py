"""Encoding captions, beside open_clip's `encode_text`. Both are in fp32, with tokenising."""

import numpy as np
import open_clip
import torch

from benchmarks.releases import random_captions
from benchmarks.timing import rates
from t2i_dist.runtime import hardware
from t2i_dist.text.clip import Clip

if __name__ == "__main__":
    hardware.tune()
    device = hardware.default_device()
    encoder = Clip(device)
    model = open_clip.create_model("ViT-B-32-quickgelu", "openai", device=device).eval()
    count = 128 if device.type == "cpu" else 2048
    short, long = random_captions(count, 3, 8), random_captions(count // 4, 30, 60)
    for name, captions in [("Short", short), ("Long", long)]:
        found = {}

        def ours(captions=captions, found=found):
            features = encoder.encode([encoder.tokenize(caption)[0] for caption in captions])
            found["ours"] = np.stack([rows[0] for rows in features])
            return len(captions)

        @torch.inference_mode()
        def theirs(captions=captions, found=found):
            found["theirs"] = model.encode_text(open_clip.tokenize(list(captions)).to(device)).cpu()
            return len(captions)

        tokens = np.mean([len(encoder.tokenize(caption)[0]) for caption in captions])
        rates(
            f"{name} captions/s ({tokens:.0f} tokens)", {"t2i-dist": ours, "open_clip": theirs}, 3
        )
        np.testing.assert_allclose(found["ours"], found["theirs"], rtol=1e-3, atol=1e-3)
