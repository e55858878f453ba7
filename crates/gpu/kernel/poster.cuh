// The third stage of a block: the warp that tells the peers of each task that the workers have completed.
#pragma once
#include "task.cuh"

// Whether `test` holds for any of the ports from `begin` to `end`. The whole warp calls it.
template <class Test> INLINE bool any_port(const Task& task, u32 begin, u32 end, Test test) {
    bool holds = false;
    ROLLED for (u32 at = begin + lane_id(); at < end; at += WARP) holds |= test(task.ports[at]);
    return __any_sync(WHOLE_WARP, holds);
}

// A sender that gave up may have had its buffer changed while the workers read it.
INLINE bool has_read_revoked_buffer(const Context& context, const Task& task) {
    if (!any_port(task, 0, task.sources, [](const Port& port) { return port.is_lent; })) return false;
    // The flag is read after the data.
    fence_gpu();
    return any_port(task, 0, task.sources, [&](const Port& port) {
        if (!port.is_lent || !load_relaxed(&port.heard->revoked)) return false;
        raise_fault(context.report, context.state, u64(port.link) << 8 | REVOKED, task.record, 0, 0);
        return true;
    });
}

INLINE void post(const Context& context, const Task& task) {
    // The workers' loads have all returned, since they stored the results. So, as in NCCL, a credit needs no fence.
    ROLLED for (u32 at = lane_id(); at < task.sources; at += WARP) {
        const Port& port = task.ports[at];
        if (port.told) store_relaxed(&port.told->credit, port.position + 1);
    }
    auto is_simple = [](const Port& port) { return port.told && !port.lines; };
    if (!any_port(task, task.sources, task.operands, is_simple)) return;
    // The data is visible before its header. The signals of a gated kernel leave only when it ends.
    if (!context.is_gated) {
        auto is_far = [&](const Port& port) { return is_simple(port) && !port.is_near; };
        if (any_port(task, task.sources, task.operands, is_far)) {
            fence_system();
        } else {
            fence_gpu();
        }
    }
    ROLLED for (u32 at = task.sources + lane_id(); at < task.operands; at += WARP) {
        if (is_simple(task.ports[at])) post_header(task, task.ports[at]);
    }
}

// Returns false if any task failed. Nothing is posted from then on.
INLINE bool run_poster(const Context& context) {
    bool has_failed = false;
    ROLLED for (u32 slot = 0;; slot = (slot + 1) % TASKS) {
        const Task& task = shared_memory().tasks[slot];
        barrier_wait(TASK_MOVED + slot, WORKERS + WARP);
        if (task.is_end) return !has_failed;
        has_failed = has_failed || task.has_failed || has_read_revoked_buffer(context, task);
        // Gated blocks all take the same steps over the same links, and the first speaks for them.
        if (!has_failed && (!context.is_gated || blockIdx.x == 0)) post(context, task);
        barrier_arrive(TASK_FREE + slot, 2 * WARP);
    }
}
