/* Several splits of one parent in one group pair up in the order written. */
#include <assert.h>
#include <nccl.h>
#include <stddef.h>

enum { RANKS = 4 };

int main(void) {
  ncclComm_t world[RANKS], rows[RANKS], columns[RANKS];
  assert(ncclCommInitAll(world, RANKS, NULL) == ncclSuccess);
  for (int round = 0; round < 100; round++) {
    assert(ncclGroupStart() == ncclSuccess);
    for (int rank = 0; rank < RANKS; rank++) {
      assert(ncclCommSplit(world[rank], rank / 2, 0, &rows[rank], NULL) == ncclSuccess);
      assert(ncclCommSplit(world[rank], rank % 2, 0, &columns[rank], NULL) == ncclSuccess);
    }
    assert(ncclGroupEnd() == ncclSuccess);

    int bits[RANKS] = {1, 2, 4, 8}, row[RANKS], column[RANKS];
    assert(ncclGroupStart() == ncclSuccess);
    for (int rank = 0; rank < RANKS; rank++) {
      assert(ncclAllReduce(&bits[rank], &row[rank], 1, ncclInt32, ncclSum, rows[rank], NULL) == ncclSuccess);
      assert(ncclAllReduce(&bits[rank], &column[rank], 1, ncclInt32, ncclSum, columns[rank], NULL) == ncclSuccess);
    }
    assert(ncclGroupEnd() == ncclSuccess);
    for (int rank = 0; rank < RANKS; rank++) {
      assert(row[rank] == (rank < 2 ? 3 : 12) && column[rank] == (rank % 2 ? 10 : 5));
      assert(ncclCommDestroy(rows[rank]) == ncclSuccess && ncclCommDestroy(columns[rank]) == ncclSuccess);
    }
  }
  return 0;
}
