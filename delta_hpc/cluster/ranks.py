"""The one module that knows the launcher: rank, size, device, and talk between ranks.

torchrun, srun, mpiexec and a plain command all lead to the same `World`.
"""

import json
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from delta_hpc.cluster import resources
from delta_hpc.errors import DeltaError, InputError, Interrupted, explained

# Ranks may wait through another's whole stage. A dead peer shows at once, as a closed connection.
WAIT = timedelta(hours=48)
RENDEZVOUS = timedelta(minutes=10)
LOCAL_TEAM = "DELTA_HPC_TEAM"  # the folder where the ranks of a plain command meet

Result = TypeVar("Result")


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int


def launched() -> Launch | None:
    """How this process was started, if it is one of several ranks.

    torchrun comes first, because under srun it leaves SLURM_PROCID counting nodes. A batch shell
    has SLURM_PROCID too, but only a step has SLURM_STEP_NUM_TASKS.
    """
    for launcher, rank, size in (
        ("torchrun", "RANK", "WORLD_SIZE"),
        ("mpi", "PMI_RANK", "PMI_SIZE"),
        ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ):
        if rank in os.environ and size in os.environ:
            launch = Launch(launcher, int(os.environ[rank]), int(os.environ[size]))
            return launch if launch.size > 1 or launcher == "torchrun" else None
    return None


# Gloo's thread must not be the last to hold a tensor. Freeing one takes Python's lock, and a thread
# that asks for it while Python is exiting aborts the process, after all its work is done.
_recent_work: deque[Any] = deque(maxlen=8)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine
    gpu: int | None = None
    threads: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def share(self, count: int) -> range:
        """This rank's stretch of `count` items."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The float64 sum over ranks."""
        values = np.array(values, np.float64)
        if self.size > 1:
            import torch

            work = torch.distributed.all_reduce(torch.from_numpy(values), async_op=True)
            _recent_work.append(work)
            work.wait()
        return values

    def barrier(self) -> None:
        self.total(np.zeros(1))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON; torch's own object calls would unpickle it."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = self.total(np.eye(1, self.size, self.rank)[0] * len(text)).astype(int)
        joined = np.zeros(lengths.sum())
        joined[lengths[: self.rank].sum() :][: len(text)] = text
        parts = np.split(self.total(joined).astype(np.uint8), lengths.cumsum()[:-1])
        return [json.loads(part.tobytes()) for part in parts]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives. If a `DeltaError` ends it on one rank, it does on all."""
        failure = None
        try:
            with explained():
                yield
        except DeltaError as error:
            if self.size == 1:
                raise
            failure = error.exit_status, str(error)
        for status, message in filter(None, self.gather(failure)):
            agreed = error_for(status, message)
            agreed.on_all_ranks = True
            raise agreed

    def once(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank, and give its JSON result to all."""
        result = None
        with self.together():
            if self.leads:
                result = work()
        return self.gather(result)[0]


def error_for(exit_status: int, message: str) -> DeltaError:
    kinds = {kind.exit_status: kind for kind in (InputError, Interrupted)}
    return kinds.get(exit_status, DeltaError)(message)


def _mpi_store(launch: Launch) -> Any:
    from torch.distributed import TCPStore

    try:
        # Only here: the import starts MPI, and would abort in a rank's child processes.
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"An MPI launcher started this run, but mpi4py cannot be loaded ({error}). "
            "Install this package's mpi extra, or use plain srun or torchrun."
        ) from error
    world = MPI.COMM_WORLD
    if (world.size, world.rank) != (launch.size, launch.rank):
        raise InputError(
            f"The launcher started {launch.size} ranks, but the MPI library sees {world.size}. "
            "Build mpi4py against the launcher's MPI, or use plain srun or torchrun."
        )
    store, address = None, bytearray(300)
    if world.rank == 0:
        store = TCPStore(socket.gethostname(), 0, launch.size, True, RENDEZVOUS, False)
        address[:] = f"{socket.gethostname()} {store.port}".encode().ljust(len(address))
    world.Bcast(address)
    host, port = address.decode().split()
    return store or TCPStore(host, int(port), launch.size, False, RENDEZVOUS)


def _srun_store(launch: Launch) -> Any:
    import subprocess

    from torch.distributed import TCPStore

    host = os.environ.get("MASTER_ADDR")
    if not host:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        host = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    # Below the ephemeral ports, and different for steps that may share a node.
    step = 97 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ.get("SLURM_STEP_ID", 0))
    port = int(os.environ.get("MASTER_PORT", 20000 + step % 10000))
    return TCPStore(host, port, launch.size, launch.rank == 0, RENDEZVOUS)


def _connect(launch: Launch, with_gpus: bool) -> None:
    import atexit

    import torch.distributed as dist

    if dist.is_initialized():
        return
    store = None  # torchrun's environment names its own
    if LOCAL_TEAM in os.environ:
        store = dist.FileStore(f"{os.environ[LOCAL_TEAM]}/rendezvous", launch.size)
    elif launch.launcher != "torchrun":
        # Some sites give every srun step MPI's variables, whether or not it uses MPI.
        plain_srun = "SLURM_STEP_NUM_TASKS" in os.environ and not find_spec("mpi4py")
        store = (_srun_store if launch.launcher == "srun" or plain_srun else _mpi_store)(launch)
    backend = "cpu:gloo,cuda:nccl" if with_gpus else "gloo"
    dist.init_process_group(backend, None, WAIT, launch.size, launch.rank, store)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def join(device: str) -> World:
    """This process's place among the ranks that the launcher started, or alone."""
    launch, gpus = launched(), resources.gpus(device)
    if launch is None or launch.size == 1:
        return _on_device(World(threads=resources.cores()), 0, gpus)
    _connect(launch, gpus > 0)
    world = World(launch.rank, launch.size)
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    mine = [socket.gethostname(), cores[:1], os.environ.get("CUDA_VISIBLE_DEVICES"), gpus > 0]
    places = world.gather(mine)
    if len({place[3] for place in places}) > 1:
        raise InputError("Only some ranks see a GPU. Give each one, or set compute.device=cpu.")

    def sharing(*what: int) -> list[int]:
        return [r for r, place in enumerate(places) if all(place[i] == mine[i] for i in what)]

    with world.together():
        if gpus and len(sharing(0, 2)) > gpus:
            raise InputError(
                f"{len(sharing(0, 2))} ranks on {mine[0]} share {gpus} GPU(s). Start one for each."
            )
    threads = max(1, resources.cores() // len(sharing(0, 1)))
    world = World(launch.rank, launch.size, len(sharing(0)), None, threads)
    return _on_device(world, sharing(0, 2).index(launch.rank), gpus)


def _on_device(world: World, local_rank: int, gpus: int) -> World:
    if not gpus:
        return world
    import torch

    torch.cuda.set_device(local_rank)
    return World(**vars(world) | {"gpu": local_rank})


def abort_others(exit_status: int) -> None:
    """After a failure on this rank alone: MPI would otherwise wait at exit for the rest."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(exit_status)
