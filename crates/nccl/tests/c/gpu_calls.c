/* Calls on device, pinned and managed memory, between two processes and from one thread that drives several ranks. */
#include "gpu.h"

enum { N = 5003 };

/* Rank r starts with 100 r + i, so a sum is 100 + 2 i. */
static void every_collective(ncclComm_t comm, int rank, int *in, int *out, cudaStream_t stream) {
  write_ramp(in, 2 * N, 100 * rank, 1, stream);
  OK(ncclAllReduce(in, out, N, ncclInt, ncclSum, comm, stream));
  CHECK(is_ramp(out, N, 100, 2, stream));
  OK(ncclReduce(in, rank ? out : (void *)&rank, N, ncclInt, ncclMin, 1, comm, stream));
  CHECK(is_ramp(out, N, rank ? 0 : 100, rank ? 1 : 2, stream));
  OK(ncclBroadcast(rank ? in : NULL, out, N, ncclInt, 1, comm, stream));
  CHECK(is_ramp(out, N, 100, 1, stream));
  OK(ncclAllGather(in, out, N, ncclInt, comm, stream));
  CHECK(is_ramp(out, N, 0, 1, stream) && is_ramp(out + N, N, 100, 1, stream));
  OK(ncclReduceScatter(in, out, N, ncclInt, ncclSum, comm, stream));
  CHECK(is_ramp(out, N, 100 + 2 * N * rank, 2, stream));
  OK(ncclAlltoAll(in, out, N, ncclInt, comm, stream));
  CHECK(is_ramp(out, N, N * rank, 1, stream) && is_ramp(out + N, N, 100 + N * rank, 1, stream));
  OK(ncclGather(in + 1, out, N, ncclInt, 0, comm, stream));
  CHECK(rank || (is_ramp(out, N, 1, 1, stream) && is_ramp(out + N, N, 101, 1, stream)));
  OK(ncclScatter(in, out, N, ncclInt, 1, comm, stream));
  CHECK(is_ramp(out, N, 100 + N * rank, 1, stream));
  OK(ncclAllReduce(rank ? in : NULL, rank ? out : NULL, 0, ncclInt, ncclSum, comm, stream));
}

/* Both kinds of memory, two streams, an empty message and one to oneself. */
static void a_mixed_group(ncclComm_t comm, int rank, int *in, int *out, cudaStream_t stream) {
  cudaStream_t second = new_stream();
  int on_host = rank + 1;
  OK(ncclGroupStart());
  OK(ncclSend(NULL, 0, ncclInt, !rank, comm, stream));
  OK(ncclSend(in, N, ncclInt, !rank, comm, stream));
  OK(ncclSend(in, 3, ncclInt, rank, comm, stream));
  OK(ncclAllReduce(&on_host, &on_host, 1, ncclInt, ncclSum, comm, NULL));
  OK(ncclRecv(out, 0, ncclInt, !rank, comm, stream));
  OK(ncclRecv(out, N, ncclInt, !rank, comm, second));
  OK(ncclRecv(out + N, 3, ncclInt, rank, comm, stream));
  OK(ncclGroupEnd());
  CHECK(on_host == 3 && is_ramp(out, N, 100 * !rank, 1, second) && is_ramp(out + N, 3, 100 * rank, 1, stream));
}

/* The graph reads the scalar each time that it runs. */
static void a_scalar_on_the_device(ncclComm_t comm, int rank, int *in, int *out, cudaStream_t stream) {
  int *scalar = new_device_ints(1);
  void *graph, *executable;
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, scalar, ncclInt, ncclScalarDevice, comm));
  FAILS(ncclAllReduce(&rank, &rank, 1, ncclInt, op, comm, NULL), ncclInvalidArgument, "scalar");
  CUDA(cuStreamBeginCapture_v2(stream, 1));
  OK(ncclAllReduce(in, out, N, ncclInt, op, comm, stream));
  OK(ncclRedOpDestroy(op, comm));
  CUDA(cuStreamEndCapture(stream, &graph) || cuGraphInstantiateWithFlags(&executable, graph, 0));
  for (int factor = 2; factor < 4; factor++) {
    write_ramp(scalar, 1, rank ? factor : 1, 0, stream);
    CUDA(cuGraphLaunch(executable, stream));
    CHECK(is_ramp(out, N, 100 * factor, 1 + factor, stream));
  }
  OK(ncclMemFree(scalar));
}

static void processes(ncclComm_t comm, int rank, int ranks) {
  use_gpu(0);
  cudaStream_t stream = new_stream();
  int *in = new_device_ints(ranks * N), *out = new_device_ints(ranks * N), *pinned, *managed, device;
  FAILS(ncclAllReduce(in, &device, 1, ncclInt, ncclSum, comm, stream), ncclInvalidArgument, "ordinary host memory");
  every_collective(comm, rank, in, out, stream);
  a_mixed_group(comm, rank, in, out, stream);
  a_scalar_on_the_device(comm, rank, in, out, stream);

  CUDA(cuMemAllocManaged(&managed, N * sizeof(int), 1));
  OK(ncclAllReduce(in, managed, N, ncclInt, ncclMax, comm, stream));
  CHECK(is_ramp(managed, N, 100, 1, stream));

  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  CUDA(cuMemHostAlloc(&pinned, N * sizeof(int), 3) || cuEventCreate(&config.launchCompletionEvent, 2));
  OK(ncclAllReduceConfig(in, pinned, N, ncclInt, ncclSum, comm, stream, &config));
  OK(ncclCommFinalize(comm));
  CHECK(pinned[0] == 100 && pinned[N - 1] == 98 + 2 * N && cuEventQuery(config.launchCompletionEvent) == 0);

  uint64_t bytes;
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, in, N, ncclInt, ncclSum, comm, stream));
  CHECK(ncclGroupSimulateEnd(&info) == ncclSuccess && info.estimatedTime > 0 && is_ramp(in, N, 100 * rank, 1, stream));
  CHECK(ncclCommMemStats(comm, ncclStatGpuMemTotal, &bytes) == ncclSuccess && bytes > 0);
  CHECK(ncclCommCuDevice(comm, &device) == ncclSuccess && device == 0 && state_of(comm) == ncclSuccess);
  OK(ncclCommDestroy(comm));
}

/* The communicators are older than CUDA's start, so the first group attaches them. Their split has GPUs at once. */
static void one_thread(void) {
  enum { RANKS = 3 };
  ncclComm_t comms[RANKS], parts[RANKS];
  cudaStream_t streams[RANKS];
  int *data[RANKS];
  OK(ncclCommInitAll(comms, RANKS, (int[RANKS]){0}));
  use_gpu(0);
  for (int rank = 0; rank < RANKS; rank++)
    write_ramp(data[rank] = new_device_ints(N), N, rank, 1, streams[rank] = new_stream());
  FAILS(ncclSend(data[0], N, ncclInt, 1, comms[0], streams[0]), ncclInvalidUsage, "cudaSetDevice");

  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++)
    OK(ncclAllReduce(data[rank], data[rank], N, ncclInt, ncclSum, comms[rank], streams[rank]));
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) CHECK(is_ramp(data[rank], N, 3, 3, streams[rank]));

  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommSplit(comms[rank], 0, -rank, &parts[rank], NULL));
  OK(ncclGroupEnd());
  /* A call returns once queued, so no group is needed. */
  write_ramp(data[2], N, 7, 5, streams[2]);
  OK(ncclRecv(data[0], N, ncclInt, 0, parts[0], streams[0]));
  CHECK(cuStreamQuery(streams[0]) != 0);
  OK(ncclSend(data[2], N, ncclInt, 2, parts[2], streams[2]));
  CHECK(is_ramp(data[0], N, 7, 5, streams[0]));

  /* Destroying waits for what is queued, but not for the other ranks to destroy. */
  OK(ncclRecv(data[1], N, ncclInt, 2, comms[1], streams[1]));
  OK(ncclSend(data[2], N, ncclInt, 1, comms[2], streams[2]));
  OK(ncclCommDestroy(comms[1]));
  CUDA(cuStreamQuery(streams[1]));
  CHECK(is_ramp(data[1], N, 7, 5, streams[1]));
  for (int rank = 0; rank < RANKS; rank++)
    CHECK(!ncclCommDestroy(parts[rank]) && (rank == 1 || !ncclCommDestroy(comms[rank])));
}

/* PyTorch makes a communicator in this state: CUDA has been started, but the thread has no context. */
static void start_cuda(void) { CUDA(cuInit(0)); }

static void a_message_comes_first(ncclComm_t comm, int rank, int ranks) {
  use_gpu(0);
  cudaStream_t stream = new_stream();
  int *data = new_device_ints(N);
  write_ramp(data, N, rank, 1, stream);
  if (rank == 0) OK(ncclRecv(data, N, ncclInt, ranks - 1, comm, stream));
  if (rank == ranks - 1) OK(ncclSend(data, N, ncclInt, 0, comm, stream));
  CHECK(is_ramp(data, N, rank ? rank : ranks - 1, 1, stream));
  CHECK(!ncclCommFinalize(comm) && !ncclCommDestroy(comm));
}

int main(void) {
  as_processes(2, processes);
  as_processes(2, a_message_comes_first);
  before_joining = start_cuda;
  as_processes(3, a_message_comes_first);
  before_joining = use_first_gpu;
  as_processes(2, processes);
  one_thread();
}
