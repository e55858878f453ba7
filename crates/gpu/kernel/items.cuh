// How the scheduler goes through the work items of a launch.
#pragma once
#include "scheduler.cuh"

// All loads of a turn are in flight together, since they may cross to the host.
INLINE void copy_words(u64* to, const u64* from, u32 count) {
    constexpr u32 DEPTH = 8;
    ROLLED for (u32 first = lane_id(); first < count; first += DEPTH * WARP) {
        u64 words[DEPTH];
        UNROLLED for (u32 at = 0; at < DEPTH; at++) words[at] = first + at * WARP < count ? from[first + at * WARP] : 0;
        UNROLLED for (u32 at = 0; at < DEPTH; at++) {
            if (first + at * WARP < count) to[first + at * WARP] = words[at];
        }
    }
}

INLINE const Item& item_of(const Launch& launch, u32 index) {
    return index == 0 ? launch.first : launch.rest[index - 1];
}

// The channel at which the collective with this number starts. Successive ones start at successive channels, so that
// the short calls of a group run side by side.
INLINE u32 first_channel_of(const Context& context, u64 sequence) {
    return context.rotates ? u32(sequence) % context.channels : 0;
}

// A bit for each of the next items, from number `first` on, in which `channel` may have a part.
INLINE u32 items_for(const Launch& launch, u32 first, u32 channel, u64 earlier_calls) {
    const Context& context = launch.context;
    const u32 index = first + lane_id();
    // Collectives come first, so an item's index gives its number.
    bool has_part = index < launch.items;
    if (index < launch.collectives && !context.is_gated) {
        u32 start = first_channel_of(context, earlier_calls + index + 1);
        has_part = channels_after(channel, start, context.channels) < item_of(launch, index).call.channels;
    }
    return __ballot_sync(WHOLE_WARP, has_part);
}

// Tells the readers of this block's lent buffers not to trust them.
INLINE void revoke(const Program& program) {
    ROLLED for (u32 index = lane_id(); index < program.item.links; index += WARP) {
        const Link& link = program.link(index);
        if (link.traits & NEAR) store_relaxed(&link.told[program.channel_on(link)].revoked, 1);
    }
}

// Puts all op queues at their starts.
INLINE void begin_item(const Program& program, u32 index) {
    Progress& progress = program.progress;
    if (lane_id() == 0) {
        progress.item = index;
        progress.open = program.item.op_queues;
        for (u32& lane : progress.lanes) lane = 0;
        if (program.sequence && program.part_in(program.item.call) == 0) {
            store_relaxed(&program.context.report->history[program.sequence % HISTORY], program.record());
        }
    }
    __syncwarp();
    ROLLED for (u32 op_queue = lane_id(); op_queue < program.item.op_queues; op_queue += WARP) {
        seek(program, op_queue, {});
    }
    __syncwarp();
}

INLINE Outcome run_items(const Launch& launch, Scheduler& scheduler) {
    const Context& context = launch.context;
    Shared& shared = shared_memory();
    Item& item = shared.item;
    Progress& progress = context.is_gated ? context.saved[blockIdx.x] : shared.progress;
    // This crosses to the host, so it is asked for now and looked at late.
    const u64 abort = load_relaxed(&context.report->abort);
    const u64 earlier_calls = context.state->sequence;
    const u64 earlier_fingerprints = context.state->fingerprints;
    const u32 start = launch.collectives ? first_channel_of(context, earlier_calls + 1) : launch.first_channel;
    const u32 channel = (start + blockIdx.x) % context.channels;

    bool resumes = launch.resumes;
    ROLLED for (u32 first = resumes ? progress.item : 0; first < launch.items; first += WARP) {
        ROLLED for (u32 own = items_for(launch, first, channel, earlier_calls); own; own &= own - 1) {
            const u32 index = first + __ffs(own) - 1;
            copy_words((u64*)&item, (const u64*)&item_of(launch, index), sizeof(Item) / 8);
            __syncwarp();
            const u64 sequence = index < launch.collectives ? earlier_calls + index + 1 : 0;
            if (lane_id() == 0) item.call.first_channel = first_channel_of(context, sequence);
            if (lane_id() == 0 && sequence) item.call.fingerprint += earlier_fingerprints;
            if (item.call.scale_at && lane_id() < 1u << item.call.narrow_shift) {
                ((char*)&item.call.scale)[lane_id()] = item.call.scale_at[lane_id()];
            }
            const bool is_staged = item.program_words <= STAGED_PROGRAM_WORDS;
            if (is_staged) copy_words(shared.program, item.program, item.program_words);
            __syncwarp();

            const char* words = (const char*)(is_staged ? shared.program : item.program);
            const Program program = {context, item, progress, words, sequence, channel};
            if (!resumes) begin_item(program, index);
            resumes = false;
            const Outcome outcome = __any_sync(WHOLE_WARP, abort) ? FAILED : run_item(program, scheduler);
            if (outcome == FAILED) revoke(program);
            if (outcome != DONE) return outcome;
            __syncwarp();
        }
    }
    return DONE;
}
