// Takes the place of the kernel's file of this name, and of what CUDA builds into the language.
#pragma once
#include "grid.h"

#define INLINE inline
#define OUTLINE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define SHARED(Type, name) Type& name = *(Type*)shared_memory()

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

constexpr u32 THREADS = BLOCK_THREADS;

struct Index {
    u32 x;
};
static thread_local Index threadIdx, blockIdx, gridDim;

static void* shared_memory();
static int __syncthreads_or(int vote);
static u32 __ballot_sync(u32 mask, int vote);
static void relax();

inline void __syncthreads() { __syncthreads_or(0); }
inline u32 __ffs(u32 bits) { return __builtin_ffs(bits); }

// The blocks of a launch take turns on one thread, and only they share these counters.
inline u32 atomicAdd(u32* at, u32 value) { return (*at += value) - value; }
inline void atomicMin(u32* at, u32 value) { *at = value < *at ? value : *at; }

// A GPU's barrier leaves no load unfinished, which the kernel relies on and a CPU needs to be told.
inline u64 load_relaxed(const u64* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline u64 load_acquire(const u64* at) { return load_relaxed(at); }
inline void store_relaxed(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
inline void fence(bool) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void load_pair(const u64* at, u64& low, u64& high) { high = load_relaxed(at + 1), low = load_relaxed(at); }
inline void store_pair(u64* at, u64 low, u64 high) { store_relaxed(at, low), store_relaxed(at + 1, high); }

// No CPU stores 128 bytes at once, so a line's last word is written last and read first.
inline void load_line(bool takes_part, const u64* at, u64& low, u64& high) {
    if (takes_part && threadIdx.x % 8 == 7) load_pair(at, low, high);
    __ballot_sync(~0u, 0);
    if (takes_part && threadIdx.x % 8 != 7) load_pair(at, low, high);
}

inline void store_line(bool takes_part, u64* at, u64 low, u64 high) {
    if (takes_part && threadIdx.x % 8 != 7) store_pair(at, low, high);
    __ballot_sync(~0u, 0);
    if (takes_part && threadIdx.x % 8 == 7) store_pair(at, low, high);
}

inline float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 to_half(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
