// The threads of a launch are coroutines. One runs until it must wait at a barrier, and a block until it relaxes.
#include <sched.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <memory>

#include "../../device/kernel/main.cu"

namespace {

constexpr size_t STACK_BYTES = 32 << 10;

struct Barrier {
    u32 arrived = 0, votes = 0, result = 0, generation = 0;
};

struct Coroutine {
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    jmp_buf place;
    bool has_started = false, is_done = true;
    const Barrier* barrier = nullptr;
    u32 generation = 0;
};

struct Team {
    Shared shared;
    Coroutine threads[THREADS];
    Barrier all, warps[WARPS];
    bool has_relaxed;
};

thread_local std::deque<Team> teams;
thread_local Team* team;
thread_local const Launch* launch;
thread_local jmp_buf scheduler;

[[gnu::noinline]] void pause_thread() {
    if (!_setjmp(team->threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void thread_body() {
    for (;; pause_thread()) {
        tutti_run(*launch);
        team->threads[threadIdx.x].is_done = true;
    }
}

[[gnu::noinline]] void resume(Coroutine& thread) {
    if (_setjmp(scheduler)) return;
    if (thread.has_started) _longjmp(thread.place, 1);
    thread.has_started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = thread.stack.get(), .ss_flags = 0, .ss_size = STACK_BYTES};
    makecontext(&context, thread_body, 0);
    setcontext(&context);
}

u32 meet(Barrier& barrier, u32 count, u32 votes) {
    Coroutine& thread = team->threads[threadIdx.x];
    thread.barrier = &barrier, thread.generation = barrier.generation;
    barrier.votes |= votes;
    if (++barrier.arrived == count) barrier = {0, 0, barrier.votes, barrier.generation + 1};
    pause_thread();
    thread.barrier = nullptr;
    return barrier.result;
}

// Returns whether the block has threads left. Odd blocks run their threads backwards, to shake out missing barriers.
bool run_block() {
    for (team->has_relaxed = false; !team->has_relaxed;) {
        bool is_alive = false, has_run = false;
        for (u32 at = 0; at < THREADS; at++) {
            threadIdx.x = (blockIdx.x + launch->id) % 2 ? THREADS - 1 - at : at;
            Coroutine& thread = team->threads[threadIdx.x];
            is_alive |= !thread.is_done;
            if (thread.is_done || (thread.barrier && thread.barrier->generation == thread.generation)) continue;
            resume(thread);
            has_run = true;
        }
        if (!is_alive) return false;
        // Some threads wait at a barrier that others have left.
        if (!has_run) __builtin_trap();
    }
    return true;
}

}  // namespace

static void* shared_memory() { return &team->shared; }
static int __syncthreads_or(int vote) { return meet(team->all, THREADS, vote != 0); }
static u32 __ballot_sync(u32, int vote) {
    return meet(team->warps[threadIdx.x / WARP], WARP, u32(vote != 0) << threadIdx.x % WARP);
}
static void relax() { team->has_relaxed = true, pause_thread(); }

std::vector<char> keep_argument(const void* argument) {
    return {(const char*)argument, (const char*)argument + sizeof(Launch)};
}

void run_grid(unsigned blocks, const std::vector<char>& argument) {
    launch = (const Launch*)argument.data(), gridDim.x = blocks;
    if (teams.size() < blocks) teams.resize(blocks);
    for (u32 block = 0; block < blocks; block++) {
        memset((void*)&teams[block].shared, 0xdb, sizeof(Shared));
        for (Coroutine& thread : teams[block].threads) thread.is_done = false;
    }
    for (u32 sweeps = 0;; sweeps++) {
        bool is_alive = false;
        for (u32 block = blocks; block-- > 0;) blockIdx.x = block, team = &teams[block], is_alive |= run_block();
        if (!is_alive) return;
        sweeps % 256 == 255 ? usleep(200) : sched_yield();
    }
}
