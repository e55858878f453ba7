/* Options on a call, windows, estimates and questions; and what is exported only so that programs load. */
#include "check.h"

typedef struct { int ranks, rank, stride; } Team;
typedef struct { size_t size; unsigned magic, version; int rank, ranks, device, nvml; char has_device_api; } Properties;
typedef struct { size_t size; unsigned magic, version; int mode; const char *key; } Encryption;
Team ncclTeamWorld(ncclComm_t), ncclTeamLsa(ncclComm_t);
int ncclTeamRankToWorld(ncclComm_t, Team, int);
ncclResult_t ncclCommQueryProperties(ncclComm_t, Properties *), ncclSetEncryption(Encryption *);
ncclResult_t ncclDevCommCreate(ncclComm_t, void *, void *);
ncclResult_t ncclSignal(int, int, int, unsigned, ncclComm_t, cudaStream_t);

static void options(ncclComm_t comm, int rank) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  int in[2] = {rank + 1, rank + 10}, out[2];
  config.maxCTAs = 4;
  CHECK(!ncclAllReduceConfig(in, out, 2, ncclInt, ncclSum, comm, 0, &config) && out[0] == 3 && out[1] == 21);
  CHECK(!ncclReduceConfig(in, out, 1, ncclInt, ncclMax, 1, comm, 0, NULL) && out[0] == (rank ? 2 : 3));
  CHECK(!ncclBroadcastConfig(in, out, 2, ncclInt, 1, comm, 0, &config) && out[1] == 11);
  CHECK(!ncclAllGatherConfig(in, out, 1, ncclInt, comm, 0, &config) && out[0] == 1 && out[1] == 2);
  CHECK(!ncclReduceScatterConfig(in, out, 1, ncclInt, ncclSum, comm, 0, &config) && out[0] == (rank ? 21 : 3));
  CHECK(!ncclAlltoAllConfig(in, out, 1, ncclInt, comm, 0, &config) && out[1] == (rank ? 11 : 2));
  CHECK(!ncclGatherConfig(in + 1, out, 1, ncclInt, 0, comm, 0, &config) && out[0] == 10 && out[1] == 11);
  CHECK(!ncclScatterConfig(in, out, 1, ncclInt, 1, comm, 0, &config) && out[0] == (rank ? 11 : 2));

  FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, comm, 0, &(ncclCollConfig_t){0}), ncclInvalidArgument, "INITIALIZER");
  config.algSelection = "Ring";
  FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, comm, 0, &config), ncclInvalidUsage, "algSelection");
  config.forceAlgSelection = 0;
  OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, 0, &config));
}

static float estimate(ncclComm_t comm, int rank, size_t count) {
  static int data[1 << 20] = {1};
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, 0));
  OK(ncclSend(data, 1, ncclInt, !rank, comm, 0));
  OK(ncclGroupSimulateEnd(&info));
  CHECK(data[0] == 1 && info.estimatedTime > 0);
  return info.estimatedTime;
}

static void body(ncclComm_t comm, int rank, int ranks) {
  options(comm, rank);
  CHECK(estimate(comm, rank, 1 << 20) > 10 * estimate(comm, rank, 1));

  ncclWindow_t window;
  void *buffer;
  OK(ncclCommWindowRegister(comm, &rank, sizeof rank, &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK(window && ncclWinGetUserPtr(comm, window, &buffer) == ncclSuccess && buffer == &rank);
  OK(ncclCommWindowDeregister(comm, window));
  FAILS(ncclCommWindowDeregister(comm, window), ncclInvalidArgument, "not registered");

  uint64_t suspended;
  FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  CHECK(ncclCommMemStats(comm, ncclStatGpuMemSuspended, &suspended) == ncclSuccess && suspended == 1);
  OK(ncclCommResume(comm));

  Properties properties = {sizeof properties, NCCL_API_MAGIC, NCCL_VERSION_CODE, .has_device_api = 1};
  OK(ncclCommQueryProperties(comm, &properties));
  CHECK(properties.rank == rank && properties.ranks == ranks && !properties.has_device_api);
  CHECK(ncclTeamWorld(comm).ranks == ranks && ncclTeamRankToWorld(comm, ncclTeamLsa(comm), 0) == rank);

  FAILS(ncclDevCommCreate(comm, NULL, NULL), ncclInvalidUsage, "ncclDevCommCreate");
  FAILS(ncclSignal(0, 0, 0, 0, comm, 0), ncclInvalidUsage, "one-sided");
  CHECK(sums_to(comm, rank, 3));
  OK(ncclCommDestroy(comm));
}

int main(void) {
  Encryption encryption = {sizeof encryption, NCCL_API_MAGIC, NCCL_VERSION_CODE, 0, NULL};
  OK(ncclSetEncryption(&encryption));
  encryption.mode = 1;
  FAILS(ncclSetEncryption(&encryption), ncclInvalidUsage, "cannot encrypt");
  as_threads(2, body);
}
