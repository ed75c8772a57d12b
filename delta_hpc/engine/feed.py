"""Tiles for a device: kept on it while they fit, then in host memory, then cut again each time."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from delta_hpc.catalog.columns import Columns
from delta_hpc.console import say
from delta_hpc.engine.budget import Budget
from delta_hpc.errors import DeltaError
from delta_hpc.graph.tiles import cut_tile
from delta_hpc.model.egnn import Network

SMALLEST_TILE_ROWS = 64

Result = TypeVar("Result")


def _tensors(tile: Data) -> list[Tensor]:
    return [t for t in (*tile.to_dict().values(), *tile.edges) if isinstance(t, Tensor)]


def _mapped(tile: Data, move: Callable[[Tensor], Tensor]) -> Data:
    moved = copy(tile)
    for name, value in tile.to_dict().items():
        if isinstance(value, Tensor):
            moved[name] = move(value)
    moved.edges = type(tile.edges)(*(None if t is None else move(t) for t in tile.edges))
    return moved


def split_rows(rows: np.ndarray, tile_rows: int) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // tile_rows)) if len(rows) else []


class Feed:
    def __init__(self, network: Network, catalog: Columns, graph: Columns, budget: Budget) -> None:
        self.network, self.catalog, self.graph, self.budget = network, catalog, graph, budget
        self.device = network.embedding.device
        self.clear()

    def clear(self) -> None:
        self._kept: dict[Hashable, list[Data | np.ndarray]] = {}
        self._host_bytes = self._device_bytes = 0

    def cut(self, rows: np.ndarray) -> Data:
        return self.network.prepare(cut_tile(self.catalog, self.graph, rows))

    def _with_shapes(self, rows: np.ndarray) -> Data:
        tile, like = self.cut(rows), self.network.embedding
        e = torch.from_numpy(self.catalog.take("e", rows).T.copy()).to(like)
        tile.modulus = torch.hypot(e[0], e[1])
        tile.direction = e / tile.modulus
        tile.weight = torch.from_numpy(self.catalog.take("weight", rows)).to(like)
        return tile

    def _keep(self, tile: Data, rows: np.ndarray) -> Data | np.ndarray:
        size = sum(t.nbytes for t in _tensors(tile))
        on_gpu = self.device.type != "cpu"
        if on_gpu and self._device_bytes + size <= self.budget.device_bytes:
            self._device_bytes += size
            return tile
        size *= 2 if on_gpu else 1  # torch rounds pinned blocks up to a power of two
        if self._host_bytes + size > self.budget.host_bytes:
            return rows
        self._host_bytes += size
        return _mapped(tile, lambda t: t.cpu().pin_memory()) if on_gpu else tile

    def _from_memory(self, key: Hashable, find_rows: Callable[[], np.ndarray]) -> Iterator[Data]:
        if key in self._kept:
            for entry in self._kept[key]:
                yield self._with_shapes(entry) if isinstance(entry, np.ndarray) else entry
            return
        entries = []
        for rows in split_rows(find_rows(), self.budget.tile_rows):
            tile = self._with_shapes(rows)
            entries.append(self._keep(tile, rows))
            yield tile
        self._kept[key] = entries

    def _uploaded(self, tiles: Iterable[Data]) -> Iterator[Data]:
        """Copies the next tile on a side stream while this one is computed."""
        side, main = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)

        def start(tile: Data) -> tuple[Data, torch.cuda.Event]:
            with torch.cuda.stream(side):
                tile = _mapped(tile, lambda t: t.to(self.device, non_blocking=True))
            for tensor in _tensors(tile):
                tensor.record_stream(main)
            return tile, side.record_event()

        for started, _ in pairwise(chain(map(start, tiles), [None])):
            if started:
                main.wait_event(started[1])
                yield started[0]

    def tiles(self, key: Hashable, find_rows: Callable[[], np.ndarray]) -> Iterator[Data]:
        """The tiles, with shapes, of rows that are found only the first time `key` is asked for."""
        tiles = self._from_memory(key, find_rows)
        return tiles if self.device.type == "cpu" else self._uploaded(tiles)

    def surviving(self, work: Callable[[], Result]) -> Result:
        """Run `work`, again with smaller and fewer tiles for as long as the device runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                if self.budget.tile_rows <= SMALLEST_TILE_ROWS:
                    raise DeltaError(
                        f"{self.device} has no room even for the smallest tile. "
                        "Is another program using it?"
                    ) from error
            rows, kept = self.budget.tile_rows // 2, self.budget.device_bytes // 2
            self.budget = replace(self.budget, tile_rows=rows, device_bytes=kept)
            self.clear()
            torch.cuda.empty_cache()
            say(f"  {self.device} ran out of memory; going on with tiles of {rows:,} galaxies")
