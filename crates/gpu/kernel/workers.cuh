// The second stage of a block: the warps that move each task's data.
#pragma once
#include "fold.cuh"
#include "lines.cuh"

// Has the warps take turns at the cells of the operands from `begin` to `end` that use lines. Stops, and returns false,
// when `action` does.
template <class Action> INLINE bool each_cell(const Piece& piece, u32 begin, u32 end, Action action) {
    const Protocol protocol = piece.task.protocol;
    u32 turn = threadIdx.x / WARP;
    ROLLED for (u32 at = begin; at < end; at++) {
        const Port& port = piece.task.ports[at];
        if (!port.lines) continue;
        u32 cells = cells_of(protocol, piece.count << port.shift);
        u32 turns = (cells + WARP - 1) / WARP;
        for (; turn < turns; turn += WORKER_WARPS) {
            Cell cell = cell_at(protocol, port, piece.first << port.shift, cells, turn * WARP + lane_id());
            if (!action(cell, port.position)) return false;
        }
        turn -= turns;
    }
    return true;
}

// Returns false, in all workers, if the communicator was aborted while they waited for lines.
INLINE bool move_data(const Task& task, const u64* abort) {
    // Lines pass through the stage, as much at a time as fits.
    const u32 most = task.staged ? task.staged : task.count;
    ROLLED for (u32 first = 0; first < task.count; first += most) {
        const Piece piece = {task, first, min(most, task.count - first)};
        if (task.staged) {
            if (first > 0) barrier_wait(AMONG_WORKERS, WORKERS);
            auto receive = [&](Cell cell, u64 position) { return unpack(task.protocol, cell, position, abort); };
            if (barrier_any(AMONG_WORKERS, WORKERS, !each_cell(piece, 0, task.sources, receive))) return false;
        }
        fold(piece);
        if (task.staged) {
            barrier_wait(AMONG_WORKERS, WORKERS);
            each_cell(piece, task.sources, task.operands, [&](Cell cell, u64 position) {
                pack(task.protocol, cell, position);
                return true;
            });
        }
    }
    return true;
}

// Tasks run one after another, so each sees all that the earlier ones wrote. After a failure none touches data.
INLINE void run_workers(const Context& context) {
    bool has_failed = false;
    ROLLED for (u32 slot = 0;; slot = (slot + 1) % TASKS) {
        Task& task = shared_memory().tasks[slot];
        barrier_wait(TASK_READY + slot, WORKERS + WARP);
        const bool is_end = task.is_end;
        if (!is_end && !has_failed) has_failed = !move_data(task, &context.report->abort);
        if (threadIdx.x == 0) task.has_failed = has_failed;
        barrier_arrive(TASK_MOVED + slot, WORKERS + WARP);
        if (is_end) return;
    }
}
