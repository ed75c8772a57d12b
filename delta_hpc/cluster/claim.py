"""One run at a time on an output. The kernel drops a dead run's lock, so none is ever stale."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from delta_hpc.errors import InputError


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[int]:
    """Yield the descriptor. A child process that inherits it holds the lock too."""
    with path.open("a+") as file:
        try:
            fcntl.flock(
                file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
            )
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(
                    f"Another run is using {path.parent}. Wait for it, stop it, or choose "
                    "another output; `delta-hpc status` shows what it is doing."
                ) from error
            raise InputError(
                f"output: the file system of {path.parent} has no file locks ({error.strerror}). "
                "Choose a folder on one that has, such as the cluster's scratch space."
            ) from error
        yield file.fileno()
