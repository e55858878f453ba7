// MPIs differ in their handles and constants, so this is compiled by each one's own mpicc. An MPI that fails aborts.
#include <malloc.h>
#include <mpi.h>

void peer_start(int *rank, int *size, char version[MPI_MAX_LIBRARY_VERSION_STRING]) {
  int length;
#ifdef __GLIBC__
  // Otherwise MPI's temporary buffers would be paged in afresh on every call.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
  MPI_Init(0, 0);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, size);
  MPI_Get_library_version(version, &length);
}

int peer_version_bytes(void) { return MPI_MAX_LIBRARY_VERSION_STRING; }

void peer_stop(void) { MPI_Finalize(); }

void peer_share(void *bytes, int count) { MPI_Bcast(bytes, count, MPI_BYTE, 0, MPI_COMM_WORLD); }

void peer_largest(double values[2]) { MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD); }

#define COLLECTIVE(name, call) \
  void peer_##name(float *input, float *output, int count) { (void)output, call; }

COLLECTIVE(allreduce, MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD))
COLLECTIVE(allgather, MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD))
COLLECTIVE(reduce_scatter, MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD))
COLLECTIVE(alltoall, MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD))
COLLECTIVE(broadcast, MPI_Bcast(input, count, MPI_FLOAT, 0, MPI_COMM_WORLD))
COLLECTIVE(reduce, MPI_Reduce(input, output, count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD))
