/* Every collective, type and operation. Arguments: "processes" or "threads", and the number of ranks. */
#include <stdint.h>

#include "check.h"

static int value(int rank, size_t at) { return (int)(at % 1009) * 8 + rank; }
static int summed(int ranks, size_t at) { return ranks * value(0, at) + ranks * (ranks - 1) / 2; }

static int *filled(int *buffer, size_t count, int rank) {
  for (size_t at = 0; at < count; at++) buffer[at] = value(rank, at);
  return buffer;
}

#define EACH(count, condition) for (size_t at = 0; at < (count); at++) CHECK(condition)

/* In place when `in` is `out`. */
static void every_collective(ncclComm_t comm, int rank, int ranks, size_t n, int *in, int *out) {
  size_t all = n * ranks, own = in == out ? n * rank : 0;
  int root = ranks - 1, *at_root = rank == root ? out : NULL;

  OK(ncclAllReduce(filled(in, n, rank), out, n, ncclInt, ncclSum, comm, 0));
  EACH(n, out[at] == summed(ranks, at));
  OK(ncclReduce(filled(in, n, rank), at_root, n, ncclInt, ncclSum, root, comm, 0));
  EACH(n, rank == root ? out[at] == summed(ranks, at) : in[at] == value(rank, at));
  OK(ncclBroadcast(rank == root ? filled(in, n, rank) : NULL, out, n, ncclInt, root, comm, 0));
  EACH(n, out[at] == value(root, at));
  OK(ncclBcast(filled(out, n, rank), n, ncclInt, 0, comm, 0));
  EACH(n, out[at] == value(0, at));
  OK(ncclAllGather(filled(in + own, n, rank), out, n, ncclInt, comm, 0));
  EACH(all, out[at] == value(at / n, at % n));
  OK(ncclReduceScatter(filled(in, all, rank), out + own, n, ncclInt, ncclSum, comm, 0));
  EACH(n, out[own + at] == summed(ranks, n * rank + at));
  OK(ncclAlltoAll(filled(in, all, rank), out, n, ncclInt, comm, 0));
  EACH(all, out[at] == value(at / n, n * rank + at % n));
  OK(ncclGather(filled(in + own, n, rank), at_root, n, ncclInt, root, comm, 0));
  EACH(rank == root ? all : 0, out[at] == value(at / n, at % n));
  OK(ncclScatter(rank == root ? filled(in, all, rank) : NULL, out + own, n, ncclInt, root, comm, 0));
  EACH(n, out[own + at] == value(root, n * rank + at));
}

static void every_operation(ncclComm_t comm, int rank, int ranks) {
  double mine = rank + 2, got, sum = 0, product = 1, weighted = 0;
  for (int r = 0; r < ranks; r++) sum += r + 2, product *= r + 2, weighted += (r + 2) * r;
  double due[] = {[ncclSum] = sum, [ncclProd] = product, [ncclMax] = ranks + 1, [ncclMin] = 2, [ncclAvg] = sum / ranks};
  for (ncclRedOp_t op = ncclSum; op < ncclNumOps; op++) {
    OK(ncclAllReduce(&mine, &got, 1, ncclDouble, op, comm, 0));
    CHECK(got == due[op]);
  }

  ncclRedOp_t copied, referenced;
  double factor = rank;
  OK(ncclRedOpCreatePreMulSum(&copied, &factor, ncclDouble, ncclScalarHostImmediate, comm));
  OK(ncclRedOpCreatePreMulSum(&referenced, &factor, ncclDouble, ncclScalarDevice, comm));
  factor = 0.5;
  OK(ncclAllReduce(&mine, &got, 1, ncclDouble, referenced, comm, 0));
  CHECK(got == sum / 2);
  OK(ncclGroupStart());
  OK(ncclAllReduce(&mine, &got, 1, ncclDouble, copied, comm, 0));
  OK(ncclRedOpDestroy(copied, comm));
  OK(ncclGroupEnd());
  CHECK(got == weighted);
}

/* Rank 0 gives `first`, rank 1 `second`, and the others zero. No two types agree on all of these. */
static void every_type(ncclComm_t comm, int rank) {
  static const struct { ncclDataType_t type; ncclRedOp_t op; uint64_t first, second, due; } cases[] = {
    {ncclInt8, ncclMax, 0xff, 1, 1},
    {ncclUint8, ncclMax, 0x80, 0x7f, 0x80},
    {ncclInt32, ncclMin, 0xffffffff, 0x80000001, 0x80000001},
    {ncclUint32, ncclMax, 0x80000000, 1, 0x80000000},
    {ncclInt64, ncclMin, UINT64_MAX, 1, UINT64_MAX},
    {ncclUint64, ncclMax, 1ull << 63, 1, 1ull << 63},
    {ncclFloat16, ncclSum, 0x3c00, 0x4000, 0x4200},
    {ncclBfloat16, ncclSum, 0x3f80, 0x4000, 0x4040},
    {ncclFloat32, ncclSum, 0x3f800000, 0x40000000, 0x40400000},
    {ncclFloat64, ncclSum, 0x3ffull << 52, 0x400ull << 52, 0x4008ull << 48},
    {ncclFloat8e4m3, ncclSum, 0x38, 0x40, 0x44},
    {ncclFloat8e5m2, ncclSum, 0x3c, 0x40, 0x42},
  };
  for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
    uint64_t mine = rank == 0 ? cases[at].first : rank == 1 ? cases[at].second : 0, got = 0;
    OK(ncclAllReduce(&mine, &got, 1, cases[at].type, cases[at].op, comm, 0));
    CHECK(got == cases[at].due);
  }
}

static void body(ncclComm_t comm, int rank, int ranks) {
  int number;
  CHECK(ncclCommCount(comm, &number) == ncclSuccess && number == ranks);
  CHECK(ncclCommUserRank(comm, &number) == ncclSuccess && number == rank);

  enum { LARGE = 300007 };
  size_t bytes = sizeof(int) * LARGE * ranks;
  int *heap[2] = {malloc(bytes), malloc(bytes)};
  void *shared[2], *registration;
  for (int side = 0; side < 2; side++) OK(ncclMemAlloc(&shared[side], bytes));
  OK(ncclCommRegister(comm, shared[0], bytes, &registration));
  for (const size_t *n = (size_t[]){LARGE, 1000, 1, 0, SIZE_MAX}; *n != SIZE_MAX; n++) {
    for (int in = 0; in < 2; in++) {
      every_collective(comm, rank, ranks, *n, heap[in], heap[1]);
      every_collective(comm, rank, ranks, *n, shared[in], shared[1]);
    }
  }
  OK(ncclCommDeregister(comm, registration));
  for (int side = 0; side < 2; side++) { OK(ncclMemFree(shared[side])); free(heap[side]); }

  every_operation(comm, rank, ranks);
  if (ranks > 1) every_type(comm, rank);
  ncclResult_t state;
  CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclSuccess);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
}

int main(int count, char **arguments) {
  CHECK(count == 3);
  (strcmp(arguments[1], "threads") ? as_processes : as_threads)(atoi(arguments[2]), body);
}
