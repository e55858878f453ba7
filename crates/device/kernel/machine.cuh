// What the kernel needs of the GPU beyond plain C++. The tests' stand-in for CUDA has its own version of this file.
#pragma once

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define SHARED(Type, name) __shared__ Type name

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

constexpr u32 THREADS = 512;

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

// Orders what the block has done, up to its last barrier, before this thread's next stores. `near` is for readers on
// this GPU only, and costs less.
INLINE void fence(bool near) {
    if (near) {
        asm volatile("fence.acq_rel.gpu;" : : : "memory");
    } else {
        asm volatile("fence.acq_rel.sys;" : : : "memory");
    }
}

// Two neighbouring words, each of which is seen whole.
INLINE void load_pair(const u64* at, u64& low, u64& high) {
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

INLINE void store_pair(u64* at, u64 low, u64 high) {
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" : : "l"(at), "l"(low), "l"(high) : "memory");
}

// The same for a whole warp at once, so that the 128 bytes of eight neighbouring threads are seen whole.
INLINE void load_line(bool takes_part, const u64* at, u64& low, u64& high) {
    __syncwarp();
    if (takes_part) load_pair(at, low, high);
}

INLINE void store_line(bool takes_part, u64* at, u64 low, u64 high) {
    __syncwarp();
    if (takes_part) store_pair(at, low, high);
}

// Called in every loop that waits for another block.
INLINE void relax() {}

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
