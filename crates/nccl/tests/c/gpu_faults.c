/* Faults hold the stream, get their code and name the rank; and the survivors go on. */
#include "gpu.h"

enum { N = 1000 };

/* Queues a sum that meets a fault, and waits until that is known. The call itself may already know. */
static ncclResult_t doomed_sum(ncclComm_t comm, int *data, size_t count, cudaStream_t stream) {
  ncclResult_t queued = ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, stream), state;
  while ((state = state_of(comm)) == ncclSuccess) usleep(1000);
  usleep(100000);
  CHECK(queued == state || (queued == ncclSuccess && cuStreamQuery(stream) == NOT_READY));
  CHECK(ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, stream) == state);
  return state;
}

static void death(ncclComm_t comm, int rank, int ranks) {
  int dead = ranks - 1, *data = new_device_ints(N);
  cudaStream_t stream = new_stream();
  ncclComm_t rest;
  /* The others' sums are queued once they have sent this. */
  if (rank != dead) OK(ncclAllReduce(data, data, N, ncclInt, ncclSum, comm, stream));
  if (rank != dead) ncclSend(&rank, 1, ncclInt, dead, comm, NULL);
  for (int other = 0, word; rank == dead && other < dead; other++) OK(ncclRecv(&word, 1, ncclInt, other, comm, NULL));
  if (rank == dead) raise(SIGKILL);
  FAILS(doomed_sum(comm, data, N, stream), ncclRemoteError, "rank 2");
  CHECK(cuStreamQuery(stream) == NOT_READY);

  OK(ncclCommShrink(comm, &dead, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  write_ramp(data, N, rank, 1, stream);
  OK(ncclAllReduce(data, data, N, ncclInt, ncclSum, rest, stream));
  CHECK(is_ramp(data, N, 1, 2, stream));
  OK(ncclCommDestroy(rest));
}

static void mismatch(ncclComm_t comm, int rank, int ranks) {
  cudaStream_t stream = new_stream();
  FAILS(doomed_sum(comm, new_device_ints(N), ranks + rank, stream), ncclInvalidUsage, "rank 1");
  if (rank == 0) FAILS(ncclCommFinalize(comm), ncclInvalidUsage, "rank 1");
  if (rank == 1) OK(ncclCommRevoke(comm, 0));
  CUDA(cuStreamSynchronize(stream));
  OK(ncclCommDestroy(comm));
}

static void abort_and_timeout(void) {
  ncclComm_t comms[2];
  use_gpu(0);
  cudaStream_t stream = new_stream();
  int *data = new_device_ints(N);
  OK(ncclCommInitAll(comms, 2, (int[2]){0}));
  OK(ncclAllReduce(data, data, N, ncclInt, ncclSum, comms[0], stream));
  OK(ncclCommAbort(comms[0]));
  CUDA(cuStreamSynchronize(stream));
  while (state_of(comms[1]) == ncclSuccess) usleep(1000);
  FAILS(doomed_sum(comms[1], data, N, stream), ncclRemoteError, "rank 0");
  OK(ncclCommDestroy(comms[1]));

  setenv("TUTTI_TIMEOUT", "3", 1);
  OK(ncclCommInitAll(comms, 2, (int[2]){0}));
  FAILS(doomed_sum(comms[0], data, N, stream), ncclTimeout, "rank 1");
  FAILS(ncclCommDestroy(comms[0]), ncclTimeout, "rank 1");
  CUDA(cuStreamQuery(stream));
  OK(ncclCommDestroy(comms[1]));
}

int main(void) {
  before_joining = use_first_gpu;
  as_processes(3, death);
  as_processes(2, mismatch);
  abort_and_timeout();
}
