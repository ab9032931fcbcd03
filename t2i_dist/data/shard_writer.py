"""Writing a WebDataset shard. `tarfile` spends longer on a header than a small PNG takes."""

import hashlib
import os
import tarfile
from pathlib import Path

from t2i_dist.runtime import files

BLOCK = tarfile.BLOCKSIZE
# A member's header is this one, with its own name, size and checksum.
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_MODE, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_FIXED_SUM = sum(_MODE + _TIME + b" " * 8 + _REST)


class ShardWriter:
    """The same members give the same bytes. They are hashed as they are written."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self.file, self.digest, self.size = path.open("wb", 1 << 20), hashlib.sha256(), 0

    def add(self, name: str, content: bytes) -> int:
        """Returns the content's offset. The name is ASCII, and under 100 characters."""
        encoded, size = name.encode(), b"%011o\0" % len(content)
        checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(size))
        header = (encoded.ljust(100, b"\0"), _MODE, size, _TIME, checksum, _REST)
        offset = self.size + BLOCK
        self._write(b"".join((*header, content, bytes(-len(content) % BLOCK))))
        return offset

    def finish(self) -> files.Seal:
        self._write(bytes(2 * BLOCK))
        self.file.flush()
        os.fsync(self.file.fileno())
        return files.Seal(bytes=self.size, sha256=self.digest.hexdigest())

    def close(self) -> None:
        self.file.close()

    def _write(self, block: bytes) -> None:
        self.file.write(block)
        self.digest.update(block)
        self.size += len(block)
