// One thread block's view of the work item that it is running.
#pragma once
#include "fold.cuh"
#include "lines.cuh"

constexpr u32 STAGE_BYTES = 32 * 4 * LINE_GRAIN;
constexpr u32 PROGRAM_WORDS = 640;

struct Shared {
    Vector stage[STAGE_BYTES / 16];
    // A copy of the item's program, unless that is too long.
    u64 program[PROGRAM_WORDS];
    Item item;
    // Unless the kernel is gated.
    Progress progress;
    Port ports[MAX_OPERANDS];
    char* data[MAX_OPERANDS];
    // The least key among the strands that can move. Three take turns, so that resetting one needs no barrier.
    u32 picks[3];
    u32 ticket;
};

struct Block {
    const Context& context;
    Shared& shared;
    Progress& progress;
    const char* program;
    // The number of this collective among the communicator's, or zero for sends and receives.
    u64 sequence;

    template <class T> INLINE const T* at(u32 offset) const { return (const T*)(program + offset); }
    INLINE const Strand& strand(u32 index) const { return at<Strand>(0)[index]; }
    INLINE const Call& call_of(const Move& move) const { return move.call ? *at<Call>(move.call) : shared.item.call; }
    INLINE u64 record() const { return sequence << NAME_BITS | shared.item.name; }

    // Gated blocks all take the same steps over the same links, and the first speaks for them.
    INLINE u32 channel() const { return context.is_gated ? 0 : blockIdx.x; }
    INLINE bool speaks() const { return !context.is_gated || blockIdx.x == 0; }
    INLINE bool has_part_in(const Call& call) const { return channel() < call.channels; }
};

// What the header of the slice at `position` ends in. It is never zero, and differs from the slot's last.
INLINE u64 stamp(u64 position) { return position / SLOTS % 3 + 1; }
