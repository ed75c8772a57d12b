"""Independent tasks on Dask: local threads, or the workers of a `distributed` cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from delta_hpc.cluster import signals
from delta_hpc.console import progress
from delta_hpc.errors import InputError
from delta_hpc.files import read_json, write_json

CONNECT_TIMEOUT_S = 30
WORKER_TIMEOUT_S = 600


def _run(task: Callable[[Any], Any], item: Any, record: Path | None) -> Any:
    signals.check()
    if record is None:
        return task(item)
    if not record.parent.is_dir():
        raise InputError(f"A Dask worker cannot see {record.parent}. Use a shared file system.")
    if not record.exists():
        write_json(record, task(item))
    return read_json(record)


@dataclass(frozen=True)
class Pool:
    """With `records`, each result is kept there as JSON, and a rerun skips finished tasks.

    A task may run twice, as after a worker's death, so each writes its files atomically.
    """

    threads: int
    client: Any = None
    records: Path | None = None

    def map(self, label: str, task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        calls = [
            partial(_run, task, item, self.records and self.records / f"{label}-{i}.json")
            for i, item in enumerate(items)
        ]
        with progress(label, len(calls)) as advance:
            if self.client:
                return self._on_cluster(calls, advance)
            return self._on_threads(calls, advance)

    def _on_threads(self, calls: list[Any], advance: Callable[[], None]) -> list[Any]:
        from concurrent.futures import ThreadPoolExecutor

        import dask.threaded
        from dask.callbacks import Callback
        from threadpoolctl import threadpool_limits

        graph: Any = {f"task-{i}": (call,) for i, call in enumerate(calls)}
        # Our own pool, so that no task is still writing once an error has been raised.
        with (
            threadpool_limits(1),
            ThreadPoolExecutor(self.threads) as pool,
            Callback(posttask=lambda *_: advance()),
        ):
            return list(dask.threaded.get(graph, list(graph), pool=pool))

    def _on_cluster(self, calls: list[Any], advance: Callable[[], None]) -> list[Any]:
        from distributed import as_completed

        futures = [self.client.submit(call, pure=False) for call in calls]
        results = {}
        try:
            for future, result in as_completed(futures, self.client.loop, with_results=True):
                results[future.key] = result
                advance()
                signals.check()
        finally:
            self.client.cancel(futures)
        return [results[future.key] for future in futures]


@contextmanager
def connect(address: str | None) -> Iterator[Any]:
    """A client of the user's own cluster; None without an address."""
    if address is None:
        yield None
        return
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"compute.dask_scheduler: cannot reach {address} ({error}). "
            "Start the scheduler, or leave the key out to work on this machine."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
        except TimeoutError as error:
            raise InputError(f"compute.dask_scheduler: {address} has no workers.") from error
        yield client
