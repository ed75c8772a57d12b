"""A galaxy's surroundings, as a map shows them."""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.geometry import frames
from delta_hpc.graph.search import find_neighbours

MAP_GALAXIES = scientific(120)


def surroundings(catalog: Columns, centre: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted rows nearest to `centre`, and [n, 2] offsets in Mpc/h: x-y, or west-north."""
    table, _ = find_neighbours(catalog, np.array([centre]), MAP_GALAXIES, None)
    rows = np.sort(np.append(table[table >= 0], centre))
    space = catalog.space
    origin = catalog.take(Column.POSITION, np.array([centre]))
    offsets = catalog.take(Column.POSITION, rows) - origin
    if space.period:
        offsets -= space.period * np.rint(offsets / space.period)
    first, second = space.axes(origin)[0, :2] @ offsets.T
    return rows, np.stack([-second, first] if space.sky else [first, second], axis=1)


def map_angles_rad(catalog: Columns, e: np.ndarray) -> list[float | None]:
    """Angles on that map, from internal ellipticities; None where there is no direction."""
    angles = frames.to_angle(frames.convert(e, "west-north" if catalog.space.sky else "x-y"))
    return [angle if any(each) else None for angle, each in zip(angles.tolist(), e.tolist())]
