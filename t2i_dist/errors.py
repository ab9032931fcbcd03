"""Failures that the user can cure, and that are therefore shown without a traceback."""

import errno
import signal

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PEER_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class UserError(Exception):
    """The message, of one or two lines, names the cause and the cure."""


class SharedError(UserError):
    """A `UserError` that every rank raises, and that only the first rank prints."""


class Stopped(KeyboardInterrupt):
    """A signal ended a run early, after a save. As with Ctrl-C, `except Exception` lets it pass."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(number)
        self.signal = number

    def __str__(self) -> str:
        return f"The run was saved, and stopped on {self.signal.name}. The same call resumes it."


def explain(error: BaseException) -> str | None:
    """What to tell the user, or None for a fault of ours, which deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        cure = " Free some space, and run the same command again." * (error.errno in DISK_FULL)
        return f"{error.filename or 'Cannot go on'}: {error.strerror}.{cure}"
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in PEER_LOST):
        return "Another rank has died. Run the same command again to carry on."
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for this on CUDA only, and a bare RuntimeError on the CPU."""
    text = str(error)
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate" in text
