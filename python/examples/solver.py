"""Solves Poisson's equation on the unit square by conjugate gradients, with a band of the grid's rows on each rank.

Run it with `tutti run -n 4 python solver.py`.
"""

import numpy as np
import tutti_ccl
from numpy.typing import NDArray

POINTS = 200
Grid = NDArray[np.float64]

comm = tutti_ccl.Communicator.from_env()
above = comm.rank - 1 if comm.rank > 0 else None
below = comm.rank + 1 if comm.rank < comm.size - 1 else None


def negative_laplacian(band: Grid) -> Grid:
    # The frame stays zero at the square's edge, where there is no peer to fill it.
    framed = np.pad(band, 1)
    comm.sendrecv(framed[1], above, framed[-1], below)
    comm.sendrecv(framed[-2], below, framed[0], above)
    return (4 * band - framed[:-2, 1:-1] - framed[2:, 1:-1] - framed[1:-1, :-2] - framed[1:-1, 2:]) * (POINTS + 1) ** 2


def dot(one: Grid, other: Grid) -> float:
    return float(comm.allreduce((one * other).sum()))


x = np.linspace(0, 1, POINTS + 2)[1:-1]
y = np.array_split(x, comm.size)[comm.rank][:, None]
exact = x * (1 - x) * y * (1 - y)
residual = 2 * (x * (1 - x) + y * (1 - y))

solution, direction, norm, steps = np.zeros_like(residual), residual.copy(), dot(residual, residual), 0
while norm > 1e-16:
    image = negative_laplacian(direction)
    length = norm / dot(direction, image)
    solution += length * direction
    residual -= length * image
    norm, before = dot(residual, residual), norm
    direction = residual + norm / before * direction
    steps += 1

error, rank = comm.allreduce((np.abs(solution - exact).max(), comm.rank), op="maxloc")
if comm.rank == 0:
    print(f"{steps} steps; the largest error is {error:.1e}, on rank {rank}")
