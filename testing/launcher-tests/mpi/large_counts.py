"""mpi4py loads its MPI late, and calls the forms with large counts if any library has them, as Tutti's does."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
# The first communicator's calls are taken, and the second's are passed on.
for comm in world, world.Dup():
    total = array("d", [rank + 1])
    comm.Allreduce(MPI.IN_PLACE, total)
    assert total[0] == size * (size + 1) / 2
    counts = [peer + 1 for peer in range(size)]
    gathered = array("i", [-1] * sum(counts))
    comm.Gatherv(array("i", [rank] * (rank + 1)), (gathered, counts) if rank == 1 else None, root=1)
    assert rank != 1 or list(gathered) == [peer for peer in range(size) for _ in range(peer + 1)]
    mutual = array("i", [10 * rank + peer for peer in range(size)])
    comm.Alltoallv(MPI.IN_PLACE, (mutual, [1] * size))
    assert list(mutual) == [10 * peer + rank for peer in range(size)]
print(f"rank {rank} of {size} is done\n", end="")
