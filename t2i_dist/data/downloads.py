"""Public sets that `prepare` fetches by name, once, into the user's cache."""

import http.client
import urllib.request
from pathlib import Path
from typing import NamedTuple

from t2i_dist.errors import UserError
from t2i_dist.runtime import files, progress

TIMEOUT_SECONDS = 60


class Download(NamedTuple):
    url: str
    seal: files.Seal


DOWNLOADS = {
    # The binary version, since the Python version is pickles. TensorFlow Datasets publishes its
    # size and SHA-256, in url_checksums/cifar10.txt.
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        files.Seal(
            bytes=170_052_171,
            sha256="c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ),
}


def fetch(download: Download) -> Path:
    """The checked file. A cached copy that has been damaged is fetched again."""
    path = files.cache_folder() / "downloads" / download.url.rpartition("/")[2]
    with files.lock(path.with_name(".lock")):
        if files.damage(path, download.seal, read=True):
            draft = path.with_name(f".{path.name}.partial")
            try:
                _receive(download, draft)
                files.commit(draft, path)
            finally:
                draft.unlink(missing_ok=True)
    return path


def _receive(download: Download, draft: Path) -> None:
    url, size = download.url, download.seal["bytes"]
    cure = "Try again, or download it another way and give that file as the source."
    print(f"Downloading {url} ({size / 1e6:.0f} MB).", flush=True)
    with draft.open("wb") as file, progress.bar("Download", -(-size // 10**6), "MB") as bar:
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                while file.tell() <= size and (block := response.read(10**6)):
                    file.write(block)
                    bar.update()
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise UserError(f"Cannot download {url}: {reason}.\n{cure}") from error
    if files.seal(draft) != download.seal:
        raise UserError(f"What came from {url} does not have its published checksum.\n{cure}")
