"""Progress and messages, on standard error. Library users can silence them with `quiet`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_S = 15.0
_quiet = False


def quiet(on: bool = True) -> None:
    global _quiet
    _quiet = on


def is_quiet() -> bool:
    return _quiet


def say(message: str) -> None:
    if not _quiet:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="")`: a bar on a terminal, a line now and then in a log."""
    if sys.stderr.isatty() and not _quiet:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn("  {task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda note="": bar.update(task, advance=1, description=f"{label} {note}")
        return
    done, last_s = 0, time.monotonic()

    def advance(note: str = "") -> None:
        nonlocal done, last_s
        done += 1
        if time.monotonic() - last_s > LOG_INTERVAL_S:
            last_s = time.monotonic()
            say(f"  {label} {note or f'{done} of {total}'}")

    yield advance
