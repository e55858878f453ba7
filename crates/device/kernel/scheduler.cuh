// Runs a work item: again and again, the block performs a move of any strand that has all it needs.
//
// A block never commits to waiting for one peer, so whatever completes in the verifier's model completes here.
#pragma once
#include "move.cuh"

enum Outcome { DONE, BLOCKED, ABORTED };

// Keys, of which the least wins.
constexpr u32 LEAVE = 0, NOBODY = ~0u;
// A block reads the abort flag, and says whom it waits for, once in so many looks.
constexpr u32 PATIENCE = 64;

INLINE const Move& move_at(const Block& block, u32 strand, Cursor cursor) {
    return block.at<Move>(block.strand(strand).moves)[cursor.move];
}

// Steps over the end of a tile, and over the messages that are too short to need this block.
INLINE void seek(const Block& block, u32 strand, Cursor cursor) {
    u32 tiles = block.shared.item.tiles;
    while (cursor.tile < tiles) {
        if (cursor.move == block.strand(strand).move_count) {
            cursor.tile++, cursor.move = 0;
        } else if (block.has_part_in(block.call_of(move_at(block, strand, cursor)))) {
            break;
        } else {
            cursor.move++;
        }
    }
    block.progress.strands[strand] = cursor;
    if (cursor.tile == tiles) atomicAdd(&block.progress.open, ~0u);
}

INLINE void advance(const Block& block, u32 strand, const Move& move, const Call& call, Cursor cursor) {
    // Settling covers all turns at once.
    u32 turns = move.settles ? call.turns : 1;
    block.progress.lanes[move.lane] += turns;
    cursor.done += turns, cursor.turn += turns;
    if (cursor.turn == call.turns) cursor.turn = 0, cursor.move++;
    seek(block, strand, cursor);
}

INLINE bool is_met(const Block& block, Need need, const Call& call, Cursor cursor) {
    const Progress& progress = block.progress;
    u32 done = need.counter < MAX_LANES ? progress.lanes[need.counter] : progress.strands[need.counter - MAX_LANES].done;
    u32 wanted = (cursor.tile * need.per_tile + need.moves) * call.turns + (need.trails ? cursor.turn + 1 : 0);
    return i32(done - wanted) >= 0;
}

// Zero if the link is ready. Otherwise its id plus one, and the count of arrivals or credits that would make it so.
INLINE u64 lack_of(const Block& block, const Link& link, const Move& move, bool is_source, Cursor cursor) {
    const Signals& heard = link.heard[block.channel()];
    u64 position = link.counts[blockIdx.x], wait = u64(link.id + 1) << NEED_BITS;
    if (!is_source) {
        u64 slack = move.settles ? 0 : SLOTS - 1;
        return load_acquire(&heard.credit) + slack >= position ? 0 : wait | (position - slack);
    }
    if (link.traits & CARRIED && block.speaks()) {
        // The monitor asks the network only for slices that are sure to come.
        u32 turns = block.call_of(move).turns, later = cursor.tile + 1 < block.shared.item.tiles ? turns : 0;
        store_relaxed(&link.told[block.channel()].wanted, position + turns - cursor.turn + later);
    }
    return (load_acquire(&heard.headers[position % SLOTS]) & STAMP_MASK) == stamp(position) ? 0 : wait | (position + 1);
}

// Whether a strand can move. A whole warp calls it, and its threads share out the conditions.
INLINE bool is_ready(const Block& block, u32 strand, bool reports) {
    Cursor cursor = block.progress.strands[strand];
    u32 lane = threadIdx.x % WARP;
    u64 lack = 0;
    bool is_held = cursor.tile == block.shared.item.tiles;
    if (!is_held) {
        const Move& move = move_at(block, strand, cursor);
        ROLLED for (u32 at = lane; at < move.need_count; at += WARP) {
            is_held |= !is_met(block, block.at<Need>(move.needs)[at], block.call_of(move), cursor);
        }
        is_held = __ballot_sync(WHOLE_WARP, is_held);
        ROLLED for (u32 at = lane; !is_held && !lack && at < move.sources + move.destinations; at += WARP) {
            Operand operand = block.at<Operand>(move.operands)[at];
            if (operand.place == LINK) lack = lack_of(block, *block.at<Link>(operand.index), move, at < move.sources, cursor);
        }
    }
    u32 lacking = __ballot_sync(WHOLE_WARP, lack != 0);
    if (reports && lane == (lacking ? __ffs(lacking) - 1 : 0)) store_relaxed(&block.context.report->waits[strand], lack);
    return !is_held && !lacking;
}

INLINE void report_stall(const Block& block, u64 token, u32 beats) {
    Stall& stall = block.context.report->stalls[block.channel()];
    store_relaxed(&stall.record, block.record());
    store_relaxed(&stall.strands, block.shared.item.strands);
    store_relaxed(&stall.token, token);
    store_relaxed(&stall.beats, beats);
}

// What a block counts through a whole launch.
struct Tally {
    u32 looks;
    u32 moves;
    u32 beats;
};

// All threads return the same.
INLINE Outcome run_item(const Block& block, Tally& tally) {
    Shared& shared = block.shared;
    const u32 strands = shared.item.strands;
    const bool is_gated = block.context.is_gated, leads = threadIdx.x == 0;
    for (u32 idle = 0;;) {
        if (idle == 0 && block.progress.open == 0) return DONE;
        // What a gated kernel hears does not change while it runs, so its second look is only to report.
        bool reports = is_gated ? idle == 1 : idle % PATIENCE == PATIENCE - 1;
        u32 looks = tally.looks = (tally.looks + 1) % (3 * PATIENCE);
        u32* pick = &shared.picks[looks % 3];
        if (leads) shared.picks[(looks + 1) % 3] = NOBODY;
        if (threadIdx.x == THREADS - 1 && looks % PATIENCE == 0 && load_relaxed(&block.context.report->abort)) {
            atomicMin(pick, LEAVE);
        }
        ROLLED for (u32 strand = threadIdx.x / WARP; strand < strands; strand += WARPS) {
            if (!is_ready(block, strand, reports && block.speaks())) continue;
            // The strand that has done least goes first.
            u32 done = block.progress.strands[strand].done;
            if (threadIdx.x % WARP == 0) atomicMin(pick, (done < 1u << 20 ? done + 1 : 1u << 20) * MAX_STRANDS + strand);
            break;
        }
        __syncthreads();
        u32 key = *pick;
        if (key == LEAVE) return ABORTED;
        if (key == NOBODY) {
            if (reports && leads && block.speaks()) {
                report_stall(block, (block.context.state->runs + 1) << 32 | tally.moves, ++tally.beats);
            }
            if (reports && is_gated) return BLOCKED;
            idle = idle < 2 * PATIENCE ? idle + 1 : PATIENCE + 1;
            if (leads) relax();
            continue;
        }
        if (idle >= PATIENCE && leads) report_stall(block, 0, tally.beats);
        idle = 0, tally.moves++;

        u32 strand = key % MAX_STRANDS;
        Cursor cursor = block.progress.strands[strand];
        const Move& move = move_at(block, strand, cursor);
        const Call& call = block.call_of(move);
        __syncthreads();
        if (leads) advance(block, strand, move, call, cursor);
        if (move.settles) {
            __syncthreads();
        } else if (!perform(block, move, call, cursor)) {
            return ABORTED;
        }
    }
}
