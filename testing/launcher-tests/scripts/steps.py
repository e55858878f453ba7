"""A rank that takes the steps named on its command line, in that order."""

import ctypes
import os
import sys
import time


def tutti():
    status = ctypes.CDLL(os.environ["RANK_LIBRARY"]).tutti_rank_main()
    if status:
        sys.exit(status)


def mpi():
    """Uses MPI, which starts at the first import and ends with the interpreter."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    assert world.allreduce(1) == world.size
    os.write(1, f"MPI has {world.size} ranks\n".encode())


def dawdle():
    """Holds rank 0 back, so that the others ask for its ticket before there is one."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 0:
        time.sleep(0.3)


def fork():
    """Forks a child that runs the C library's exit handlers."""
    child = os.fork()
    if child == 0:
        ctypes.CDLL(None).exit(0)
    assert os.waitpid(child, 0)[1] == 0


def desert():
    """Rank 1 exits without MPI_Finalize while the others wait for it."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 1:
        ctypes.CDLL(None).exit(3)
    MPI.COMM_WORLD.recv(source=1)


STEPS = {step.__name__: step for step in (tutti, mpi, dawdle, fork, desert)}

for name in sys.argv[1:]:
    STEPS[name]()
