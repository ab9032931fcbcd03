"""Whether the GPUs that a job was given can be used. torch alone would fall back to the CPU."""

import os
import warnings
from pathlib import Path

import torch

DEVICE_FILES = Path("/dev")


def _allotted() -> bool:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return visible not in ("", "-1", "NoDevFiles")  # the last is Slurm's word for none
    if "SLURM_JOB_ID" in os.environ:
        return os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    return any(DEVICE_FILES.glob("nvidia[0-9]*"))


def unusable() -> str | None:
    """A message, if this process has been given a GPU that torch cannot use."""
    with warnings.catch_warnings(action="ignore"):  # the message below says the same
        if not _allotted() or torch.cuda.is_available():
            return None
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            return (
                f"There is a GPU, but PyTorch {torch.__version__} cannot use it: {reason}.\n"
                "docs/gpu.md says which driver is needed. To use the CPU, set "
                "CUDA_VISIBLE_DEVICES=''."
            )
    return None


def uuid(device: torch.device) -> str | None:
    """Names a GPU whatever number it has in this process. None for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
