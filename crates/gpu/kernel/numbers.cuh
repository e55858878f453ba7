// The element types. Each gives the bits that the host's kernels give: see the `tutti-reduce` crate for the rules.
#pragma once
#include "layout.cuh"

template <class To, class From> INLINE To bits_as(From from) {
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}

constexpr u32 F32_SIGN = 0x80000000;
constexpr u32 F32_INFINITY = 0x7f800000;

OUTLINE u64 quotient(u64 sum, u32 divisor, u32 bits, bool is_signed) {
    return is_signed ? u64((i64(sum << (64 - bits)) >> (64 - bits)) / i64(divisor)) : sum / divisor;
}

// Signed and unsigned integers share their code, which halves the time to compile it.
template <class T> struct Integer {
    typedef T Narrow;
    typedef T Wide;
    static constexpr bool HAS_BITS = true;
    static constexpr u32 BITS = 8 * sizeof(T);

    static INLINE bool is_signed(Type type) { return type % 2 == 0; }
    static INLINE T widen(T value) { return value; }
    static INLINE T round(T value) { return value; }
    static INLINE T times(T a, T b) { return T(u64(a) * b); }
    static INLINE T product(T a, T b) { return times(a, b); }
    template <u32 COUNT> static INLINE void divide(T* sums, u32 divisor, Type type) {
        UNROLLED for (u32 at = 0; at < COUNT; at++) sums[at] = T(quotient(sums[at], divisor, BITS, is_signed(type)));
    }
    // The value from which a fold starts, which changes no result.
    static INLINE T neutral(Operation operation, Type type) {
        T least = T(is_signed(type)) << (BITS - 1);
        if (operation == MIN || operation == MAX) return operation == MAX ? least : T(~least);
        return operation == AND ? T(~T(0)) : T(operation == PRODUCT);
    }
    static INLINE T extreme(T a, T b, bool greatest, Type type) {
        T bias = T(is_signed(type)) << (BITS - 1);
        return (T(a ^ bias) < T(b ^ bias)) == greatest ? b : a;
    }
};

// The arithmetic of the floats that are accumulated as `T`, whose bits are a `Signed`.
template <class T, class Signed> struct Floating {
    typedef T Wide;
    static constexpr bool HAS_BITS = false;

    static INLINE T times(T a, T b) { return a * b; }
    static INLINE T product(T a, T b) { return a * b; }
    template <u32 COUNT> static INLINE void divide(T* sums, u32 divisor, Type) {
        // The reciprocal of a power of two is exact, so multiplying by it gives the quotient's bits.
        if ((divisor & (divisor - 1)) == 0) {
            T reciprocal = 1 / T(divisor);
            UNROLLED for (u32 at = 0; at < COUNT; at++) sums[at] *= reciprocal;
        } else {
            UNROLLED for (u32 at = 0; at < COUNT; at++) sums[at] /= T(divisor);
        }
    }
    static INLINE T neutral(Operation operation, Type) {
        T infinity = bits_as<float>(F32_INFINITY);
        if (operation == MIN || operation == MAX) return operation == MIN ? infinity : -infinity;
        // A sum of negative zeros is negative.
        return operation == PRODUCT ? T(1) : T(-0.0);
    }
    static INLINE T extreme(T a, T b, bool greatest, Type) {
        // Equal values differ at most in the sign of a zero.
        bool is_less = a == b ? bits_as<Signed>(a) < bits_as<Signed>(b) : a < b;
        return a == a && (b != b || is_less == greatest) ? b : a;
    }
};

struct Double : Floating<double, i64> {
    typedef u64 Narrow;
    static INLINE double widen(u64 bits) { return bits_as<double>(bits); }
    static INLINE u64 round(double value) { return value != value ? 0x7ff8ull << 48 : bits_as<u64>(value); }
};

struct Single : Floating<float, i32> {
    typedef u32 Narrow;
    static INLINE float widen(u32 bits) { return bits_as<float>(bits); }
    static INLINE u32 round(float value) { return value != value ? 0x7fc00000 : bits_as<u32>(value); }
};

struct Half : Floating<float, i32> {
    typedef u16 Narrow;
    static INLINE float widen(u16 bits) { return from_half(bits); }
    static INLINE u16 round(float value) { return value != value ? u16(0x7e00) : to_half(value); }
};

struct Brain : Floating<float, i32> {
    typedef u16 Narrow;
    static INLINE float widen(u16 bits) { return bits_as<float>(u32(bits) << 16); }
    static INLINE u16 round(float value) {
        u32 bits = bits_as<u32>(value);
        return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// An 8-bit float, which saturates. The three values are the bits of f32s.
template <u32 MANTISSA, u32 LEAST_NORMAL, u32 LARGEST, u8 FROM_INFINITY, u8 NOT_A_NUMBER>
struct Byte : Floating<float, i32> {
    typedef u8 Narrow;
    static INLINE u8 round(float value) {
        constexpr u32 dropped = 23 - MANTISSA;
        u32 bits = bits_as<u32>(value), size = bits & ~F32_SIGN;
        u32 magnitude = size < LARGEST ? size : LARGEST;
        u32 binade = magnitude < LEAST_NORMAL ? LEAST_NORMAL : magnitude & F32_INFINITY;
        // The last place of the anchor is one step of this binade, so the addition does the rounding.
        u32 anchor = binade + (dropped << 23);
        u32 steps = bits_as<u32>(bits_as<float>(magnitude) + bits_as<float>(anchor)) - anchor;
        u32 code = size == F32_INFINITY ? FROM_INFINITY : steps + ((binade - LEAST_NORMAL) >> dropped);
        return size > F32_INFINITY ? NOT_A_NUMBER : code | (bits >> 24 & 0x80);
    }
};

struct E4M3 : Byte<3, 0x3c800000, 0x43e00000, 0x7e, 0x7f> {
    static INLINE float widen(u8 bits) {
        return (bits & 0x7f) == 0x7f ? from_half(0x7e00) : from_half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
    }
};

struct E5M2 : Byte<2, 0x38800000, 0x47600000, 0x7c, 0x7e> {
    static INLINE float widen(u8 bits) { return from_half(bits << 8); }
    static INLINE u32 size(float value) { return bits_as<u32>(value) & ~F32_SIGN; }
    // A product of finite factors stops at the largest f32.
    static INLINE float product(float a, float b) {
        bool overflows = size(a * b) == F32_INFINITY && size(a) < F32_INFINITY && size(b) < F32_INFINITY;
        return bits_as<float>(bits_as<u32>(a * b) - overflows);
    }
};
