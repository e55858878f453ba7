"""Times an allreduce of NumPy arrays beside mpi4py's, in alternating rounds. Each figure is the slowest rank's median.

Run it with `mpiexec -n 2 python latency.py`.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import mpi4py
import numpy as np
import tutti_ccl

# By default mpi4py asks for MPI_THREAD_MULTIPLE, which turns MPICH's fast collectives off.
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI

ROUNDS = 15
world = MPI.COMM_WORLD
comm = tutti_ccl.Communicator.from_mpi(world)


def microseconds(allreduce: Callable[[Any, Any], object], size: int) -> float:
    """The mean of calls made back to back."""
    input, output = np.full(size // 8, comm.rank + 1.0), np.zeros(size // 8)
    calls = range(max(10, min(5000, (1 << 25) // size)))
    allreduce(input, output)
    started = time.perf_counter()
    for _ in calls:
        allreduce(input, output)
    elapsed = time.perf_counter() - started
    assert (output == comm.size * (comm.size + 1) / 2).all()
    return elapsed / len(calls) * 1e6


for size in 8, 4 << 10, 256 << 10, 16 << 20:
    rounds = [[microseconds(call, size) for call in (world.Allreduce, comm.allreduce)] for _ in range(ROUNDS)]
    mpi, tutti = (comm.allreduce(statistics.median(times), op="max") for times in zip(*rounds, strict=True))
    if comm.rank == 0:
        print(f"{size:>9} B  mpi4py {mpi:>8.2f} us  tutti {tutti:>8.2f} us  {mpi / tutti:.2f}x")
