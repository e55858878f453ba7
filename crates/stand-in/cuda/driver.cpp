// The driver's functions that Tutti and its tests call. A stream is a thread, and GPU memory is a mapped memfd.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "grid.h"

namespace {

enum Status { OK = 0, INVALID = 1, NO_MEMORY = 2, NOT_STARTED = 3, NO_CONTEXT = 201, NO_PEER = 217, NOT_READY = 600 };
constexpr int GPUS = 4, MULTIPROCESSORS = 8;
// No real GPU has this capability, so the kernel cache of real ones is safe.
constexpr int MAJOR = 7, MINOR = 1;

std::atomic<bool> is_started;
// A context is its GPU's ordinal plus one.
thread_local size_t context;
bool reaches(int gpu, int other) { return gpu == other || (gpu != 3 && other != 3); }

template <class Condition> void poll(Condition holds) {
    for (int tries = 0; !holds(); tries++) tries < 100 ? std::this_thread::yield() : void(usleep(100));
}

struct Stream;
// What a graph does to the stream that it is launched on.
typedef std::vector<std::function<void(Stream&)>> Graph;

struct Capture {
    Graph graph;
    std::vector<Stream*> streams;
    unsigned long long id;
};

struct Stream {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> queue;
    bool is_destroyed = false;
    std::shared_ptr<Capture> capture;

    Stream() {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        std::thread([this] { serve(), delete this; }).detach();
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
    }

    void serve() {
        for (std::unique_lock lock(mutex);; queue.pop_front(), changed.notify_all()) {
            changed.wait(lock, [&] { return is_destroyed || !queue.empty(); });
            if (queue.empty()) return;
            auto work = std::move(queue.front());
            lock.unlock(), work(), lock.lock();
        }
    }

    int push(std::function<void()> work) {
        if (capture) return capture->graph.push_back([=](Stream& stream) { stream.push(work); }), OK;
        std::lock_guard lock(mutex);
        return queue.push_back(std::move(work)), changed.notify_all(), OK;
    }

    int synchronize() {
        std::unique_lock lock(mutex);
        return changed.wait(lock, [&] { return queue.empty(); }), capture ? INVALID : OK;
    }
};

Stream& resolve(Stream* handle) {
    static Stream* defaults[GPUS + 1];
    static std::once_flag made[GPUS + 1];
    if (size_t(handle) > 2) return *handle;
    std::call_once(made[context], [] { defaults[context] = new Stream; });
    return *defaults[context];
}

struct Event {
    std::mutex mutex;
    std::shared_ptr<std::atomic<bool>> passed = std::make_shared<std::atomic<bool>>(true);
    std::weak_ptr<Capture> capture;

    auto last() { return std::lock_guard(mutex), passed; }
    void record(Stream& stream) {
        auto next = std::make_shared<std::atomic<bool>>(false);
        stream.push([=] { *next = true; });
        std::lock_guard lock(mutex);
        passed = next;
    }
    void hold(Stream& stream) {
        stream.push([awaited = last()] { poll([&] { return awaited->load(); }); });
    }
};

enum Kind { PINNED = 1, DEVICE = 2, MANAGED };
struct Allocation {
    size_t bytes;
    Kind kind;
    int gpu, file;
};
struct Handle {
    int process, file, gpu;
    size_t bytes;
    char padding[40];
};
std::mutex allocations_mutex;
auto& allocations = *new std::map<char*, Allocation>;

int note(char* start, Allocation allocation) {
    std::lock_guard lock(allocations_mutex);
    return start == MAP_FAILED ? NO_MEMORY : (allocations[start] = allocation, OK);
}

Allocation find(const char* address) {
    std::lock_guard lock(allocations_mutex);
    auto after = allocations.upper_bound((char*)address);
    bool is_inside = after != allocations.begin() && address < std::prev(after)->first + std::prev(after)->second.bytes;
    return is_inside ? std::prev(after)->second : Allocation{};
}

int map(char** start, size_t bytes, Kind kind, int gpu, int file) {
    *start = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return note(*start, {bytes, kind, gpu, file});
}

int allocate(char** start, size_t bytes, Kind kind) {
    if (!context) return NO_CONTEXT;
    if (bytes >> 36) return NO_MEMORY;
    int file = memfd_create("stand-in", MFD_CLOEXEC);
    if (ftruncate(file, bytes) != 0 || map(start, bytes, kind, context - 1, file) != OK) return NO_MEMORY;
    // CUDA promises no zeros.
    return memset(*start, 0xcd, bytes < 4096 ? bytes : 4096), OK;
}

int release(char* start) {
    Allocation allocation = find(start);
    if (!allocation.bytes) return INVALID;
    std::lock_guard lock(allocations_mutex);
    allocations.erase(start);
    if (allocation.file >= 0) munmap(start, allocation.bytes), close(allocation.file);
    return OK;
}

// Large runs of zeros are made by giving pages back, so that untouched pools cost nothing.
void fill(char* start, unsigned char byte, size_t bytes) {
    size_t pages = byte == 0 && size_t(start) % 4096 == 0 ? bytes / 4096 * 4096 : 0;
    if (pages && madvise(start, pages, MADV_REMOVE) != 0) pages = 0;
    memset(start + pages, byte, bytes - pages);
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return is_started = true, OK; }
int cuGetErrorName(int status, const char** name) { return *name = status == NO_MEMORY ? "OUT_OF_MEMORY" : "ERROR", OK; }
int cuGetErrorString(int, const char** text) { return *text = "the stand-in refuses", OK; }
int cuDeviceGetCount(int* count) { return *count = GPUS, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
    return *value = attribute == 16 ? MULTIPROCESSORS : attribute == 75 ? MAJOR : attribute == 76 ? MINOR : 0, OK;
}
int cuDeviceGetPCIBusId(char* text, int room, int gpu) { return snprintf(text, room, "BEEF:%02X:00.0", 0xa0 + gpu), OK; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return memset(uuid, gpu + 1, 16), OK; }
int cuDeviceGetP2PAttribute(int* value, int, int gpu, int other) { return *value = gpu + other == 1, OK; }
int cuDevicePrimaryCtxRetain(size_t* primary, int gpu) { return *primary = gpu + 1, OK; }
int cuCtxGetCurrent(size_t* current) { return *current = context, is_started ? OK : NOT_STARTED; }
int cuCtxSetCurrent(size_t current) { return context = current, OK; }
int cuCtxGetDevice(int* gpu) { return *gpu = context - 1, !is_started ? NOT_STARTED : context ? OK : NO_CONTEXT; }
int cuCtxEnablePeerAccess(size_t other, unsigned) { return reaches(context - 1, other - 1) ? OK : NO_PEER; }
int cuThreadExchangeStreamCaptureMode(int*) { return OK; }

int cuMemAlloc_v2(char** start, size_t bytes) { return allocate(start, bytes, DEVICE); }
int cuMemAllocManaged(char** start, size_t bytes, unsigned) { return allocate(start, bytes, MANAGED); }
int cuMemHostAlloc(char** start, size_t bytes, unsigned) { return allocate(start, bytes, PINNED); }
int cuMemHostRegister_v2(char* start, size_t bytes, unsigned) { return note(start, {bytes, PINNED, 0, -1}); }
int cuMemHostGetDevicePointer_v2(char** address, char* start, unsigned) { return *address = start, OK; }
int cuMemFree_v2(char* start) { return release(start); }
int cuMemFreeHost(char* start) { return release(start); }
int cuMemHostUnregister(char* start) { return release(start); }
int cuIpcCloseMemHandle(char* start) { return release(start); }

int cuPointerGetAttributes(unsigned count, const int* attributes, int** values, const char* address) {
    if (!is_started) return NOT_STARTED;
    Allocation it = find(address);
    for (unsigned at = 0; at < count; at++) {
        *values[at] = attributes[at] == 2 ? std::min(it.kind, DEVICE) : attributes[at] == 8 ? it.kind == MANAGED : it.gpu;
    }
    return OK;
}

int cuIpcGetMemHandle(Handle* handle, char* start) {
    Allocation it = find(start);
    return *handle = {getpid(), it.file, it.gpu, it.bytes, {}}, OK;
}

int cuIpcOpenMemHandle_v2(char** start, Handle handle, unsigned) {
    if (handle.process == getpid()) return NO_CONTEXT;
    if (!reaches(context - 1, handle.gpu)) return NO_PEER;
    std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    return map(start, handle.bytes, DEVICE, handle.gpu, open(path.c_str(), O_RDWR | O_CLOEXEC));
}

int cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) {
    resolve(stream).push([=] { memcpy(to, from, bytes); });
    // CUDA is done with pageable memory when the call returns.
    return bytes && !(find(to).bytes && find(from).bytes) ? resolve(stream).synchronize() : OK;
}

int cuMemsetD8Async(char* to, unsigned char byte, size_t bytes, Stream* stream) {
    return resolve(stream).push([=] { fill(to, byte, bytes); });
}

int cuModuleLoadData(size_t* module, const void*) { return *module = 1, context ? OK : NO_CONTEXT; }
int cuModuleGetFunction(size_t* function, size_t, const char* name) { return *function = !strcmp(name, "tutti_run"), OK; }
int cuFuncGetAttribute(int* value, int, size_t) { return *value = BLOCK_THREADS, OK; }

int cuLaunchKernel(size_t function, unsigned blocks, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Stream* stream, const void** arguments, void*) {
    if (!context) return NO_CONTEXT;
    if (!function) return resolve(stream).push([] {});
    return resolve(stream).push([=, argument = keep_argument(arguments[0])] { run_grid(blocks, argument); });
}

int cuStreamCreate(Stream** stream, unsigned) { return context ? (*stream = new Stream, OK) : NO_CONTEXT; }
int cuStreamDestroy_v2(Stream* stream) {
    std::lock_guard lock(stream->mutex);
    return stream->is_destroyed = true, stream->changed.notify_all(), OK;
}
int cuStreamSynchronize(Stream* stream) { return resolve(stream).synchronize(); }
int cuStreamQuery(Stream* stream) {
    std::lock_guard lock(resolve(stream).mutex);
    return resolve(stream).queue.empty() ? OK : NOT_READY;
}
int cuStreamWaitValue32_v2(Stream* stream, const unsigned* address, unsigned value, unsigned) {
    return resolve(stream).push([=] { poll([=] { return __atomic_load_n(address, __ATOMIC_ACQUIRE) == value; }); });
}

int cuEventCreate(Event** event, unsigned) { return *event = new Event, OK; }
int cuEventDestroy_v2(Event* event) { return delete event, OK; }
int cuEventQuery(Event* event) { return *event->last() ? OK : NOT_READY; }

int cuEventRecordWithFlags(Event* event, Stream* handle, unsigned is_external) {
    Stream& stream = resolve(handle);
    if (!stream.capture) return is_external ? INVALID : (event->capture.reset(), event->record(stream), OK);
    if (!is_external) return event->capture = stream.capture, OK;
    return stream.capture->graph.push_back([=](Stream& later) { event->record(later); }), OK;
}

// A graph runs in the order of its capture, so waiting within one only joins the stream to it.
int cuStreamWaitEvent(Stream* handle, Event* event, unsigned is_external) {
    Stream& stream = resolve(handle);
    if (auto capture = event->capture.lock()) return stream.capture = capture, capture->streams.push_back(&stream), OK;
    if (bool(stream.capture) != bool(is_external)) return INVALID;
    if (!stream.capture) return event->hold(stream), OK;
    return stream.capture->graph.push_back([=](Stream& later) { event->hold(later); }), OK;
}

int cuStreamGetCaptureInfo_v2(Stream* handle, int* status, unsigned long long* id, void*, void*, void*) {
    auto capture = resolve(handle).capture;
    return *status = bool(capture), *id = capture ? capture->id : 0, OK;
}
int cuStreamBeginCapture_v2(Stream* stream, int) {
    static std::atomic<unsigned long long> ids;
    return stream->capture = std::make_shared<Capture>(Capture{{}, {stream}, ++ids}), OK;
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
    auto capture = stream->capture;
    for (Stream* joined : capture->streams) joined->capture.reset();
    return *graph = new Graph(capture->graph), OK;
}
int cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) { return *ready = new Graph(*graph), OK; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
    for (auto& node : *graph) node(resolve(stream));
    return OK;
}
int cuGraphDestroy(Graph* graph) { return delete graph, OK; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, OK; }
}
