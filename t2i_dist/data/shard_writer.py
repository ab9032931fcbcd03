"""Writing a WebDataset shard. `tarfile` spends longer on a header than a small PNG takes."""

import hashlib
import os
import tarfile
from functools import lru_cache
from pathlib import Path

from t2i_dist.runtime import files

BLOCK, BYTES_A_WRITE = tarfile.BLOCKSIZE, 1 << 18
# A member's header is this one, with its own name, size and checksum.
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_MODE, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_FIXED_SUM = sum(_MODE + _TIME + b" " * 8 + _REST)


@lru_cache(1024)
def _after_name(size: int, name_sum: int) -> bytes:
    """The rest of a header. Few sizes and sums of a name's bytes occur among tiny members."""
    digits = b"%011o\0" % size
    return b"%b%b%b%06o\0 %b" % (_MODE, digits, _TIME, _FIXED_SUM + name_sum + sum(digits), _REST)


class ShardWriter:
    """The same members give the same bytes. They are hashed as they are written."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self.file, self.digest, self.written = path.open("wb"), hashlib.sha256(), 0
        self.waiting = bytearray()

    @property
    def size(self) -> int:
        return self.written + len(self.waiting)

    def add(self, name: str, content: bytes) -> int:
        """Returns the content's offset. The name is ASCII, and under 100 characters."""
        encoded, size, waiting = name.encode(), len(content), self.waiting
        waiting += encoded.ljust(100, b"\0")
        waiting += _after_name(size, sum(encoded))
        offset = self.size
        waiting += content
        waiting += bytes(-size % BLOCK)
        if len(waiting) > BYTES_A_WRITE:
            self._write()
        return offset

    def finish(self) -> files.Seal:
        self.waiting += bytes(2 * BLOCK)
        self._write()
        self.file.flush()
        os.fsync(self.file.fileno())
        return files.Seal(bytes=self.size, sha256=self.digest.hexdigest())

    def close(self) -> None:
        self.file.close()

    def _write(self) -> None:
        self.file.write(self.waiting)
        self.digest.update(self.waiting)
        self.written += len(self.waiting)
        self.waiting.clear()
