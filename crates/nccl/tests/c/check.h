/* What the test programs share: checks that say where they failed, and ranks as processes or threads. */
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) do { \
    if (!(condition)) { \
      fprintf(stderr, "%s:%d: %s (last error: %s)\n", __FILE__, __LINE__, #condition, ncclGetLastError(NULL)); \
      _exit(1); \
    } \
  } while (0)
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), text))

/* Whether the ranks' bits add up to `due`. */
static inline int sums_to(ncclComm_t comm, int bit, int due) {
  int sum = 1 << bit;
  return ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, 0) == ncclSuccess && sum == due;
}

static inline ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  return state;
}

enum { MOST_RANKS = 8 };
typedef void Body(ncclComm_t comm, int rank, int ranks);
typedef struct { Body *body; ncclUniqueId id; int rank, ranks; } Seat;

/* What a rank does before it joins, if anything. */
static void (*before_joining)(void);

/* The body ends its communicator itself. */
static inline void *take(void *argument) {
  Seat *seat = argument;
  ncclComm_t comm;
  if (before_joining) before_joining();
  OK(ncclCommInitRank(&comm, seat->ranks, seat->id, seat->rank));
  seat->body(comm, seat->rank, seat->ranks);
  return NULL;
}

static inline void as_threads(int ranks, Body *body) {
  Seat seats[MOST_RANKS];
  pthread_t threads[MOST_RANKS];
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < ranks; rank++) {
    seats[rank] = (Seat){body, id, rank, ranks};
    CHECK(pthread_create(&threads[rank], NULL, take, &seats[rank]) == 0);
  }
  for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
}

/* A rank may end by SIGKILL, which only the tests of faults send. */
static inline void as_processes(int ranks, Body *body) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < ranks; rank++) {
    if (fork() != 0) continue;
    take(&(Seat){body, id, rank, ranks});
    exit(0);
  }
  for (int left = ranks, status; left; left--) CHECK(wait(&status) > 0 && (status == 0 || status == SIGKILL));
}
