"""How large tiles are, and how many a rank keeps. This module needs no torch on a CPU."""

from dataclasses import dataclass

from delta_hpc.cluster.ranks import World

CPU_TILE_ROWS = 2**16  # for the default k and width
GPU_TILE_ROWS = 2**21
FEWEST_TILE_ROWS = 2**10
RANK_BYTES = 10**9  # the libraries, the chunk caches and one tile's activations
SUPERVISOR_BYTES = 10**9
ROWS_PER_RANK = 25_000  # with fewer, starting another process costs more than it saves
# For each target of the tile that is being computed.
BYTES_PER_CHANNEL = 200  # about 50 activations and gradients, in float32
BYTES_PER_EDGE = 60  # its inputs, and their copies while the tile is cut


def working_bytes_per_row(k: int, width: int) -> int:
    return BYTES_PER_CHANNEL * width + BYTES_PER_EDGE * k


@dataclass(frozen=True)
class Budget:
    tile_rows: int
    host_bytes: int = 2**62  # for tiles kept between steps
    device_bytes: int = 0


def round_down_to_power_of_two(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def tile_rows(tile_size: int | str, k: int, width: int, gpu_bytes: int | None = None) -> int:
    """The targets of one tile: `graph.tile_size`, or what suits a core or a GPU's free memory."""
    if not isinstance(tile_size, str):
        return tile_size
    if gpu_bytes is None:
        most = CPU_TILE_ROWS
        room_bytes = CPU_TILE_ROWS * working_bytes_per_row(k=16, width=16)
    else:
        most = GPU_TILE_ROWS
        room_bytes = gpu_bytes // 8
    fitting = max(room_bytes // working_bytes_per_row(k, width), FEWEST_TILE_ROWS)
    # Rounded, so that a little less free memory does not change a resumed run's rounding errors.
    return min(most, round_down_to_power_of_two(fitting))


def plan_budget(
    world: World, memory_bytes: int, tile_size: int | str, k: int, width: int
) -> Budget:
    """`memory_bytes` is for all ranks on this machine."""
    host_bytes = max(0, (memory_bytes - SUPERVISOR_BYTES) // world.local_size - RANK_BYTES)
    if world.gpu is None:
        return Budget(tile_rows(tile_size, k, width), host_bytes)
    import torch

    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(world.gpu)
    rows = tile_rows(tile_size, k, width, free_bytes)
    device_bytes = max(0, int(0.8 * free_bytes) - rows * working_bytes_per_row(k, width))
    return Budget(rows, host_bytes, device_bytes)


def local_ranks(processes: int | str, gpus: int, cores: int, memory_bytes: int, rows: int) -> int:
    """How many ranks a plain command starts."""
    if not isinstance(processes, str):
        return processes
    affordable = (memory_bytes - SUPERVISOR_BYTES) // RANK_BYTES
    return gpus or max(1, min(cores, affordable, rows // ROWS_PER_RANK))
