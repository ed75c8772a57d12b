"""SIGTERM and SIGUSR1 ask a run to save and stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from delta_hpc.errors import Interrupted

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1
_received: list[int] = []


@contextmanager
def catching() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = [signal.signal(s, lambda number, _: _received.append(number)) for s in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, previous):
            signal.signal(number, handler)
        _received.clear()


def requested() -> bool:
    return bool(_received)


def interruption() -> Interrupted:
    return Interrupted("Stopped by a signal. The work so far is saved: run again to go on.")


def check() -> None:
    if requested():
        raise interruption()
