// The kernel. Each block runs its channel of every work item in turn, and the last block to leave tells the host.
#include "items.cuh"
#include "poster.cuh"
#include "workers.cuh"

// The words of `Signals` that pass between a gated kernel and the proxy: the headers, `credit` and `wanted`.
constexpr u32 MIRRORED_WORDS = SLOTS + 2;

// The whole warp calls it.
INLINE void mirror(Signals* to, const Signals* from, u32 links) {
    constexpr u32 DEPTH = 8;
    const u32 count = links * MIRRORED_WORDS;
    ROLLED for (u32 first = lane_id(); first < count; first += DEPTH * WARP) {
        u64 words[DEPTH];
        UNROLLED for (u32 turn = 0; turn < DEPTH; turn++) {
            u32 at = first + turn * WARP;
            words[turn] = at < count ? load_relaxed((const u64*)&from[at / MIRRORED_WORDS] + at % MIRRORED_WORDS) : 0;
        }
        UNROLLED for (u32 turn = 0; turn < DEPTH; turn++) {
            u32 at = first + turn * WARP;
            if (at < count) store_relaxed((u64*)&to[at / MIRRORED_WORDS] + at % MIRRORED_WORDS, words[turn]);
        }
    }
    __syncwarp();
}

// Adds to `counter` for the whole warp, and returns the sum.
INLINE u32 count_block(u32* counter, u32 amount) {
    u32 sum = lane_id() == 0 ? atomicAdd(counter, amount) + amount : 0;
    return __shfl_sync(WHOLE_WARP, sum, 0);
}

// Gated blocks must all hear the same, so the first to start takes a copy of what has come in.
INLINE void freeze_signals(const Context& context) {
    State& state = *context.state;
    if (count_block(&state.entered, 1) == 1) {
        mirror(context.heard, context.inbox, context.mirrored);
        // This pairs with the proxy's stores to the inbox, and with the load below.
        fence_system();
        __syncwarp();
        if (lane_id() == 0) store_relaxed(&state.mirrored, 1);
    }
    ROLLED while (!load_acquire(&state.mirrored)) {}
    __syncwarp();
}

// The outputs of a failed launch are wrong, so its stream must not go on until the program has asked for that. If it
// never does, the trap makes its next synchronisation fail.
INLINE void hold_stream(Report& report) {
    store_relaxed(&report.failed_launch, 1);
    u64 verdict;
    ROLLED while ((verdict = load_relaxed(&report.verdict)) == HOLD) __nanosleep(100'000);
    if (verdict == TRAP) __trap();
}

// What one thread of the last block does.
INLINE void end_launch(const Launch& launch, Outcome outcome) {
    State& state = *launch.context.state;
    Report& report = *launch.context.report;
    if (outcome == BLOCKED && launch.is_last) {
        raise_fault(&report, &state, OVERRUN, 0, 0, 0);
        outcome = FAILED;
    }
    state.runs++;
    state.entered = 0;
    state.left = 0;
    state.mirrored = 0;
    state.is_done = outcome != BLOCKED;
    if (outcome == BLOCKED) return store_relaxed(&report.gate, 0);

    state.sequence += launch.collectives;
    state.fingerprints += launch.fingerprints;
    if (outcome == DONE) {
        store_relaxed(&report.finished_call, state.sequence);
    } else {
        hold_stream(report);
    }
    if (launch.id) {
        store_relaxed(&report.finished_launch, launch.id);
    } else {
        store_relaxed(&report.finished_replays, ++state.replays);
    }
}

// What the scheduler does once all of its block's tasks have been posted.
INLINE void leave(const Launch& launch, Outcome outcome) {
    const Context& context = launch.context;
    if (gridDim.x > 1) {
        // The last block publishes this one's slots and signals.
        if (context.is_gated) fence_gpu();
        // The high half counts the blocks that failed, for one is enough to spoil the launch.
        u32 left = count_block(&context.state->left, outcome == FAILED ? 1 << 16 | 1 : 1);
        if (u16(left) != gridDim.x) return;
        if (left >> 16) outcome = FAILED;
    }
    if (context.is_gated && outcome != FAILED) {
        // The data of all blocks is visible before its headers, and the report of a stall before the closed gate.
        fence_system();
        mirror(context.outbox, context.told, context.mirrored);
    }
    if (lane_id() == 0) end_launch(launch, outcome);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) tutti_run(const __grid_constant__ Launch launch) {
    const Context& context = launch.context;
    // The host queues as many passes as a gated launch could need.
    if (launch.resumes && context.state->is_done) return;

    const bool is_scheduler = threadIdx.x / WARP == WORKER_WARPS;
    Outcome outcome = DONE;
    if (threadIdx.x < WORKERS) {
        run_workers(context);
    } else if (is_scheduler) {
        if (context.is_gated) freeze_signals(context);
        Scheduler scheduler = {};
        outcome = run_items(launch, scheduler);
        scheduler.queue.close();
    } else if (!run_poster(context)) {
        outcome = FAILED;
    }
    if (barrier_any(0, THREADS, outcome == FAILED)) outcome = FAILED;
    if (is_scheduler) leave(launch, outcome);
}

// For benchmarks to compare with.
extern "C" __global__ void tutti_nothing() {}
