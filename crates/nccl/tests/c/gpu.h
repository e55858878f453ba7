/* The little of CUDA's driver that the GPU tests use, so that they build without its toolkit. */
#include "check.h"

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void *, size_t), cuMemHostAlloc(void *, size_t, unsigned);
int cuMemAllocManaged(void *, size_t, unsigned);
int cuMemcpyAsync(void *, const void *, size_t, cudaStream_t);
int cuStreamCreate(cudaStream_t *, unsigned), cuStreamSynchronize(cudaStream_t), cuStreamQuery(cudaStream_t);
int cuEventCreate(cudaEvent_t *, unsigned), cuEventQuery(cudaEvent_t);
int cuStreamBeginCapture_v2(cudaStream_t, int), cuStreamEndCapture(cudaStream_t, void **);
int cuGraphInstantiateWithFlags(void **, void *, unsigned long long), cuGraphLaunch(void *, cudaStream_t);

enum { NOT_READY = 600 };

#define CUDA(call) CHECK((call) == 0)

static inline void use_gpu(int ordinal) {
  void *context;
  CUDA(cuInit(0) || cuDevicePrimaryCtxRetain(&context, ordinal) || cuCtxSetCurrent(context));
}

static inline cudaStream_t new_stream(void) {
  cudaStream_t stream;
  CUDA(cuStreamCreate(&stream, 1));
  return stream;
}

static inline int *new_device_ints(size_t count) {
  void *memory;
  OK(ncclMemAlloc(&memory, count * sizeof(int)));
  return memory;
}

/* Element i becomes first + i * step. */
static inline void write_ramp(int *device, size_t count, int first, int step, cudaStream_t stream) {
  int *host = malloc(count * sizeof *host);
  for (size_t at = 0; at < count; at++) host[at] = first + at * step;
  CUDA(cuStreamSynchronize(stream) || cuMemcpyAsync(device, host, count * sizeof *host, stream));
  CUDA(cuStreamSynchronize(stream));
  free(host);
}

static inline int is_ramp(const int *device, size_t count, int first, int step, cudaStream_t stream) {
  int *host = malloc(count * sizeof *host), same = 1;
  CUDA(cuStreamSynchronize(stream) || cuMemcpyAsync(host, device, count * sizeof *host, stream));
  CUDA(cuStreamSynchronize(stream));
  for (size_t at = 0; at < count; at++) same &= host[at] == first + (int)at * step;
  free(host);
  return same;
}

static inline void use_first_gpu(void) { use_gpu(0); }
