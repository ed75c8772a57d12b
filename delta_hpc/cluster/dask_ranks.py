"""A Dask cluster made of the ranks that a launcher started."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any

from delta_hpc.cluster.ranks import World

_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}
_CREDENTIALS = "tls_ca_file", "tls_worker_cert", "tls_worker_key"


def on_ranks(world: World, threads: int, work: Callable[[Any], Any]) -> Any:
    """Run `work(client)` on the first rank while all serve as workers. Each gets its JSON result.

    A scheduler runs whatever it is sent, and other users share the network, so it accepts only
    holders of a certificate that is made for this run.
    """
    import dask
    from distributed import Client, LocalCluster, Security, Worker

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    host = "127.0.0.1" if world.local_size == world.size else socket.gethostname()
    options: dict[str, Any] = {
        "host": host,
        "protocol": "tls",
        "memory_limit": 0,
        "dashboard_address": None,
    }

    async def serve(address: str, credentials: dict[str, str]) -> None:
        security = Security(require_encryption=True, **credentials)
        async with Worker(address, nthreads=threads, security=security, **options) as worker:
            await worker.finished()

    result = None
    with dask.config.set(_SETTINGS), world.together():
        if not world.leads:
            asyncio.run(serve(*world.gather(None)[0]))
        else:
            security = Security.temporary()
            cluster = LocalCluster(
                n_workers=1,
                threads_per_worker=threads,
                processes=False,
                security=security,
                silence_logs=logging.CRITICAL,
                **options,
            )
            with cluster, Client(cluster, set_as_default=False) as client:
                world.gather(
                    [cluster.scheduler_address, {n: getattr(security, n) for n in _CREDENTIALS}]
                )
                client.wait_for_workers(world.size)
                result = work(client)
    return world.gather(result)[0]
