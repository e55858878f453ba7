/* Wrong arguments are named, and leave the communicator usable. */
#include <stdint.h>

#include "check.h"

#define INVALID(call, text) FAILS(call, ncclInvalidArgument, text)

static void body(ncclComm_t comm, int rank, int ranks) {
  int data[8] = {rank + 1}, result = 0, one = 1;
  INVALID(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, 0), "datatype is 12");
  INVALID(ncclAllReduce(data, data, 1, (ncclDataType_t)-1, ncclSum, comm, 0), "datatype is -1");
  INVALID(ncclAllReduce(data, data, 1, ncclInt, (ncclRedOp_t)-1, comm, 0), "op is -1");
  INVALID(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, 0), "null");
  INVALID(ncclAllReduce(data, data + 1, 4, ncclInt, ncclSum, comm, 0), "overlap");
  INVALID(ncclAllReduce(data, data, SIZE_MAX, ncclInt, ncclSum, comm, 0), "count");
  INVALID(ncclBcast(data, 1, ncclInt, ranks, comm, 0), "root is 2");
  INVALID(ncclBcast(data, 1, ncclInt, -1, comm, 0), "root is -1");
  INVALID(ncclSend(data, 1, ncclInt, ranks, comm, 0), "rank 2");
  INVALID(ncclRecv(data, 1, ncclInt, -1, comm, 0), "peer is -1");
  INVALID(ncclCommCount(comm, NULL), "count");
  FAILS(ncclSend(data, 1, ncclInt, rank, comm, 0), ncclInvalidUsage, "same group");

  ncclComm_t other;
  ncclRedOp_t op;
  INVALID(ncclCommSplit(comm, -2, 0, &other, NULL), "color");
  INVALID(ncclCommShrink(comm, &rank, 1, &other, NULL, NCCL_SHRINK_ABORT), "not one of the other ranks");
  INVALID(ncclCommShrink(comm, &ranks, 1, &other, NULL, NCCL_SHRINK_ABORT), "rank 2");
  INVALID(ncclCommShrink(comm, NULL, 1, &other, NULL, 0), "excludeRanksList is NULL");
  INVALID(ncclCommShrink(comm, NULL, 0, &other, NULL, 2), "shrinkFlags");
  INVALID(ncclCommRevoke(comm, 1), "revokeFlags");
  INVALID(ncclCommGrow(comm, ranks, NULL, -1, &other, NULL), "nRanks");
  FAILS(ncclCommGrow(comm, ranks + 1, NULL, -1, &other, NULL), ncclInvalidUsage, "exactly one id");
  OK(ncclCommSplit(comm, rank, 0, &other, NULL));
  INVALID(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt, ncclScalarHostImmediate, comm), "scalar");
  INVALID(ncclRedOpCreatePreMulSum(&op, &one, ncclInt, (ncclScalarResidence_t)2, comm), "residence");
  OK(ncclRedOpCreatePreMulSum(&op, &one, ncclInt, ncclScalarHostImmediate, comm));
  INVALID(ncclAllReduce(data, data, 1, ncclFloat, op, comm, 0), "created for i32");
  INVALID(ncclAllReduce(data, data, 1, ncclInt, op, other, 0), "this communicator");
  OK(ncclRedOpDestroy(op, comm));
  INVALID(ncclRedOpDestroy(op, comm), "not created");
  INVALID(ncclRedOpDestroy(ncclSum, comm), "not created");
  OK(ncclCommDestroy(other));

  OK(ncclGroupStart());
  OK(ncclAllReduce(data, &result, 1, ncclInt, ncclSum, comm, 0));
  INVALID(ncclBcast(data, 1, ncclInt, 9, comm, 0), "root is 9");
  INVALID(ncclGroupEnd(), "root is 9");
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, &result, 1, ncclInt, ncclSum, comm, 0));
  OK(ncclCommSplit(comm, 0, 0, &other, NULL));
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "both");
  FAILS(ncclBcast(data, 1, ncclInt, 0, other, 0), ncclInvalidUsage, "both");
  OK(ncclCommAbort(other));
  CHECK(result == 0);

  OK(ncclAllReduce(data, &result, 1, ncclInt, ncclSum, comm, 0));
  CHECK(result == 3);
  OK(ncclCommDestroy(comm));
}

int main(void) {
  _Static_assert(sizeof(ncclConfig_t) == 120 && offsetof(ncclConfig_t, commName) == 48, "NCCL's layout");
  _Static_assert(sizeof(ncclCollConfig_t) == 72 && offsetof(ncclCollConfig_t, algSelection) == 40, "NCCL's layout");
  int number = 0;
  ncclUniqueId id, garbage = {{0}};
  ncclComm_t comm;
  void *memory;
  CHECK(*ncclGetLastError(NULL) == 0);
  CHECK(ncclGetVersion(&number) == ncclSuccess && number == NCCL_VERSION_CODE);
  for (ncclResult_t code = 0; code < ncclNumResults; code++)
    CHECK(strcmp(ncclGetErrorString(code), ncclGetErrorString(ncclNumResults)) != 0);

  OK(ncclGetUniqueId(&id));
  INVALID(ncclGetVersion(NULL), "version");
  INVALID(ncclGetUniqueId(NULL), "uniqueId");
  INVALID(ncclCommInitRank(NULL, 1, id, 0), "comm");
  INVALID(ncclCommInitRank(&comm, 0, id, 0), "nranks");
  INVALID(ncclCommInitRank(&comm, 2, id, 2), "rank is 2");
  INVALID(ncclCommInitRank(&comm, 2, garbage, 0), "id");
  INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &(ncclConfig_t){0}), "NCCL_CONFIG_INITIALIZER");
  INVALID(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "nId");
  INVALID(ncclCommInitAll(&comm, 0, NULL), "ndev");
  INVALID(ncclCommInitAll(NULL, 1, NULL), "comms");
  CHECK(comm == NCCL_COMM_NULL);
  INVALID(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, NULL, 0), "comm is NULL");
  INVALID(ncclSend(&number, 1, ncclInt, 0, NULL, 0), "comm is NULL");
  INVALID(ncclCommUserRank(NULL, &number), "comm is NULL");
  INVALID(ncclCommFinalize(NULL), "comm is NULL");
  INVALID(ncclCommRegister(NULL, &number, 4, &memory), "comm is NULL");
  OK(ncclCommDestroy(NULL));
  INVALID(ncclMemFree(&number), "ncclMemAlloc");
  CHECK(ncclMemAlloc(&memory, SIZE_MAX) != ncclSuccess && !strstr(ncclGetLastError(NULL), "internal"));
  CHECK(ncclMemAlloc(&memory, 0) == ncclSuccess && ncclMemFree(memory) == ncclSuccess);
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no matching");

  setenv("TUTTI_WAIT", "never", 1);
  FAILS(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidUsage, "TUTTI_WAIT");
  unsetenv("TUTTI_WAIT");
  as_threads(2, body);
}
