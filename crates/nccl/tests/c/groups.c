/* Groups: exchanges between processes, and one thread that drives several ranks. */
#include "check.h"

enum { RANKS = 3, COUNT = 200003 };

/* Larger than any buffering, and every rank sends first, also to itself. */
static void exchange(ncclComm_t comm, int rank, int ranks) {
  static int sent[RANKS][COUNT], received[RANKS][COUNT];
  int total = rank;
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  for (int peer = 0; peer < ranks; peer++) {
    for (int at = 0; at < COUNT; at++) sent[peer][at] = at + 10 * rank + peer;
    OK(ncclSend(sent[peer], COUNT, ncclInt, peer, comm, 0));
  }
  OK(ncclAllReduce(&total, &total, 1, ncclInt, ncclSum, comm, 0));
  OK(ncclGroupEnd());
  CHECK(total == rank);
  for (int peer = 0; peer < ranks; peer++) OK(ncclRecv(received[peer], COUNT, ncclInt, peer, comm, 0));
  OK(ncclGroupEnd());
  CHECK(total == 3);
  for (int peer = 0; peer < ranks; peer++)
    for (int at = 0; at < COUNT; at++) CHECK(received[peer][at] == at + 10 * peer + rank);

  int token = 40;
  if (rank > 0) OK(ncclRecv(&token, 1, ncclInt, rank - 1, comm, 0));
  CHECK(token++ == 40 + rank);
  if (rank < ranks - 1) OK(ncclSend(&token, 1, ncclInt, rank + 1, comm, 0));
  OK(ncclCommDestroy(comm));
}

/* Reduces over all of the communicators from this one thread, and destroys them. */
static void drive(ncclComm_t *comms, int ranks) {
  static float data[RANKS][COUNT];
  OK(ncclGroupStart());
  for (int rank = 0; rank < ranks; rank++) {
    for (int at = 0; at < COUNT; at++) data[rank][at] = at + rank;
    OK(ncclAllReduce(data[rank], data[rank], COUNT, ncclFloat, ncclMax, comms[rank], 0));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < ranks; rank++) {
    for (int at = 0; at < COUNT; at++) CHECK(data[rank][at] == at + ranks - 1);
    OK(ncclCommDestroy(comms[rank]));
  }
}

/* Another thread's open group must not hold these calls back. */
static void ungrouped(ncclComm_t comm, int rank, int ranks) {
  OK(ncclAllReduce(&rank, &rank, 1, ncclInt, ncclMax, comm, 0));
  CHECK(rank == ranks - 1);
  OK(ncclCommDestroy(comm));
}

int main(void) {
  as_processes(RANKS, exchange);

  ncclComm_t comms[RANKS], parts[RANKS];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclUniqueId id;
  int number;
  config.blocking = 0;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comms[0], RANKS, id, 0));
  OK(ncclCommInitRankConfig(&comms[1], RANKS, id, 1, &config));
  OK(ncclCommInitRankScalable(&comms[2], RANKS, 2, 1, &id, NULL));
  FAILS(ncclCommCount(comms[0], &number), ncclInvalidUsage, "group");
  OK(ncclGroupEnd());
  drive(comms, RANKS);

  OK(ncclCommInitAll(comms, RANKS, (int[]){4, 5, 6}));
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++)
    OK(ncclCommSplit(comms[rank], rank == 2 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &parts[rank], NULL));
  OK(ncclGroupEnd());
  CHECK(parts[2] == NCCL_COMM_NULL);
  CHECK(ncclCommUserRank(parts[0], &number) == ncclSuccess && number == 1);
  CHECK(ncclCommCuDevice(parts[1], &number) == ncclSuccess && number == 5);
  drive(comms, RANKS);
  drive(parts, 2);

  OK(ncclGroupStart());
  as_threads(2, ungrouped);
  OK(ncclGroupEnd());
}
