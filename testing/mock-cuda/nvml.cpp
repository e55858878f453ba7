// NVML for the mock's four GPUs: two NVLinks join 0 and 1, and the memory of 3 is a NUMA node.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

enum Status { OK = 0, NOT_STARTED = 1, INVALID = 2, UNSUPPORTED = 3, NO_DRIVER = 9 };
int starts;

struct PciInfo {
    char old_bus_id[16];
    unsigned numbers[5];
    char bus_id[32];
};

struct Field {
    uint32_t id, scope;
    int64_t times[2];
    int value_type, status;
    uint64_t value;
};

// A handle is its GPU's ordinal. The addresses are those that the mock driver gives.
int locate(size_t gpu, PciInfo* pci) { return snprintf(pci->bus_id, 32, "0000BEEF:%02zX:00.0", 0xa0 + gpu), OK; }

}  // namespace

extern "C" {

int nvmlInit_v2() { return getenv("MOCK_NVML_FAILS") ? NO_DRIVER : (starts++, OK); }
int nvmlShutdown() { return starts ? (starts--, OK) : NOT_STARTED; }
const char* nvmlErrorString(int status) { return status == NO_DRIVER ? "Driver Not Loaded" : "the mock refuses"; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 4, starts ? OK : NOT_STARTED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* gpu) { return *gpu = index, starts ? OK : NOT_STARTED; }
int nvmlDeviceGetPciInfo_v3(size_t gpu, PciInfo* pci) { return locate(gpu, pci); }
int nvmlDeviceGetName(size_t, char* text, unsigned room) { return snprintf(text, room, "Mock GPU"), OK; }
int nvmlDeviceGetUUID(size_t gpu, char* text, unsigned room) { return snprintf(text, room, "GPU-%zu", gpu), OK; }
int nvmlDeviceGetCudaComputeCapability(size_t, int* major, int* minor) { return *major = 9, *minor = 0, OK; }
int nvmlDeviceGetNumaNodeId(size_t gpu, unsigned* node) { return gpu == 3 ? (*node = 250, OK) : UNSUPPORTED; }

int nvmlDeviceGetNvLinkState(size_t gpu, unsigned link, int* is_active) {
    return gpu > 1 ? UNSUPPORTED : link > 3 ? INVALID : (*is_active = link % 2, OK);
}
int nvmlDeviceGetNvLinkRemoteDeviceType(size_t, unsigned, int* kind) { return *kind = 0, OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(size_t gpu, unsigned, PciInfo* pci) { return locate(1 - gpu, pci); }

int nvmlDeviceGetFieldValues(size_t gpu, int count, Field* fields) {
    for (Field* field = fields; field < fields + count; field++) {
        field->status = gpu == 3 ? OK : UNSUPPORTED, field->value = field->id == 170 ? 10 : 45000;
    }
    return OK;
}

}
