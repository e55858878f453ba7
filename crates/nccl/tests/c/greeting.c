/* Starts a job of two ranks and ends with the result code, so that a test can read what the library logs. */
#include <nccl.h>

int main(void) {
  ncclComm_t comms[2];
  return ncclCommInitAll(comms, 2, NULL);
}
