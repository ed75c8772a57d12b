"""How large tiles are, and how many a rank keeps. This module needs no torch on a CPU."""

from dataclasses import dataclass

from delta_hpc.cluster.ranks import World

CPU_TILE_ROWS = 2**16
GPU_TILE_ROWS = 2**21
RANK_BYTES = 10**9  # the libraries, the chunk caches and one tile's activations
SUPERVISOR_BYTES = 10**9
ROWS_PER_RANK = 25_000  # with fewer, starting another process costs more than it saves


def working_bytes_per_row(k: int, width: int) -> int:
    """Activations and gradients while a tile is computed, and its inputs while it is cut."""
    return 200 * width + 60 * k


@dataclass(frozen=True)
class Budget:
    tile_rows: int
    host_bytes: int = 2**62  # for tiles kept between steps
    device_bytes: int = 0


def plan_budget(
    world: World, memory_bytes: int, tile_size: int | str, k: int, width: int
) -> Budget:
    host_bytes = max(0, (memory_bytes - SUPERVISOR_BYTES) // world.local_size - RANK_BYTES)
    row_bytes = working_bytes_per_row(k, width)
    if world.gpu is None:
        room, most, free = CPU_TILE_ROWS * working_bytes_per_row(16, 16), CPU_TILE_ROWS, 0
    else:
        import torch

        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(world.gpu)[0]
        room, most = free // 8, GPU_TILE_ROWS
    # A power of two, so that a little less free memory does not change a resumed run's rounding.
    rows = min(most, 1 << max(room // row_bytes, 1024).bit_length() - 1)
    rows = rows if isinstance(tile_size, str) else tile_size
    return Budget(rows, host_bytes, max(0, int(0.8 * free) - rows * row_bytes))


def local_ranks(processes: int | str, gpus: int, cores: int, memory_bytes: int, rows: int) -> int:
    """How many ranks a plain command starts."""
    if not isinstance(processes, str):
        return processes
    affordable = (memory_bytes - SUPERVISOR_BYTES) // RANK_BYTES
    return gpus or max(1, min(cores, affordable, rows // ROWS_PER_RANK))
