/* What goes wrong between ranks becomes the right code, with a text that names the rank. */
#include <sys/syscall.h>

#include "check.h"

static int data[4];

static void expect_state(ncclComm_t comm, ncclResult_t due) {
  CHECK(state_of(comm) == due);
  CHECK(ncclBcast(data, 1, ncclInt, 0, comm, 0) == due);
  OK(ncclCommAbort(comm));
}

static void mismatch(ncclComm_t comm, int rank, int ranks) {
  FAILS(ncclAllReduce(data, data, ranks + rank, ncclInt, ncclSum, comm, 0), ncclInvalidUsage, "rank 1");
  CHECK(strstr(ncclGetLastError(NULL), "rank 0") && strstr(ncclGetLastError(NULL), "allreduce"));
  expect_state(comm, ncclInvalidUsage);
}

static void short_message(ncclComm_t comm, int rank, int ranks) {
  if (rank == 0) FAILS(ncclRecv(data, ranks, ncclInt, 1, comm, 0), ncclInvalidUsage, "rank 1");
  else ncclSend(data, 1, ncclInt, 0, comm, 0);
  CHECK(ncclBcast(data, 1, ncclInt, 0, comm, 0) != ncclSuccess);
  OK(ncclCommDestroy(comm));
}

static void death(ncclComm_t comm, int rank, int ranks) {
  if (rank == ranks - 1) raise(SIGKILL);
  FAILS(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, 0), ncclRemoteError, "rank 2");
  expect_state(comm, ncclRemoteError);
}

static void aborted_peer(ncclComm_t comm, int rank, int ranks) {
  CHECK(sums_to(comm, rank, (1 << ranks) - 1) || state_of(comm) == ncclRemoteError);
  if (rank == 1) {
    OK(ncclCommAbort(comm));
    return;
  }
  FAILS(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, 0), ncclRemoteError, "rank 1 aborted");
  expect_state(comm, ncclRemoteError);
}

static void *reduce_alone(void *comm) {
  return (void *)(size_t)ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, 0);
}

static _Atomic long worker;

static void *announce_and_reduce(void *comm) {
  worker = syscall(SYS_gettid);
  return reduce_alone(comm);
}

/* The worker does nothing but its call, so once it sleeps it is inside. */
static int worker_sleeps(void) {
  char path[64], state = 0;
  snprintf(path, sizeof path, "/proc/self/task/%ld/stat", worker);
  FILE *file = fopen(path, "r");
  CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1 && fclose(file) == 0);
  return state == 'S';
}

static void abort_from_another_thread(void) {
  ncclComm_t comms[2];
  pthread_t thread;
  void *code;
  OK(ncclCommInitAll(comms, 2, NULL));
  CHECK(pthread_create(&thread, NULL, announce_and_reduce, comms[0]) == 0);
  while (!worker || !worker_sleeps()) usleep(1000);
  OK(ncclCommAbort(comms[0]));
  pthread_join(thread, &code);
  CHECK((size_t)code == ncclInvalidUsage && strstr(ncclGetLastError(NULL), "abort"));
  FAILS(ncclRecv(data, 1, ncclInt, 0, comms[1], 0), ncclRemoteError, "rank 0");
  OK(ncclCommDestroy(comms[1]));
}

static void timeouts(void) {
  ncclComm_t comms[2];
  ncclUniqueId id;
  setenv("TUTTI_TIMEOUT", "2", 1);
  OK(ncclCommInitAll(comms, 2, NULL));
  FAILS((size_t)reduce_alone(comms[0]), ncclTimeout, "rank 1");
  expect_state(comms[0], ncclTimeout);
  OK(ncclCommDestroy(comms[1]));

  setenv("TUTTI_TIMEOUT", "0.1", 1);
  OK(ncclGetUniqueId(&id));
  FAILS(ncclCommInitRank(&comms[0], 2, id, 0), ncclTimeout, "rank 1");
  CHECK(comms[0] == NCCL_COMM_NULL);
}

int main(void) {
  as_processes(2, mismatch);
  as_processes(2, short_message);
  as_processes(3, death);
  as_processes(3, aborted_peer);
  abort_from_another_thread();
  timeouts();
}
