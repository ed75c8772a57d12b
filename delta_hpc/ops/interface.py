"""What the models may ask of a back end.

Dimensions: n receiving rows, m >= n sending rows, k neighbours, F edge inputs, C channels.
C is 16, 32, 64, ... in the sums over edges; `dense` takes any width, and is fastest at those.
A weight is one matrix [inputs + 1, outputs] whose last row is the bias.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Edges(NamedTuple):
    table: Tensor  # [>= n, k] int32 senders, -1 where there is none
    inputs: Tensor  # [>= n, k, F], with F 1 or 3
    # The transposed table, for back ends that gather gradients instead of scattering them:
    # sender j is on edges outgoing[starts[j]:starts[j + 1]], each numbered i * k + slot, ascending.
    starts: Tensor | None = None
    outgoing: Tensor | None = None


class Ops(Protocol):
    name: str

    def edges(self, table: Tensor, inputs: Tensor, senders: int) -> Edges:
        """Prepare a tile's edges, once."""

    def dense(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        rows: int,
        *,
        relu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """One layer on the first `rows` rows of up to three inputs side by side.

        There is no bias if `weight` has no row for it. A layer has `relu` or `residual`, not both.
        """

    def neighbour_sum(self, ab: Tensor, edges: Edges, weight: Tensor, rows: int) -> Tensor:
        """[n, C]: s_i = sum_j relu(a_i + b_j + E_ij W), for `weight` [F, C].

        `ab` is [m, 2C], or [1, 2C] where all nodes are alike.
        """

    def spin2_sum(
        self, ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor
    ) -> Tensor:
        """[2, n, C]: z_i = sum_j relu(relu(a_i + b_j + E_ij W) V + c) u_ij.

        `v` is [C + 1, C], and `spin2` [n, k, 2] holds u.
        """
