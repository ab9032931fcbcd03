"""The pretrained weights that the project uses, and where they come from."""

from dataclasses import dataclass
from pathlib import Path

from t2i_dist.errors import UserError

LONGEST_TIMEOUT = 2_000_000  # seconds; epoll counts milliseconds in 31 bits


def cap_timeout() -> None:
    """A huge HF_HUB_ETAG_TIMEOUT means "wait for ever", but overflows in the hub's HTTP client."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)


@dataclass(frozen=True)
class Weights:
    repository: str
    file: str

    def path(self) -> Path:
        """The file in the Hugging Face cache. Only a file that is not there needs the network."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(self.repository, self.file), str):
            return Path(cached)
        cap_timeout()
        try:
            return Path(hf_hub_download(self.repository, self.file))
        except OSError as error:
            raise missing(self.repository, "t2i-dist fetch") from error


def missing(name: str, command: str) -> UserError:
    return UserError(
        f"The weights of {name} are not on this machine, and the download failed.\n"
        f"Run `{command}` where there is internet, with the same home folder."
    )


CLIP = Weights("timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors")
INCEPTION = Weights("timm/inception_v3.tv_in1k", "model.safetensors")
RESNET = Weights("timm/resnet18.a1_in1k", "model.safetensors")  # helps to train; never scores
