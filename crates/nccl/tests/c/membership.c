/* Communicators that lose and gain ranks, and those that are made without blocking. */
#include "check.h"

static void shrink_after_a_death(ncclComm_t comm, int rank, int ranks) {
  ncclComm_t rest;
  int number, dead = 0;
  if (rank == dead) raise(SIGKILL);
  FAILS(ncclAllReduce(&rank, &number, 1, ncclInt, ncclSum, comm, 0), ncclRemoteError, "rank 0");
  OK(ncclCommShrink(comm, &dead, 1, &rest, NULL, rank % 2 ? NCCL_SHRINK_ABORT : NCCL_SHRINK_DEFAULT));
  CHECK(state_of(comm) == ncclSuccess && !sums_to(comm, rank, (1 << ranks) - 1));
  OK(ncclCommAbort(comm));
  CHECK(ncclCommUserRank(rest, &number) == ncclSuccess && number == rank - 1);
  CHECK(sums_to(rest, rank, (1 << ranks) - 2));
  OK(ncclCommDestroy(rest));
}

static void shrink_beside_the_parent(ncclComm_t comm, int rank, int ranks) {
  ncclComm_t rest;
  int excluded = 1, all = (1 << ranks) - 1;
  if (rank != excluded) {
    OK(ncclCommShrink(comm, &excluded, 1, &rest, NULL, NCCL_SHRINK_DEFAULT));
    CHECK(sums_to(rest, rank, all - 2));
    OK(ncclCommDestroy(rest));
  }
  CHECK(sums_to(comm, rank, all));
  OK(ncclCommDestroy(comm));
}

static void split_after_a_revoke(ncclComm_t comm, int rank, int ranks) {
  ncclComm_t half;
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  CHECK(state_of(comm) == ncclSuccess && !sums_to(comm, rank, (1 << ranks) - 1));
  OK(ncclCommSplit(comm, rank % 2, 0, &half, NULL));
  CHECK(sums_to(half, rank, rank % 2 ? 2 : 5));
  OK(ncclCommDestroy(comm));
  OK(ncclCommDestroy(half));
}

static ncclResult_t settled(ncclComm_t comm) {
  while (state_of(comm) == ncclInProgress) usleep(1000);
  return state_of(comm);
}

static void reduce_and_destroy(ncclComm_t *comms, int ranks) {
  int ones[MOST_RANKS];
  for (int rank = 0; rank < ranks; rank++) OK(settled(comms[rank]));
  OK(ncclGroupStart());
  for (int rank = 0; rank < ranks; rank++) {
    CHECK(ncclCommUserRank(comms[rank], &ones[rank]) == ncclSuccess && ones[rank] == rank);
    ones[rank] = 1;
    OK(ncclAllReduce(&ones[rank], &ones[rank], 1, ncclInt, ncclSum, comms[rank], 0));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < ranks; rank++) CHECK(ones[rank] == ranks && ncclCommDestroy(comms[rank]) == ncclSuccess);
}

/* One thread makes every rank, with no group. */
static void without_blocking(void) {
  ncclComm_t comms[2], parts[2], grown[3];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclUniqueId id;
  int number;
  config.blocking = 0;
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress && state_of(comms[0]) == ncclInProgress);
  FAILS(ncclCommCount(comms[0], &number), ncclInvalidArgument, "ncclInProgress");
  OK(ncclGroupStart());
  OK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config));
  CHECK(ncclGroupEnd() == ncclInProgress && settled(comms[0]) == ncclSuccess && settled(comms[1]) == ncclSuccess);

  CHECK(ncclCommSplit(comms[0], 0, 0, &parts[0], NULL) == ncclInProgress && state_of(comms[0]) == ncclInProgress);
  FAILS(ncclCommSplit(comms[0], 0, 0, &parts[1], NULL), ncclInvalidArgument, "ncclInProgress");
  CHECK(ncclCommSplit(comms[1], 0, 0, &parts[1], NULL) == ncclInProgress);
  CHECK(settled(comms[0]) == ncclSuccess && settled(comms[1]) == ncclSuccess);
  reduce_and_destroy(parts, 2);

  OK(ncclCommGetUniqueId(comms[1], &id));
  for (int rank = 0; rank < 2; rank++)
    CHECK(ncclCommGrow(comms[rank], 3, NULL, -1, &grown[rank], NULL) == ncclInProgress);
  OK(ncclCommGrow(NULL, 3, &id, 2, &grown[2], NULL));
  reduce_and_destroy(grown, 3);
  reduce_and_destroy(comms, 2);

  /* Rank 1 never comes. The program may give up, or wait to be told. */
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
  OK(ncclCommAbort(comms[0]));
  setenv("TUTTI_TIMEOUT", "0.1", 1);
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
  FAILS(settled(comms[0]), ncclTimeout, "rank 1");
  OK(ncclCommDestroy(comms[0]));
}

int main(void) {
  as_processes(4, shrink_after_a_death);
  as_processes(3, shrink_beside_the_parent);
  as_processes(3, split_after_a_revoke);
  without_blocking();
}
