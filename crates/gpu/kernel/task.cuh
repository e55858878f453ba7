// How the warps of a block work together.
//
// A block is a pipeline of three stages, through which each slice passes as a `Task`:
//
// 1. The *scheduler* warp polls the links, picks a move that is ready, and works out its addresses.
// 2. The *worker* warps copy or reduce the data.
// 3. The *poster* warp fences, and then tells the peers.
//
// So the workers wait neither for a fence nor for the scheduler's reads of the program and the signals.
#pragma once
#include "layout.cuh"

// The workers are the block's first threads. The scheduler and the poster follow.
constexpr u32 WORKERS = THREADS - 2 * WARP;
constexpr u32 WORKER_WARPS = WORKERS / WARP;

// One task for each stage.
constexpr u32 TASKS = 3;

// Named barriers. Each of the first three is followed by those of the other tasks.
constexpr u32 TASK_READY = 1;
constexpr u32 TASK_MOVED = TASK_READY + TASKS;
constexpr u32 TASK_FREE = TASK_MOVED + TASKS;
constexpr u32 AMONG_WORKERS = TASK_FREE + TASKS;

// A run of this many bytes is a whole number of LL lines, of LL128 lines and of vectors.
constexpr u32 LINE_GRAIN = 240;
constexpr u32 STAGE_BYTES = 32 * 4 * LINE_GRAIN;

// An operand, resolved for one slice.
struct Port {
    // Where the workers read or write plain elements. It is null for a destination whose receiver reads the source.
    char* data;
    // Where the lines are, if the link uses LL or LL128. `data` is then in the block's stage.
    char* lines;
    // These four are for links only. `told` is otherwise null.
    Signals* told;
    const Signals* heard;
    u64 position;
    u32 link;
    Form form;
    // The logarithm of the element size.
    u8 shift;
    bool is_lent;
    bool is_near;
};

// One block's part of one slice. It refers to nothing in the item or its program, which the scheduler may replace.
struct Task {
    // The sources, and then the destinations.
    Port ports[MAX_OPERANDS];
    u64 fingerprint;
    // The collective's number and name, for reports of faults.
    u64 record;
    u64 scale;
    u32 sources;
    u32 operands;
    u32 count;
    // The elements that a slot holds: those of all blocks, if they share it.
    u32 in_slot;
    // How many elements fit the stage at a time, or zero if no link uses lines.
    u32 staged;
    u32 divisor;
    Type data_type;
    Operation operation;
    Protocol protocol;
    // It is no work, but tells the other stages to end.
    bool is_end;
    // The workers did not complete it, so no peer may hear of it.
    bool has_failed;
};

struct Shared {
    // LL and LL128 lines are unpacked into this and packed from it, so the arithmetic knows nothing of protocols.
    alignas(16) char stage[STAGE_BYTES];
    // A copy of the item's program, unless that is too long.
    u64 program[STAGED_PROGRAM_WORDS];
    Item item;
    Task tasks[TASKS];
    // A gated kernel keeps this in global memory instead.
    Progress progress;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little shared memory");

INLINE Shared& shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return *(Shared*)memory;
}

// What the header of the slice at `position` ends in. It is never zero, and differs from the slot's last.
INLINE u64 stamp(u64 position) { return position / SLOTS % 3 + 1; }

INLINE void post_header(const Task& task, const Port& port) {
    u64 grains = ((u64(task.in_slot) << port.shift) + LENGTH_GRAIN - 1) / LENGTH_GRAIN;
    u64 header = task.fingerprint | grains << LENGTH_SHIFT | (port.is_lent ? LENT : 0) | stamp(port.position);
    store_relaxed(&port.told->headers[port.position % SLOTS], header);
}

// Tells the host what went wrong, and makes all blocks give up. Only a communicator's first fault is reported.
OUTLINE void raise_fault(Report* report, State* state, u64 fault, u64 record, u64 expected, u64 found) {
    if (atomicAdd(&state->faulted, 1) != 0) return;
    store_relaxed(&report->fault, fault);
    store_relaxed(&report->fault_record, record);
    store_relaxed(&report->fault_headers[0], expected);
    store_relaxed(&report->fault_headers[1], found);
    // The host reads those words once it sees the flag.
    fence_system();
    store_relaxed(&report->abort, 1);
}
