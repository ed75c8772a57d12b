"""The cores, memory and GPUs that this process may use."""

import ctypes
import os

from delta_hpc.errors import InputError

AUTO_MEMORY_SHARE = 0.7


def cores() -> int:
    from dask.system import cpu_count

    return min(cpu_count(), int(os.environ.get("SLURM_CPUS_ON_NODE", 2**31)))


def memory_bytes(memory_gb: float | str) -> int:
    """For all processes on this machine together."""
    if not isinstance(memory_gb, str):
        return int(memory_gb * 1e9)
    from distributed.system import memory_limit

    per_core_mib = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    job_mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_core_mib * int(
        os.environ.get("SLURM_CPUS_ON_NODE", 0)
    )
    return int(AUTO_MEMORY_SHARE * min(memory_limit(), job_mib * 2**20 or 2**62))


def gpus(device: str) -> int:
    """How many GPUs the setting `compute.device` gives."""
    if device == "cpu":
        return 0
    try:
        ctypes.CDLL("libcuda.so.1")  # without a driver, spare the import of torch
    except OSError:
        count = 0
    else:
        import torch

        count = torch.cuda.device_count()
    if device == "cuda" and count == 0:
        raise InputError(
            "compute.device is cuda, but torch sees no GPU here. Run `delta-hpc doctor`, "
            "or set compute.device=cpu."
        )
    return count


def keep_freed_memory() -> None:
    """Stop glibc from returning each tile's activations to the kernel and faulting them back in."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**29)
        mallopt(mmap_threshold, 2**25)
