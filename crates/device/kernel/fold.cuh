// Copies and reduces plain memory with a whole block. Nothing here knows of links.
#pragma once
#include "numbers.cuh"

// An operand, resolved for one slice.
struct Port {
    char* data;
    // For a link that is written in lines: the position of this slice on it. `data` is then where the lines are.
    u64 position;
    Form form;
    bool is_lined;
    bool is_lent;
};

// Where a run of elements is in each operand: first the sources, then the destinations. A null destination is left out.
struct Piece {
    char* const* data;
    const Port* ports;
    u32 sources;
    u32 operands;
    u32 count;
};

template <class T, u32 COUNT> struct alignas(COUNT > 1 ? 16 : sizeof(T)) Pack {
    T at[COUNT];
};
typedef Pack<u32, 4> Vector;

// Copies go through vectors, since compilers split those of small elements.
template <class P> INLINE P load(const char* data, u32 index) {
    if constexpr (alignof(P) == 16) {
        return bits_as<P>(((const Pack<Vector, sizeof(P) / 16>*)data)[index]);
    } else {
        return ((const P*)data)[index];
    }
}

template <class P> INLINE void store(char* data, u32 index, P pack) {
    if constexpr (alignof(P) == 16) {
        ((Pack<Vector, sizeof(P) / 16>*)data)[index] = bits_as<Pack<Vector, sizeof(P) / 16>>(pack);
    } else {
        ((P*)data)[index] = pack;
    }
}

INLINE u32 shift_of(const Call& call, Form form) { return form == WIDE ? call.wide_shift : call.narrow_shift; }

// Data passes as bytes from a lone source to the destinations of its form.
INLINE bool is_copied(const Piece& piece, u32 to) {
    return piece.sources == 1 && piece.ports[to].form == piece.ports[0].form;
}

// For each of the packs that a thread has in flight, and for each element of those.
#define EACH_PACK UNROLLED for (u32 u = 0; u < DEPTH; u++) if (u32 pack = first + u * THREADS; pack < end)
#define EACH_LANE UNROLLED for (u32 u = 0; u < DEPTH; u++) UNROLLED for (u32 i = 0; i < COUNT; i++)

template <class P, u32 DEPTH> INLINE void copy_packs(const Piece& piece, u32 begin, u32 end) {
    ROLLED for (u32 first = begin + threadIdx.x; first < end; first += DEPTH * THREADS) {
        P held[DEPTH];
        const char* from = piece.data[0];
        EACH_PACK held[u] = load<P>(from, pack);
        ROLLED for (u32 to = 1; to < piece.operands; to++) {
            char* data = piece.data[to];
            if (data && data != from && is_copied(piece, to)) EACH_PACK store(data, pack, held[u]);
        }
    }
}

template <class F, u32 COUNT, u32 DEPTH>
INLINE void fold_packs(const Piece& piece, const Call& call, u32 begin, u32 end) {
    typedef typename F::Wide Wide;
    typedef Pack<typename F::Narrow, COUNT> Narrows;
    typedef Pack<Wide, COUNT> Wides;
    const Operation operation = call.operation;
    const Type type = call.type;
    ROLLED for (u32 first = begin + threadIdx.x; first < end; first += DEPTH * THREADS) {
        Wides all[DEPTH] = {};
        ROLLED for (u32 source = 0; source < piece.sources; source++) {
            const char* data = piece.data[source];
            Wides next[DEPTH] = {};
            if (piece.ports[source].form == WIDE) {
                EACH_PACK next[u] = load<Wides>(data, pack);
            } else {
                Narrows narrow[DEPTH] = {};
                EACH_PACK narrow[u] = load<Narrows>(data, pack);
                EACH_LANE next[u].at[i] = F::widen(narrow[u].at[i]);
                if (operation == PREMUL_SUM) {
                    Wide scale = F::widen(typename F::Narrow(call.scale));
                    EACH_LANE next[u].at[i] = F::times(next[u].at[i], scale);
                }
            }
            if (source == 0) {
                EACH_LANE all[u].at[i] = next[u].at[i];
            } else if (operation == PRODUCT) {
                EACH_LANE all[u].at[i] = F::product(all[u].at[i], next[u].at[i]);
            } else if (operation == MIN || operation == MAX) {
                EACH_LANE all[u].at[i] = F::extreme(all[u].at[i], next[u].at[i], operation == MAX, type);
            } else if (operation < AND) {
                EACH_LANE all[u].at[i] += next[u].at[i];
            } else if constexpr (F::HAS_BITS) {
                // An or is the two others together.
                Wide both = operation == XOR ? 0 : ~Wide(0), either = operation == AND ? 0 : ~Wide(0);
                EACH_LANE {
                    Wide a = all[u].at[i], b = next[u].at[i];
                    all[u].at[i] = (a & b & both) | ((a ^ b) & either);
                }
            }
        }
        bool finishes = false;
        ROLLED for (u32 to = piece.sources; to < piece.operands; to++) {
            char* data = piece.data[to];
            if (!data || is_copied(piece, to)) continue;
            if (piece.ports[to].form == WIDE) {
                EACH_PACK store(data, pack, all[u]);
            } else {
                finishes = true;
            }
        }
        if (!finishes) continue;
        if (operation == AVERAGE) EACH_LANE all[u].at[i] = F::over(all[u].at[i], call.divisor, type);
        Narrows rounded[DEPTH];
        EACH_LANE rounded[u].at[i] = F::round(all[u].at[i]);
        ROLLED for (u32 to = piece.sources; to < piece.operands; to++) {
            char* data = piece.data[to];
            if (data && !is_copied(piece, to) && piece.ports[to].form != WIDE) EACH_PACK store(data, pack, rounded[u]);
        }
    }
}

template <class F> OUTLINE void fold_as(const Piece piece, const Call& call, bool is_aligned) {
    constexpr u32 size = sizeof(typename F::Narrow), count = 16 / size;
    u32 packs = is_aligned ? piece.count / count : 0;
    fold_packs<F, count, size < 4 ? size : 4>(piece, call, 0, packs);
    fold_packs<F, 1, 4>(piece, call, packs * count, piece.count);
}

// Folds the sources from left to right into every destination. All threads of the block call it.
INLINE void fold(const Piece piece, const Call& call) {
    u64 addresses = 0;
    bool copies = false, folds = false;
    ROLLED for (u32 at = 0; at < piece.operands; at++) {
        char* data = piece.data[at];
        addresses |= u64(data);
        if (at < piece.sources || !data) continue;
        copies |= is_copied(piece, at) && data != piece.data[0];
        folds |= !is_copied(piece, at);
    }
    bool is_aligned = addresses % 16 == 0;
    if (copies) {
        u32 bytes = piece.count << shift_of(call, piece.ports[0].form), done = 0;
        if (is_aligned) {
            copy_packs<Vector, 8>(piece, 0, bytes / 16);
            done = bytes / 16 * 16;
        } else if (addresses % 4 == 0) {
            copy_packs<u32, 8>(piece, 0, bytes / 4);
            done = bytes / 4 * 4;
        }
        copy_packs<u8, 8>(piece, done, bytes);
    }
    if (!folds) return;
    // In place, a fold overwrites what the copy read.
    if (copies) __syncthreads();
    switch (call.type) {
        case I8: case U8: return fold_as<Integer<u8>>(piece, call, is_aligned);
        case I16: case U16: return fold_as<Integer<u16>>(piece, call, is_aligned);
        case I32: case U32: return fold_as<Integer<u32>>(piece, call, is_aligned);
        case I64: case U64: return fold_as<Integer<u64>>(piece, call, is_aligned);
        case F16: return fold_as<Half>(piece, call, is_aligned);
        case BF16: return fold_as<Brain>(piece, call, is_aligned);
        case F32: return fold_as<Single>(piece, call, is_aligned);
        case F64: return fold_as<Double>(piece, call, is_aligned);
        case F8E4M3: return fold_as<E4M3>(piece, call, is_aligned);
        case F8E5M2: return fold_as<E5M2>(piece, call, is_aligned);
    }
}
