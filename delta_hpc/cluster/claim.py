"""One run at a time on an output. The kernel drops a dead run's lock, so none is ever stale."""

import errno
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from delta_hpc.errors import InputError

# `status` takes the lock for an instant, and a killed run's ranks need a moment to follow it.
PATIENCE_S = 1.5


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise InputError(
            f"output: the file system of {file.name} has no file locks ({error.strerror}). "
            "Choose a folder on one that has, such as the cluster's scratch space."
        ) from error
    return True


def is_locked(path: Path) -> bool:
    try:
        with path.open("r+") as file:
            return not _try_lock(file, fcntl.LOCK_EX)
    except (OSError, InputError):  # no output yet, or someone else's
        return False


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[int]:
    """Yield the descriptor. A child process that inherits it holds the lock too."""
    deadline_s = time.monotonic() + PATIENCE_S
    # A shared lock needs no more than reading, which is all that `status` may be allowed.
    with path.open("r" if shared else "a+") as file:
        while not _try_lock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            if not wait and time.monotonic() > deadline_s:
                raise InputError(
                    f"Another run is using {path.parent}. Wait for it, stop it, or choose "
                    "another output; `delta-hpc status` shows what it is doing."
                )
            time.sleep(0.05)
        yield file.fileno()
