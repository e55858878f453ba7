/* Programs that never call ncclCommGetAsyncError get the right sum or an error from CUDA, and never a wrong sum. */
#include "gpu.h"

enum { N = 100000 };

/* A process for each of two ranks, of which the second may come late. */
static void as_pair(Body *body, int lateness_us) {
  const char *second_gpu = getenv("TEST_SECOND_GPU");
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < 2; rank++) {
    if (fork() != 0) continue;
    use_gpu(rank && second_gpu ? atoi(second_gpu) : 0);
    usleep(rank * lateness_us);
    take(&(Seat){body, id, rank, 2});
    exit(0);
  }
  for (int left = 2, status; left; left--) CHECK(wait(&status) > 0 && (status == 0 || status == SIGKILL));
}

/* Rank 1 is slow, and rank 0 destroys its communicator and exits without waiting for its stream. */
static void slow_peer_and_early_exit(ncclComm_t comm, int rank, int ranks) {
  cudaStream_t stream = new_stream();
  int *data = new_device_ints(N);
  write_ramp(data, N, rank, 1, stream);
  if (rank == 1) sleep(2);
  OK(ncclAllReduce(data, data, N, ncclInt, ncclSum, comm, stream));
  if (rank == 1) CHECK(is_ramp(data, N, 1, ranks, stream));
  OK(ncclCommDestroy(comm));
  CUDA(cuStreamQuery(stream));
  CHECK(is_ramp(data, N, 1, ranks, stream));
}

static void replay_until_the_peer_is_killed(ncclComm_t comm, int rank, int ranks) {
  cudaStream_t stream = new_stream();
  int *data = new_device_ints(N);
  void *graph, *replay;
  CUDA(cuStreamBeginCapture_v2(stream, 0));
  OK(ncclAllReduce(data, data, N, ncclInt, ncclSum, comm, stream));
  CUDA(cuStreamEndCapture(stream, &graph) || cuGraphInstantiateWithFlags(&replay, graph, 0));
  write_ramp(data, N, rank, 1, stream);
  CUDA(cuGraphLaunch(replay, stream));
  CHECK(is_ramp(data, N, 1, ranks, stream));
  sleep(1);
  if (rank == 1) raise(SIGKILL);

  CUDA(cuGraphLaunch(replay, stream));
  CHECK(cuStreamSynchronize(stream) != 0);
  /* CUDA no longer says what kind of memory this is, and it must not be taken for the host's. */
  ncclResult_t later = ncclAllReduce(data, data, N, ncclInt, ncclSum, comm, stream);
  CHECK(later == ncclUnhandledCudaError || later == ncclRemoteError);
  FAILS(ncclCommDestroy(comm), ncclRemoteError, "rank 1");
}

/* Rank 0 loses its context, and so cannot close the memory of rank 1, which must then not free it. */
static void healthy_rank_outlives_a_lost_context(ncclComm_t comm, int rank, int ranks) {
  CHECK(ranks == 2);
  cudaStream_t stream = new_stream();
  int *data = new_device_ints(N);
  OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream));
  CUDA(cuStreamSynchronize(stream));
  OK(rank == 0 ? ncclRecv(data, 2, ncclInt, 1, comm, stream) : ncclSend(data, 1, ncclInt, 0, comm, stream));
  CHECK((cuStreamSynchronize(stream) != 0) == (rank == 0));
  CHECK((ncclCommDestroy(comm) != ncclSuccess) == (rank == 0));
  sleep(rank == 0 ? 1 : 3);
}

/* The parent's call is queued behind the child's, which holds the stream. */
static void destroy_two_failed_in_any_order(ncclComm_t comm, int rank, int ranks) {
  CHECK(ranks == 2);
  cudaStream_t stream = new_stream();
  int *data = new_device_ints(N);
  ncclComm_t child;
  OK(ncclCommSplit(comm, 0, rank, &child, NULL));
  for (int round = 0; round < 2; round++) {
    if (round == 1 && rank == 1) sleep(1), raise(SIGKILL);
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, child, stream));
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream));
    if (round == 0) CUDA(cuStreamSynchronize(stream));
  }
  FAILS(ncclCommDestroy(comm), ncclRemoteError, "rank 1");
  FAILS(ncclCommDestroy(child), ncclRemoteError, "rank 1");
  CUDA(cuStreamSynchronize(stream));
}

int main(void) {
  as_pair(destroy_two_failed_in_any_order, 0);
  setenv("TUTTI_GPU_GRACE", "1", 1);
  as_pair(slow_peer_and_early_exit, 1500000);
  as_pair(replay_until_the_peer_is_killed, 0);
  as_pair(healthy_rank_outlives_a_lost_context, 0);
}
