// Performs one slice of one move, once nothing that it needs is missing.
#pragma once
#include "block.cuh"

INLINE void raise_fault(Report& report, u64 fault) {
    store_relaxed(&report.fault, fault);
    fence(false);
    store_relaxed(&report.abort, 1);
    fence(false);
}

INLINE void report_fault(const Block& block, Fault fault, const Link& link, u64 expected, u64 found) {
    Report& report = *block.context.report;
    if (atomicAdd(&block.context.state->faulted, 1) != 0) return;
    store_relaxed(&report.fault_record, block.record());
    store_relaxed(&report.fault_headers[0], expected);
    store_relaxed(&report.fault_headers[1], found);
    fence(false);
    raise_fault(report, u64(link.id) << 8 | fault);
}

// A block's part of a slice.
struct Part {
    // Counted from the start of the chunk.
    u64 first;
    u32 count;
    // The elements that a slot holds: those of all blocks, if they share it.
    u32 in_slot;
};

INLINE u32 clamped(u64 length, u64 skipped, u64 most) {
    u64 left = length > skipped ? length - skipped : 0;
    return left < most ? left : most;
}

INLINE Part part_of(const Block& block, const Move& move, const Call& call, Cursor cursor) {
    u64 start = move.block == NO_BLOCK ? call.total : move.block * call.length;
    u64 left = call.total > start ? call.total - start : 0, length = left < call.length ? left : call.length;
    u64 slice = u64(call.channels) * call.share, skipped = (u64(cursor.tile) * call.turns + cursor.turn) * slice;
    u64 first = skipped + u64(blockIdx.x) * call.share;
    u32 count = blockIdx.x < call.channels ? clamped(length, first, call.share) : 0;
    return {first, count, block.context.is_gated ? clamped(length, skipped, slice) : count};
}

INLINE char* address_of(const Block& block, Operand operand, const Call& call, Cursor cursor, Part part) {
    const Item& item = block.shared.item;
    if (operand.place != SCRATCH) {
        char* buffer = operand.place == INPUT ? call.input : call.output;
        return buffer + ((operand.index * call.length + part.first) << call.narrow_shift);
    }
    u64 cell = (u64(cursor.tile % item.in_flight) * item.cells + operand.index) * call.turns + cursor.turn;
    return block.context.scratch + u64(blockIdx.x) * block.context.scratch_bytes + (cell * call.share << call.wide_shift);
}

// Memory of this rank that holds what a move sends in `form`, and stays so until the link settles.
INLINE const Operand* lendable(const Move& move, const Operand* operands, const Call& call, Form form) {
    ROLLED for (u32 at = move.sources == 1 ? 0 : move.sources; at < move.sources + move.destinations; at++) {
        const Operand& it = operands[at];
        if (it.place != LINK && it.may_lend && call.forms[it.kind] == form) return &it;
    }
    return nullptr;
}

INLINE u64 fingerprint_of(const Block& block, const Call& call) {
    return call.fingerprint + (block.sequence * 0x9e3779b97f4a7c15 >> FINGERPRINT_SHIFT << FINGERPRINT_SHIFT);
}

INLINE u64 header_of(const Block& block, const Call& call, const Port& port, Part part) {
    u64 grains = ((u64(part.in_slot) << shift_of(call, port.form)) + LENGTH_GRAIN - 1) / LENGTH_GRAIN;
    return fingerprint_of(block, call) | grains << LENGTH_SHIFT | (port.is_lent ? LENT : 0) | stamp(port.position);
}

// Works out where operand number `at` is, and takes its link's next slot. Returns false for another call's message.
INLINE bool resolve(const Block& block, const Move& move, const Call& call, Cursor cursor, Part part, u32 at) {
    const Operand* operands = block.at<Operand>(move.operands);
    Operand operand = operands[at];
    Port& port = block.shared.ports[at];
    port = {nullptr, 0, call.forms[operand.kind], false, false};
    if (operand.place != LINK) {
        port.data = address_of(block, operand, call, cursor, part);
        return true;
    }
    const Link& link = *block.at<Link>(operand.index);
    u64 position = port.position = link.counts[blockIdx.x]++;
    u32 slot = position % SLOTS, slot_bytes = block.context.slot_bytes;
    char* slots = link.slots + u64(block.channel()) * link.channel_stride;
    port.is_lined = call.protocol != SIMPLE && link.traits & LINES;
    port.data = port.is_lined ? lines_of(slots, slot_bytes, call.protocol, position) : slots + u64(slot) * link.slot_stride;
    if (block.context.is_gated) port.data += u64(blockIdx.x) * call.share << shift_of(call, port.form);

    if (at < move.sources) {
        const Signals& heard = link.heard[block.channel()];
        u64 header = load_relaxed(&heard.headers[slot]), address = load_relaxed(&heard.addresses[slot]);
        if ((header ^ fingerprint_of(block, call)) >> FINGERPRINT_SHIFT) {
            report_fault(block, STRAY, link, fingerprint_of(block, call), header);
            return false;
        }
        port.is_lent = header & LENT;
        if (port.is_lent) port.data = (char*)address;
        return true;
    }
    if (link.traits & LINES && is_due_for_wipe(position)) {
        u64* lines = (u64*)lines_of(slots, slot_bytes, LL, position);
        ROLLED for (u32 word = 0; word < slot_bytes / 8 / 8; word += 2) store_pair(lines + word, 0, 0);
    }
    if (const Operand* held = operand.may_lend ? lendable(move, operands, call, port.form) : nullptr) {
        store_relaxed(&link.told[block.channel()].addresses[slot], u64(address_of(block, *held, call, cursor, part)));
        port.is_lent = true;
        port.data = nullptr;
    }
    return true;
}

// Has the warps take turns at the cells of the lined operands from `begin` to `end`.
template <class Action>
INLINE bool each_cell(const Block& block, const Call& call, u32 begin, u32 end, u32 done, u32 count, Action action) {
    u32 turn = threadIdx.x / WARP;
    ROLLED for (u32 at = begin; at < end; at++) {
        const Port& port = block.shared.ports[at];
        if (!port.is_lined) continue;
        u32 shift = shift_of(call, port.form), cells = cells_of(call.protocol, count << shift);
        u32 turns = (cells + WARP - 1) / WARP;
        for (; turn < turns; turn += WARPS) {
            u32 cell = turn * WARP + threadIdx.x % WARP;
            if (!action(cell_at(call.protocol, port.data, block.shared.data[at], done << shift, cells, cell), port)) {
                return false;
            }
        }
        turn -= turns;
    }
    return true;
}

// Moves the data. Returns false if the communicator was aborted meanwhile.
INLINE bool transfer(const Block& block, const Move& move, const Call& call, u32 count) {
    Shared& shared = block.shared;
    u32 operands = move.sources + move.destinations, lined = 0;
    if (call.protocol != SIMPLE) {
        ROLLED for (u32 at = 0; at < operands; at++) lined += shared.ports[at].is_lined;
    }
    // Lines pass through the stage, as much at a time as fits.
    u32 most = lined ? (STAGE_BYTES / LINE_GRAIN / lined) * LINE_GRAIN >> call.wide_shift : count;
    if (lined) most -= most % (LINE_GRAIN >> call.narrow_shift);
    for (u32 done = 0; done < count; done += most) {
        Piece piece = {shared.data, shared.ports, move.sources, operands, clamped(count, done, most)};
        if (done > 0) __syncthreads();
        ROLLED for (u32 at = threadIdx.x; at < operands; at += THREADS) {
            const Port& port = shared.ports[at];
            u32 earlier = 0;
            ROLLED for (u32 other = 0; port.is_lined && other < at; other++) earlier += shared.ports[other].is_lined;
            char* plain = port.data ? port.data + (u64(done) << shift_of(call, port.form)) : nullptr;
            shared.data[at] = port.is_lined ? (char*)shared.stage + (earlier * most << call.wide_shift) : plain;
        }
        __syncthreads();
        if (lined) {
            bool has_all = each_cell(block, call, 0, move.sources, done, piece.count, [&](Cell cell, const Port& port) {
                return unpack(call.protocol, cell, port.position, &block.context.report->abort);
            });
            if (__syncthreads_or(!has_all)) return false;
        }
        fold(piece, call);
        if (lined) {
            __syncthreads();
            each_cell(block, call, move.sources, operands, done, piece.count, [&](Cell cell, const Port& port) {
                return pack(call.protocol, cell, port.position), true;
            });
        }
    }
    return true;
}

// Returns false, in all threads, if the block must leave.
INLINE bool perform(const Block& block, const Move& move, const Call& call, Cursor cursor) {
    const Operand* operands = block.at<Operand>(move.operands);
    const Port* ports = block.shared.ports;
    Part part = part_of(block, move, call, cursor);
    u32 count = move.sources + move.destinations;
    auto each_link = [&](auto action) {
        // The last warp does this, while the first goes on to look for the next move.
        ROLLED for (u32 at = THREADS - 1 - threadIdx.x; at < count; at += THREADS) {
            if (operands[at].place == LINK) action(*block.at<Link>(operands[at].index), ports[at], at < move.sources);
        }
    };

    bool is_stray = false;
    ROLLED for (u32 at = THREADS - 1 - threadIdx.x; at < count; at += THREADS) {
        is_stray |= !resolve(block, move, call, cursor, part, at);
    }
    if (__syncthreads_or(is_stray)) return false;
    // Lines vouch for themselves, so their header may go first.
    each_link([&](const Link& link, const Port& port, bool is_source) {
        if (is_source || !port.is_lined) return;
        store_relaxed(&link.told[block.channel()].headers[port.position % SLOTS], header_of(block, call, port, part));
    });
    if (!transfer(block, move, call, part.count)) return false;

    bool borrows = false, is_revoked = false;
    each_link([&](const Link&, const Port& port, bool is_source) { borrows |= is_source && port.is_lent; });
    if (__syncthreads_or(borrows)) {
        // A lender that has left may have had its buffer changed while it was read.
        each_link([&](const Link& link, const Port& port, bool is_source) {
            if (!is_source || !port.is_lent || !load_relaxed(&link.heard[block.channel()].revoked)) return;
            report_fault(block, REVOKED, link, 0, 0);
            is_revoked = true;
        });
        if (__syncthreads_or(is_revoked)) return false;
    }
    if (!block.speaks()) return true;
    each_link([&](const Link& link, const Port& port, bool is_source) {
        Signals& told = link.told[block.channel()];
        if (is_source) {
            store_relaxed(&told.credit, port.position + 1);
        } else if (!port.is_lined) {
            if (!block.context.is_gated) fence(link.traits & NEAR);
            store_relaxed(&told.headers[port.position % SLOTS], header_of(block, call, port, part));
        }
    });
    return true;
}
