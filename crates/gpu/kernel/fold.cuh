// Copies and reduces plain memory with all of a block's workers. Nothing here knows of links.
#pragma once
#include "numbers.cuh"
#include "task.cuh"

// The 16-byte loads that a thread has in flight in a long copy or reduction, as in NCCL.
constexpr u32 LOADS = 8;
// The most running results that a thread can keep in registers beside those loads.
constexpr u32 ACCUMULATORS = 32;

// Some neighbouring elements of a task.
struct Piece {
    const Task& task;
    u32 first;
    u32 count;

    // Null for a destination that is left out.
    INLINE char* data(u32 operand) const {
        const Port& port = task.ports[operand];
        return port.lines || !port.data ? port.data : port.data + (u64(first) << port.shift);
    }

    INLINE bool is_wide(u32 operand) const { return task.ports[operand].form == WIDE; }

    // Data passes as bytes from a lone source to the destinations of its form.
    INLINE bool is_copied(u32 to) const { return task.sources == 1 && task.ports[to].form == task.ports[0].form; }
};

// What a thread loads or stores at once.
template <class T, u32 COUNT> struct alignas(COUNT > 1 ? 16 : sizeof(T)) Pack {
    T at[COUNT];
};
typedef Pack<u32, 4> Vector;

template <class P, bool IS_VECTOR> struct Packed {
    typedef P Type;
};
template <class P> struct Packed<P, true> {
    typedef Vector Type;
};

// Packs go through vectors, since compilers split those of small elements.
template <class P> INLINE P load(const P* from) {
    if constexpr (alignof(P) == 16) {
        return bits_as<P>(*(const Pack<Vector, sizeof(P) / 16>*)from);
    } else {
        return *from;
    }
}

template <class P> INLINE void store(P* to, P pack) {
    if constexpr (alignof(P) == 16) {
        *(Pack<Vector, sizeof(P) / 16>*)to = bits_as<Pack<Vector, sizeof(P) / 16>>(pack);
    } else {
        *to = pack;
    }
}

// A thread's packs in one turn of a loop. A warp takes `DEPTH * WARP` neighbouring packs, so a thread's are a warp
// apart. `IS_WHOLE` promises that all of them lie before `end`.
template <u32 DEPTH, bool IS_WHOLE> struct Batch {
    u32 first;
    u32 end;

    INLINE Batch(u32 begin, u32 end) : first(begin + threadIdx.x / WARP * DEPTH * WARP + lane_id()), end(end) {}
    INLINE bool is_left() const { return first < end; }
    INLINE void advance() { first += DEPTH * WORKERS; }
    INLINE bool has(u32 pack) const { return IS_WHOLE || first + pack * WARP < end; }

    template <class P> INLINE void load_from(const char* data, P (&packs)[DEPTH]) const {
        UNROLLED for (u32 at = 0; at < DEPTH; at++) {
            packs[at] = has(at) ? load((const P*)data + first + at * WARP) : P{};
        }
    }

    template <class P> INLINE void store_to(char* data, const P (&packs)[DEPTH]) const {
        UNROLLED for (u32 at = 0; at < DEPTH; at++) {
            if (has(at)) store((P*)data + first + at * WARP, packs[at]);
        }
    }
};

// How many of `packs` to take in whole batches of `depth`. A short piece is done sooner if all warps share it.
INLINE u32 in_whole_batches(u32 packs, u32 depth) { return packs < 2 * WORKERS ? 0 : packs - packs % (depth * WARP); }

template <class P, u32 DEPTH, bool IS_WHOLE> INLINE void copy_packs(const Piece& piece, u32 begin, u32 end) {
    const char* from = piece.data(0);
    ROLLED for (Batch<DEPTH, IS_WHOLE> batch(begin, end); batch.is_left(); batch.advance()) {
        P packs[DEPTH];
        batch.load_from(from, packs);
        ROLLED for (u32 to = 1; to < piece.task.operands; to++) {
            char* data = piece.data(to);
            if (data && data != from && piece.is_copied(to)) batch.store_to(data, packs);
        }
    }
}

// `addresses` has every bit that is set in the address of an operand.
OUTLINE void copy(const Piece piece, u64 addresses) {
    u32 bytes = piece.count << piece.task.ports[0].shift;
    u32 done = 0;
    if (addresses % 16 == 0) {
        u32 whole = in_whole_batches(bytes / 16, LOADS);
        copy_packs<Vector, LOADS, true>(piece, 0, whole);
        copy_packs<Vector, 1, true>(piece, whole, bytes / 16);
        done = bytes / 16 * 16;
    } else if (addresses % 4 == 0) {
        copy_packs<u32, LOADS, false>(piece, 0, bytes / 4);
        done = bytes / 4 * 4;
    }
    copy_packs<u8, LOADS, false>(piece, done, bytes);
}

// Folds `PACKS` packs into as many running results. `next(pack, element)` gives the new values.
template <class F, u32 PACKS, u32 COUNT, class Next>
INLINE void accumulate(Pack<typename F::Wide, COUNT>* results, const Task& task, bool is_scaled, Next next) {
    typedef typename F::Wide Wide;
    auto apply = [&](auto combine) {
        UNROLLED for (u32 pack = 0; pack < PACKS; pack++) {
            UNROLLED for (u32 at = 0; at < COUNT; at++) {
                results[pack].at[at] = combine(results[pack].at[at], next(pack, at));
            }
        }
    };
    const Operation operation = task.operation;
    const Type type = task.data_type;
    if (operation == SUM || operation == AVERAGE || operation == PREMUL_SUM) {
        Wide scale = is_scaled ? F::widen(typename F::Narrow(task.scale)) : Wide(1);
        apply([=](Wide a, Wide b) { return Wide(a + F::times(b, scale)); });
    } else if (operation == PRODUCT) {
        apply([](Wide a, Wide b) { return F::product(a, b); });
    } else if (operation == MIN || operation == MAX) {
        apply([=](Wide a, Wide b) { return F::extreme(a, b, operation == MAX, type); });
    } else if constexpr (F::HAS_BITS) {
        // An or is the two others together.
        Wide both = operation == XOR ? 0 : ~Wide(0);
        Wide either = operation == AND ? 0 : ~Wide(0);
        apply([=](Wide a, Wide b) { return Wide((a & b & both) | ((a ^ b) & either)); });
    }
}

// Folds packs of `COUNT` elements, `DEPTH` at a time from each of `GROUP` sources.
template <class F, u32 COUNT, u32 DEPTH, u32 GROUP, bool IS_WHOLE>
INLINE void fold_packs(const Piece& piece, u32 begin, u32 end) {
    typedef Pack<typename F::Narrow, COUNT> Narrows;
    typedef Pack<typename F::Wide, COUNT> Wides;
    // Elements wait in whole registers, not in one each.
    typedef typename Packed<Narrows, (COUNT > 1)>::Type Vectors;
    constexpr bool WIDENS = sizeof(Wides) > sizeof(Narrows);
    const Task& task = piece.task;
    ROLLED for (Batch<DEPTH, IS_WHOLE> batch(begin, end); batch.is_left(); batch.advance()) {
        Wides results[DEPTH];
        const typename F::Wide neutral = F::neutral(task.operation, task.data_type);
        UNROLLED for (u32 at = 0; at < DEPTH * COUNT; at++) results[at / COUNT].at[at % COUNT] = neutral;

        ROLLED for (u32 source = 0; source < task.sources;) {
            if (WIDENS && piece.is_wide(source)) {
                Wides wide[DEPTH];
                batch.load_from(piece.data(source++), wide);
                accumulate<F, DEPTH>(results, task, false, [&](u32 pack, u32 at) { return wide[pack].at[at]; });
                continue;
            }
            // All loads of the next few narrow sources start before any is used.
            Vectors narrow[GROUP][DEPTH] = {};
            u32 loaded = source;
            UNROLLED for (u32 ahead = 0; ahead < GROUP; ahead++) {
                if (ahead > 0 && (loaded == task.sources || piece.is_wide(loaded))) break;
                batch.load_from(piece.data(loaded++), narrow[ahead]);
            }
            ROLLED for (; source < loaded; source++) {
                bool is_scaled = task.operation == PREMUL_SUM && !piece.is_wide(source);
                auto next = [&](u32 pack, u32 at) { return F::widen(bits_as<Narrows>(narrow[0][pack]).at[at]); };
                accumulate<F, DEPTH>(results, task, is_scaled, next);
                UNROLLED for (u32 at = DEPTH; at < GROUP * DEPTH; at++) {
                    narrow[at / DEPTH - 1][at % DEPTH] = narrow[at / DEPTH][at % DEPTH];
                }
            }
        }

        bool finishes = false;
        ROLLED for (u32 to = task.sources; to < task.operands; to++) {
            char* data = piece.data(to);
            if (!data || piece.is_copied(to)) continue;
            if (piece.is_wide(to)) batch.store_to(data, results);
            finishes |= !piece.is_wide(to);
        }
        if (!finishes) continue;

        if (task.operation == AVERAGE) F::template divide<DEPTH * COUNT>(results[0].at, task.divisor, task.data_type);
        Narrows rounded[DEPTH];
        UNROLLED for (u32 at = 0; at < DEPTH * COUNT; at++) {
            rounded[at / COUNT].at[at % COUNT] = F::round(results[at / COUNT].at[at % COUNT]);
        }
        ROLLED for (u32 to = task.sources; to < task.operands; to++) {
            char* data = piece.data(to);
            if (data && !piece.is_copied(to) && !piece.is_wide(to)) batch.store_to(data, rounded);
        }
    }
}

template <class F> OUTLINE void fold_as(const Piece piece, bool is_aligned) {
    constexpr u32 COUNT = 16 / sizeof(typename F::Narrow);
    // Eight loads of narrow elements from one source would need too many running results, so they come from several.
    constexpr u32 DEPTH = COUNT * LOADS > ACCUMULATORS ? ACCUMULATORS / COUNT : LOADS;
    u32 packs = is_aligned ? piece.count / COUNT : 0;
    u32 whole = in_whole_batches(packs, DEPTH);
    fold_packs<F, COUNT, DEPTH, LOADS / DEPTH, true>(piece, 0, whole);
    fold_packs<F, COUNT, 1, 1, true>(piece, whole, packs);
    fold_packs<F, 1, 4, 1, false>(piece, packs * COUNT, piece.count);
}

// Folds the sources from left to right into every destination. All workers call it.
INLINE void fold(const Piece piece) {
    const Task& task = piece.task;
    u64 addresses = 0;
    bool copies = false;
    bool folds = false;
    ROLLED for (u32 at = 0; at < task.operands; at++) {
        char* data = piece.data(at);
        addresses |= u64(data);
        if (at < task.sources || !data) continue;
        copies |= piece.is_copied(at) && data != piece.data(0);
        folds |= !piece.is_copied(at);
    }
    if (copies) copy(piece, addresses);
    if (!folds) return;
    // In place, a fold overwrites what the copy read.
    if (copies) barrier_wait(AMONG_WORKERS, WORKERS);
    bool is_aligned = addresses % 16 == 0;
    switch (task.data_type) {
        case I8: case U8: return fold_as<Integer<u8>>(piece, is_aligned);
        case I16: case U16: return fold_as<Integer<u16>>(piece, is_aligned);
        case I32: case U32: return fold_as<Integer<u32>>(piece, is_aligned);
        case I64: case U64: return fold_as<Integer<u64>>(piece, is_aligned);
        case F16: return fold_as<Half>(piece, is_aligned);
        case BF16: return fold_as<Brain>(piece, is_aligned);
        case F32: return fold_as<Single>(piece, is_aligned);
        case F64: return fold_as<Double>(piece, is_aligned);
        case F8E4M3: return fold_as<E4M3>(piece, is_aligned);
        case F8E5M2: return fold_as<E5M2>(piece, is_aligned);
    }
}
