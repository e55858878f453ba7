// The first stage of a block: the warp that, again and again, issues a slice of any op queue that has all it needs.
//
// It never commits to waiting for one peer, so whatever completes in the verifier's model completes here. A slice
// counts as done once it is issued, since the workers take slices in order.
#pragma once
#include "issue.cuh"

enum Outcome { DONE, BLOCKED, FAILED };

constexpr u32 NOBODY = ~0u;
// The scheduler reads the abort flag, and says whom it waits for, once in so many polls.
constexpr u32 POLLS_A_REPORT = 64;

// Puts an op queue at `cursor`, or past it: over the end of a segment, and over messages that do not use this block.
INLINE void seek(const Program& program, u32 op_queue, Cursor cursor) {
    const u32 segments = program.item.segments;
    while (cursor.segment < segments) {
        if (cursor.entry == program.op_queue(op_queue).move_count) {
            cursor.segment++;
            cursor.entry = 0;
        } else if (program.has_part_in(program.call_of(program.move(op_queue, cursor)))) {
            break;
        } else {
            cursor.entry++;
        }
    }
    program.progress.op_queues[op_queue] = cursor;
    if (cursor.segment == segments) atomicSub(&program.progress.open, 1);
}

INLINE void advance(const Program& program, u32 op_queue, const Move& move, Cursor cursor) {
    const u32 turns = program.call_of(move).turns;
    // Settling covers all turns at once.
    const u32 covered = move.settles ? turns : 1;
    program.progress.lanes[move.lane] += covered;
    cursor.done += covered;
    cursor.turn += covered;
    if (cursor.turn == turns) {
        cursor.turn = 0;
        cursor.repeat++;
    }
    if (cursor.repeat == move.repeats) {
        cursor.repeat = 0;
        cursor.entry++;
    }
    seek(program, op_queue, cursor);
}

INLINE bool is_met(const Program& program, Need need, u32 turns, Cursor cursor) {
    const Progress& progress = program.progress;
    u32 done = need.counter < MAX_LANES ? progress.lanes[need.counter]
                                        : progress.op_queues[need.counter - MAX_LANES].done;
    u32 moves = cursor.segment * need.per_segment + need.moves + need.step * cursor.repeat;
    return i32(done - (moves * turns + (need.trails ? cursor.turn + 1 : 0))) >= 0;
}

// Zero if operand number `at` is ready. Otherwise its link's id plus one, and the arrivals or credits that it needs.
INLINE u64 lack_of(const Program& program, const Move& move, u32 at, Cursor cursor) {
    const Operand operand = program.operand(move, at, cursor);
    if (operand.place != LINK) return 0;
    const Call& call = program.call_of(move);
    const Link& link = program.link(operand.index);
    const Signals& heard = link.heard[program.channel_on(link)];
    const u64 position = link.counts[program.place_on(link)];
    const u64 wait = u64(link.id + 1) << NEED_BITS;
    if (at >= move.sources) {
        u64 slack = move.settles ? 0 : (uses_lines(link, call) ? SLOTS : link.depth) - 1;
        return load_relaxed(&heard.credit) + slack >= position ? 0 : wait | (position - slack);
    }
    if (link.traits & PROXIED && program.speaks()) {
        // The proxy asks the network only for slices that are sure to come.
        u64 moves = (operand.step ? 1 : move.repeats - cursor.repeat) + (cursor.segment + 1 < program.item.segments);
        store_relaxed(&link.told[program.channel_on(link)].wanted, position + moves * call.turns - cursor.turn);
    }
    return (load_relaxed(&heard.headers[position % SLOTS]) & STAMP_MASK) == stamp(position) ? 0 : wait | (position + 1);
}

// Polls all op queues, and returns the ready one that has done least, or `NOBODY`. With `reports`, it tells the host
// what each lacks. The warp divides into teams, each of which shares out the conditions of one op queue at a time.
INLINE u32 pick_op_queue(const Program& program, bool reports) {
    const u32 op_queues = program.item.op_queues;
    const u32 team_shift = op_queues >= WARP ? 0 : __clz(op_queues - 1) - 27;
    const u32 team_size = 1 << team_shift;
    const u32 member = lane_id() & (team_size - 1);
    const u32 team = WHOLE_WARP >> (WARP - team_size) << (lane_id() - member);
    u32 best = NOBODY;
    ROLLED for (u32 first = 0; first < op_queues; first += WARP >> team_shift) {
        const u32 op_queue = first + (lane_id() >> team_shift);
        const Cursor cursor = program.progress.op_queues[min(op_queue, op_queues - 1)];
        const bool is_open = op_queue < op_queues && cursor.segment < program.item.segments;
        const Move* move = is_open ? &program.move(op_queue, cursor) : nullptr;
        bool is_held = !is_open;
        ROLLED for (u32 at = member; !is_held && at < move->need_count; at += team_size) {
            is_held = !is_met(program, program.at<Need>(move->needs)[at], program.call_of(*move).turns, cursor);
        }
        is_held = __ballot_sync(WHOLE_WARP, is_held) & team;
        u64 lack = 0;
        ROLLED for (u32 at = member; !is_held && !lack && at < move->sources + move->destinations; at += team_size) {
            lack = lack_of(program, *move, at, cursor);
        }
        const u32 lacking = __ballot_sync(WHOLE_WARP, lack != 0) & team;
        if (reports && op_queue < op_queues && lane_id() == __ffs(lacking ? lacking : team) - 1) {
            store_relaxed(&program.context.report->waits[op_queue], lack);
        }
        if (!is_held && !lacking) best = min(best, min(cursor.done, 1u << 20) * MAX_OP_QUEUES + op_queue);
    }
    UNROLLED for (u32 distance = 1; distance < WARP; distance *= 2) {
        best = min(best, __shfl_xor_sync(WHOLE_WARP, best, distance));
    }
    return best == NOBODY ? NOBODY : best % MAX_OP_QUEUES;
}

// What the scheduler keeps through a whole launch.
struct Scheduler {
    TaskQueue queue;
    u32 polls;
    u32 moves;
    u32 beats;
};

// A `token` of zero says that the wait is over.
INLINE void report_stall(const Program& program, u64 token, u32 beats) {
    if (lane_id() != 0 || !program.speaks()) return;
    Stall& stall = program.context.report->stalls[program.channel];
    store_relaxed(&stall.record, program.record());
    store_relaxed(&stall.op_queues, program.item.op_queues);
    store_relaxed(&stall.token, token);
    store_relaxed(&stall.beats, beats);
}

INLINE Outcome run_item(const Program& program, Scheduler& scheduler) {
    const Context& context = program.context;
    u32 idle = 0;
    bool has_reported = false;
    while (program.progress.open > 0) {
        if (++scheduler.polls % POLLS_A_REPORT == 0 && __any_sync(WHOLE_WARP, load_relaxed(&context.report->abort))) {
            return FAILED;
        }
        // What a gated kernel hears does not change while it runs, so its second poll is only to report.
        const bool reports = context.is_gated ? idle == 1 : idle % POLLS_A_REPORT == POLLS_A_REPORT - 1;
        const u32 op_queue = pick_op_queue(program, reports && program.speaks());
        if (op_queue == NOBODY) {
            idle++;
            if (!reports) continue;
            report_stall(program, (context.state->runs + 1) << 32 | scheduler.moves, ++scheduler.beats);
            if (context.is_gated) return BLOCKED;
            has_reported = true;
            continue;
        }
        if (has_reported) report_stall(program, 0, scheduler.beats);
        has_reported = false;
        idle = 0;
        scheduler.moves++;

        const Cursor cursor = program.progress.op_queues[op_queue];
        const Move& move = program.move(op_queue, cursor);
        if (!move.settles && !issue(program, move, cursor, scheduler.queue)) return FAILED;
        __syncwarp();
        if (lane_id() == 0) advance(program, op_queue, move, cursor);
        __syncwarp();
    }
    return DONE;
}
