/* Run with a GPU but no way to compile the kernel. Host memory works all the same. */
#include "gpu.h"

static void body(ncclComm_t comm, int rank, int ranks) {
  int *data = new_device_ints(1);
  CHECK(sums_to(comm, rank, (1 << ranks) - 1));
  FAILS(ncclSend(data, 1, ncclInt, !rank, comm, NULL), ncclSystemError, "absent.so");
  use_gpu(1);
  FAILS(ncclBcast(new_device_ints(1), 1, ncclInt, 0, comm, NULL), ncclInvalidArgument,
        "on GPU 1, but comm is on GPU 0");
  CHECK(sums_to(comm, rank, (1 << ranks) - 1) || strstr(ncclGetLastError(NULL), "absent.so"));
  CHECK(ncclBcast(data, 1, ncclInt, 0, comm, NULL) != ncclSuccess && strstr(ncclGetLastError(NULL), "absent.so"));
  OK(ncclCommDestroy(comm));
}

int main(void) {
  before_joining = use_first_gpu;
  as_processes(3, body);
}
