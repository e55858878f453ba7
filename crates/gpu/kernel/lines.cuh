// The two protocols whose data carries its own flags, so that a sender needs no fence.
//
// An LL line is two words, each of 4 bytes of data and a 4-byte flag. An LL128 line is 15 words of data and a flag.
#pragma once
#include "task.cuh"

// LL flags repeat after 2^31 positions, so slots are wiped twice as often, lest an old line look fresh. A link starts
// just short of a wipe, which makes every program exercise it.
constexpr u64 FLAG_PERIOD = 1ull << 31;
constexpr u64 FLAG_LEAD = FLAG_PERIOD - 8 * SLOTS;

INLINE u64 short_flag(u64 position) { return ((position + FLAG_LEAD) | FLAG_PERIOD) << 32; }
INLINE bool is_due_for_wipe(u64 position) { return (position + FLAG_LEAD) % (FLAG_PERIOD / 2) < SLOTS; }

// Where the lines of a slice are. From `start` on come LL128's slots, of twice `line_bytes` each, and then LL's.
INLINE char* lines_of(char* start, u32 line_bytes, Protocol protocol, u64 position) {
    u32 slot = position % SLOTS;
    return start + (protocol == LL128 ? slot * 2 : SLOTS * 2 + slot) * line_bytes;
}

// One thread's 16 bytes of the lines.
struct Cell {
    u64* wire;
    u64* stage;
    bool is_used;
    // The second word is LL128's flag.
    bool ends_line;
};

// The cells that `bytes` of data take.
INLINE u32 cells_of(Protocol protocol, u32 bytes) { return protocol == LL ? (bytes + 7) / 8 : (bytes + 119) / 120 * 8; }

// Cell number `at`, of the data that is staged for `port` and starts `skipped` bytes into the slice.
INLINE Cell cell_at(Protocol protocol, const Port& port, u32 skipped, u32 cells, u32 at) {
    u32 word = protocol == LL ? at : at / 8 * 15 + at % 8 * 2;
    return {(u64*)port.lines + 2 * (cells_of(protocol, skipped) + at), (u64*)port.data + word, at < cells, at % 8 == 7};
}

// Called by whole warps.
INLINE void pack(Protocol protocol, Cell cell, u64 position) {
    u64 low = cell.is_used ? cell.stage[0] : 0;
    u64 high;
    if (protocol == LL128) {
        high = cell.is_used && !cell.ends_line ? cell.stage[1] : position + 1;
    } else {
        high = low >> 32 | short_flag(position);
        low = u32(low) | short_flag(position);
    }
    // The 128 bytes of eight neighbouring threads are seen whole only if one instruction stores them.
    __syncwarp();
    if (cell.is_used) store_pair(cell.wire, low, high);
}

// Called by whole warps. Waits for the lines, and returns false if the communicator was aborted first.
INLINE bool unpack(Protocol protocol, Cell cell, u64 position, const u64* abort) {
    u64 low = 0;
    u64 high = 0;
    for (u32 tries = 1;; tries++) {
        __syncwarp();
        if (cell.is_used) load_pair(cell.wire, low, high);
        bool is_late = protocol == LL128 ? cell.ends_line && high != position + 1
                                         : ((low ^ short_flag(position)) | (high ^ short_flag(position))) >> 32;
        if (!__any_sync(WHOLE_WARP, cell.is_used && is_late)) break;
        if (tries % 256 == 0 && __any_sync(WHOLE_WARP, load_relaxed(abort) != 0)) return false;
    }
    if (cell.is_used) {
        cell.stage[0] = protocol == LL ? u32(low) | high << 32 : low;
        if (protocol == LL128 && !cell.ends_line) cell.stage[1] = high;
    }
    return true;
}
