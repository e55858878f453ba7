// The scheduler's view of the work item that its block is running.
#pragma once
#include "task.cuh"

// `channel - first`, counted round `channels` channels.
INLINE u32 channels_after(u32 channel, u32 first, u32 channels) {
    return channel >= first ? channel - first : channel + channels - first;
}

struct Program {
    const Context& context;
    const Item& item;
    Progress& progress;
    const char* words;
    // The number of this collective among the communicator's, or zero for sends and receives.
    u64 sequence;
    // Which of the communicator's channels the block is.
    u32 channel;

    template <class T> INLINE const T* at(u32 offset) const { return (const T*)(words + offset); }
    INLINE const OpQueue& op_queue(u32 index) const { return at<OpQueue>(0)[index]; }
    INLINE const Link& link(u32 index) const { return at<Link>(item.op_queues * sizeof(OpQueue))[index]; }
    INLINE const Move& move(u32 index, Cursor cursor) const { return at<Move>(op_queue(index).moves)[cursor.entry]; }
    INLINE const Call& call_of(const Move& move) const { return move.call ? *at<Call>(move.call) : item.call; }
    INLINE u64 record() const { return sequence << NAME_BITS | item.name; }

    // Operand number `index`, as it is in the cursor's repeat of the move.
    INLINE Operand operand(const Move& move, u32 index, Cursor cursor) const {
        Operand operand = at<Operand>(move.operands)[index];
        operand.index += operand.step * cursor.repeat;
        return operand;
    }

    // Which share of each slice the block has, if it has one.
    // All moves of a collective start at the item's channel, even if they have calls of their own.
    INLINE u32 part_in(const Call& call) const {
        return channels_after(channel, (sequence ? item.call : call).first_channel, context.channels);
    }
    INLINE bool has_part_in(const Call& call) const { return context.is_gated || part_in(call) < call.channels; }

    // The number by which a link knows the block.
    INLINE u32 place_on(const Link& link) const {
        return channels_after(channel, link.first_channel, context.channels);
    }
    // Which of a link's signals and slots it uses. Gated blocks share one set, and the first speaks for them.
    INLINE u32 channel_on(const Link& link) const { return context.is_gated ? 0 : place_on(link); }
    INLINE bool speaks() const { return !context.is_gated || blockIdx.x == 0; }
};

INLINE bool uses_lines(const Link& link, const Call& call) { return call.protocol != SIMPLE && link.traits & LINES; }
