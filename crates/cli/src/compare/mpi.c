// MPIs differ in their handles and constants, so this is compiled by each one's own mpicc. An MPI that fails aborts.
#include <malloc.h>
#include <mpi.h>

static int own, ranks;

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
  own = *rank, ranks = *size;
  MPI_Get_library_version(version, &length);
}

int peer_version_bytes(void) { return MPI_MAX_LIBRARY_VERSION_STRING; }

void peer_stop(void) { MPI_Finalize(); }

void peer_share(void *bytes, int count) { MPI_Bcast(bytes, count, MPI_BYTE, 0, MPI_COMM_WORLD); }

void peer_largest(double values[2]) { MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD); }

#define WORLD MPI_COMM_WORLD
#define REAL MPI_FLOAT
#define TIMED(name, call) void peer_##name(float *input, float *output, int count, int *counts, int *starts) { call; }

static void pass_round(float *input, float *output, int count) {
  if (own > 0) MPI_Recv(output, count, REAL, own - 1, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Send(input, count, REAL, (own + 1) % ranks, 0, WORLD);
  if (own == 0) MPI_Recv(output, count, REAL, ranks - 1, 0, WORLD, MPI_STATUS_IGNORE);
}

TIMED(allreduce, MPI_Allreduce(input, output, count, REAL, MPI_SUM, WORLD))
TIMED(reduce, MPI_Reduce(input, output, count, REAL, MPI_SUM, 0, WORLD))
TIMED(broadcast, MPI_Bcast(input, count, REAL, 0, WORLD))
TIMED(allgather, MPI_Allgather(input, count, REAL, output, count, REAL, WORLD))
TIMED(reduce_scatter, MPI_Reduce_scatter_block(input, output, count, REAL, MPI_SUM, WORLD))
TIMED(alltoall, MPI_Alltoall(input, count, REAL, output, count, REAL, WORLD))
TIMED(gather, MPI_Gather(input, count, REAL, output, count, REAL, 0, WORLD))
TIMED(scatter, MPI_Scatter(input, count, REAL, output, count, REAL, 0, WORLD))
TIMED(allgatherv, MPI_Allgatherv(input, counts[own], REAL, output, counts, starts, REAL, WORLD))
TIMED(reduce_scatterv, MPI_Reduce_scatter(input, output, counts, REAL, MPI_SUM, WORLD))
TIMED(alltoallv, MPI_Alltoallv(input, counts, starts, REAL, output, counts, starts, REAL, WORLD))
TIMED(gatherv, MPI_Gatherv(input, counts[own], REAL, output, counts, starts, REAL, 0, WORLD))
TIMED(scatterv, MPI_Scatterv(input, counts, starts, REAL, output, counts[own], REAL, 0, WORLD))
TIMED(scan, MPI_Scan(input, output, count, REAL, MPI_SUM, WORLD))
TIMED(exclusive_scan, MPI_Exscan(input, output, count, REAL, MPI_SUM, WORLD))
TIMED(barrier, MPI_Barrier(WORLD))
TIMED(pingpong, pass_round(input, output, count))
