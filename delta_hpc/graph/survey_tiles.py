"""The tiles that predictions are written by: HEALPix pixels, or x-y squares in a box."""

import numpy as np

from delta_hpc.catalog.columns import Columns
from delta_hpc.geometry.cells import Cells
from delta_hpc.graph.folds import CELL, GALAXIES, Selection

FEWEST_TILES = 16
TILE_ROWS = 2**17


class SurveyTiles:
    """They follow from the catalog alone, so every task of a job array agrees on them."""

    def __init__(self, catalog: Columns) -> None:
        grid, census = Cells(**catalog.attrs["cells"]), catalog.index("census")
        self.catalog, self._cells = catalog, census[:, CELL].astype(np.int64)
        level = grid.finest_level(
            np.unique(self._cells), max(FEWEST_TILES, catalog.rows // TILE_ROWS)
        )
        self.grid, self._tiles = grid.at(level), grid.parents(self._cells, level)
        tiles, inverse = np.unique(self._tiles, return_inverse=True)
        counts = np.bincount(inverse, census[:, GALAXIES]).astype(int)
        self.galaxies: dict[int, int] = dict(zip(tiles.tolist(), counts.tolist()))

    def describe(self) -> str:
        n = 2**self.grid.level
        return (
            f"nested HEALPix pixels of nside {n}"
            if self.grid.sky
            else f"x-y cells of a {n} by {n} grid"
        )

    def rows(self, tile: int) -> np.ndarray:
        selection = Selection(
            self.catalog, np.unique(self._cells[self._tiles == tile]), with_shapes=False
        )
        return selection.rows(0, len(selection))

    def share(self, tiles: list[int], part: int, parts: int) -> list[int]:
        """One of `parts` runs of neighbouring tiles, with about equal numbers of galaxies."""
        counts = np.array([self.galaxies[tile] for tile in tiles])
        owners = (counts.cumsum() - counts / 2) * parts // max(counts.sum(), 1)
        return [tile for tile, owner in zip(tiles, owners) if owner == part]


def tile_file(tile: int) -> str:
    return f"tile-{tile:06d}.parquet"
