// How the scheduler turns one slice of a move that is ready into a task for the workers.
#pragma once
#include "lines.cuh"
#include "program.cuh"

// The scheduler's end of the block's tasks. The whole warp calls each function.
struct TaskQueue {
    // The task to fill next, and how many the poster has yet to give back.
    u32 slot;
    u32 outstanding;

    // Waits until the next task is free.
    INLINE Task& next() {
        if (outstanding == TASKS) {
            barrier_wait(TASK_FREE + slot, 2 * WARP);
            outstanding--;
        }
        return shared_memory().tasks[slot];
    }

    INLINE void submit() {
        barrier_arrive(TASK_READY + slot, WORKERS + WARP);
        slot = (slot + 1) % TASKS;
        outstanding++;
    }

    // Ends the other stages, and waits until all earlier tasks have been posted.
    INLINE void close() {
        next().is_end = true;
        barrier_arrive(TASK_READY + slot, WORKERS + WARP);
        ROLLED for (; outstanding > 0; outstanding--) {
            barrier_wait(TASK_FREE + (slot + TASKS - outstanding) % TASKS, 2 * WARP);
        }
    }
};

// One slice of one move, and the block's share of it.
struct Slice {
    const Move& move;
    const Call& call;
    Cursor cursor;
    u64 fingerprint;
    // The share's first element, counted from the start of the chunk.
    u64 first;
};

// How many of `length` elements are left after `skipped`, but at most `most`.
INLINE u64 remaining(u64 length, u64 skipped, u64 most) { return min(length > skipped ? length - skipped : 0, most); }

INLINE char* address_of(const Program& program, Operand operand, const Slice& slice) {
    const Call& call = slice.call;
    if (operand.place != SCRATCH) {
        char* buffer = operand.place == INPUT ? call.input : call.output;
        return buffer + ((operand.index * call.length + slice.first) << call.narrow_shift);
    }
    const Item& item = program.item;
    u64 chunk = u64(slice.cursor.segment % item.in_flight) * item.cells + operand.index;
    u64 cell = chunk * call.turns + slice.cursor.turn;
    char* scratch = program.context.scratch + u64(program.channel) * program.context.scratch_bytes;
    return scratch + (cell * call.share << call.scratch_shift);
}

// Memory of this rank that holds what a move sends in `form`, and stays so until the link settles; or null.
INLINE char* lendable(const Program& program, const Slice& slice, Form form) {
    const Move& move = slice.move;
    ROLLED for (u32 at = move.sources == 1 ? 0 : move.sources; at < move.sources + move.destinations; at++) {
        Operand held = program.operand(move, at, slice.cursor);
        if (held.place != LINK && held.may_lend && slice.call.forms[held.kind] == form) {
            return address_of(program, held, slice);
        }
    }
    return nullptr;
}

// Reads the header of the slice that has come. Returns false if it is of another call.
INLINE bool accept(const Program& program, const Slice& slice, Port& port) {
    u32 slot = port.position % SLOTS;
    // This pairs with the fence in the sender's `post`, or with the proxy's store.
    u64 header = load_acquire(&port.heard->headers[slot]);
    if ((header ^ slice.fingerprint) >> FINGERPRINT_SHIFT) {
        const Context& context = program.context;
        raise_fault(context.report, context.state, u64(port.link) << 8 | STRAY, program.record(), slice.fingerprint,
                    header);
        return false;
    }
    port.is_lent = header & LENT;
    if (port.is_lent) port.data = (char*)load_relaxed(&port.heard->addresses[slot]);
    return true;
}

// Works out where operand number `at` is, and takes its link's next slot. Returns false for another call's message.
INLINE bool resolve(const Program& program, const Slice& slice, u32 at, Port& port) {
    const Context& context = program.context;
    const Call& call = slice.call;
    const Operand operand = program.operand(slice.move, at, slice.cursor);
    port = {};
    port.form = call.forms[operand.kind];
    port.shift = port.form == WIDE ? call.wide_shift : call.narrow_shift;
    if (operand.place != LINK) {
        port.data = address_of(program, operand, slice);
        return true;
    }

    const Link& link = program.link(operand.index);
    const u32 channel = program.channel_on(link);
    port.told = &link.told[channel];
    port.heard = &link.heard[channel];
    port.position = link.counts[program.place_on(link)]++;
    port.link = link.id;
    port.is_near = link.traits & NEAR;
    char* slots = link.slots + u64(channel) * link.channel_stride;
    char* lines = slots + link.depth * link.slot_stride;
    port.data = slots + (u32(port.position) & (link.depth - 1)) * link.slot_stride;
    if (context.is_gated) port.data += u64(blockIdx.x) * call.share << port.shift;
    if (uses_lines(link, call)) port.lines = lines_of(lines, context.line_bytes, call.protocol, port.position);
    if (at < slice.move.sources) return accept(program, slice, port);

    if (link.traits & LINES && is_due_for_wipe(port.position)) {
        u64* words = (u64*)lines_of(lines, context.line_bytes, LL, port.position);
        ROLLED for (u32 word = 0; word < context.line_bytes / 8; word += 2) store_pair(words + word, 0, 0);
    }
    if (char* held = operand.may_lend ? lendable(program, slice, port.form) : nullptr) {
        store_relaxed(&port.told->addresses[port.position % SLOTS], u64(held));
        port.is_lent = true;
        port.data = nullptr;
    }
    return true;
}

// Shares the stage out among the ports that use lines, and returns how many elements fit it at a time.
INLINE u32 share_stage(Task& task, const Call& call, u32 operands, u32 lined) {
    u32 most = STAGE_BYTES / LINE_GRAIN / lined * LINE_GRAIN >> call.wide_shift;
    most -= most % (LINE_GRAIN >> call.narrow_shift);
    u32 earlier = 0;
    ROLLED for (u32 first = 0; first < operands; first += WARP) {
        u32 at = first + lane_id();
        bool is_lined = at < operands && task.ports[at].lines;
        u32 votes = __ballot_sync(WHOLE_WARP, is_lined);
        u32 place = earlier + __popc(votes & ((1u << lane_id()) - 1));
        if (is_lined) task.ports[at].data = shared_memory().stage + (place * most << call.wide_shift);
        earlier += __popc(votes);
    }
    return most;
}

// Hands the cursor's slice to the workers. The whole warp calls it. Returns false if a message of another call came.
INLINE bool issue(const Program& program, const Move& move, Cursor cursor, TaskQueue& queue) {
    const Call& call = program.call_of(move);
    u64 start = move.block == NO_BLOCK ? call.total : (move.block + move.block_step * cursor.repeat) * call.length;
    u64 length = remaining(call.total, start, call.length);
    u64 whole_slice = u64(call.channels) * call.share;
    u64 skipped = (u64(cursor.segment) * call.turns + cursor.turn) * whole_slice;
    u32 part = program.part_in(call);
    u64 numbered = program.sequence * 0x9e3779b97f4a7c15 >> FINGERPRINT_SHIFT << FINGERPRINT_SHIFT;
    u64 fingerprint = program.item.call.fingerprint + numbered + (move.call ? call.fingerprint : 0);
    const Slice slice = {move, call, cursor, fingerprint, skipped + u64(part) * call.share};

    Task& task = queue.next();
    const u32 operands = move.sources + move.destinations;
    bool is_stray = false;
    u32 lined = 0;
    ROLLED for (u32 first = 0; first < operands; first += WARP) {
        u32 at = first + lane_id();
        if (at < operands) is_stray |= !resolve(program, slice, at, task.ports[at]);
        lined += __popc(__ballot_sync(WHOLE_WARP, at < operands && task.ports[at].lines));
    }
    if (__any_sync(WHOLE_WARP, is_stray)) return false;
    u32 staged = lined ? share_stage(task, call, operands, lined) : 0;

    if (lane_id() == 0) {
        task.fingerprint = slice.fingerprint;
        task.record = program.record();
        task.scale = program.item.call.scale;
        task.sources = move.sources;
        task.operands = operands;
        task.count = part < call.channels ? remaining(length, slice.first, call.share) : 0;
        task.in_slot = program.context.is_gated ? remaining(length, skipped, whole_slice) : task.count;
        task.staged = staged;
        task.divisor = call.divisor;
        task.data_type = call.data_type;
        task.operation = call.operation;
        task.protocol = call.protocol;
        task.is_end = false;
    }
    __syncwarp();
    // Lines carry their own flags, so their header may go first.
    ROLLED for (u32 at = move.sources + lane_id(); lined && at < operands; at += WARP) {
        if (task.ports[at].lines) post_header(task, task.ports[at]);
    }
    queue.submit();
    return true;
}
