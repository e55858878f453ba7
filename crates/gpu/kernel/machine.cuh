// What the kernel needs of the GPU beyond plain C++: memory ordering, named barriers and 16-bit floats.
#pragma once

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define UNROLLED _Pragma("unroll")
// Left to itself the compiler unrolls the loops over operands, which doubles the code and the time to compile it.
#define ROLLED _Pragma("unroll 1")

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

constexpr u32 WARP = 32;
constexpr u32 WHOLE_WARP = ~0u;

INLINE u32 lane_id() { return threadIdx.x % WARP; }

INLINE u64 load_relaxed(const u64* at) {
    u64 value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

INLINE u64 load_acquire(const u64* at) {
    u64 value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

INLINE void store_relaxed(u64* at, u64 value) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(at), "l"(value) : "memory");
}

// A fence also covers what other threads of the block did before a barrier that this thread has passed.
// This one orders for observers on this GPU only, and costs less.
INLINE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

// This one orders for other GPUs and the host too.
INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }

// Two neighbouring words, each of which is seen whole.
INLINE void load_pair(const u64* at, u64& low, u64& high) {
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

INLINE void store_pair(u64* at, u64 low, u64 high) {
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" : : "l"(at), "l"(low), "l"(high) : "memory");
}

// Waits until `threads` threads have come to the barrier with this number.
INLINE void barrier_wait(u32 barrier, u32 threads) {
    asm volatile("barrier.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// Counts towards the barrier, and goes on.
INLINE void barrier_arrive(u32 barrier, u32 threads) {
    asm volatile("barrier.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// Waits like `barrier_wait`, and says whether any thread voted yes.
INLINE bool barrier_any(u32 barrier, u32 threads, bool vote) {
    u32 result;
    asm volatile(
        "{ .reg .pred vote, any; setp.ne.u32 vote, %3, 0; "
        "barrier.red.or.pred any, %1, %2, vote; selp.u32 %0, 1, 0, any; }"
        : "=r"(result)
        : "r"(barrier), "r"(threads), "r"(u32(vote))
        : "memory");
    return result;
}

INLINE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
