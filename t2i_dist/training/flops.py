"""A step's arithmetic, beside what the GPU could do at best."""

import re

import torch

from t2i_dist.data.batch import Batch
from t2i_dist.methods.base import Method

# Dense bf16 TFLOP/s, by a word in the GPU's name. The first that fits counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "GH200": 989, "B200": 2250}
PEAKS |= {"A100": 312, "A40": 150, "A10": 125, "L40S": 362, "L4": 121, "RTX 4090": 165}


def peak(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next(
        (1e12 * rate for gpu, rate in PEAKS.items() if re.search(rf"\b{gpu}\b", name)), None
    )


def per_image(method: Method, probe: Batch) -> float:
    """Of all phases' products and convolutions, forward and backward, with nothing recomputed."""
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    total = 0.0
    for phase in method.phases:
        network = method.get_submodule(phase.network).requires_grad_()
        with FlopCounterMode(display=False) as counter:
            torch.stack(list(phase.loss(probe).values())).sum().backward()
        network.requires_grad_(False).zero_grad()
        total += counter.get_total_flops() / phase.every
    return total / len(probe.images)
