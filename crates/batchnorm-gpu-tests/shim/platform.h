// The twin of `kernels/platform.cuh` and of the CUDA built-ins that the kernel uses.

#include <math.h>

#include <cstring>

#include "fibers.h"

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define threadIdx (Index{fibers::current->index})
#define blockIdx (Index{fibers::current->block->index})

struct Index {
    unsigned x;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(16) double2 {
    double x, y;
};

struct Range {
    uintptr_t start, end;
};

// The device's allocations, in order.
inline const Range *first_allocation, *end_of_allocations;

inline char* shared_memory() { return fibers::current->block->shared.data(); }

inline void check_access(uintptr_t address, size_t bytes, size_t alignment) {
    if (address % alignment != 0) fibers::fail("it made a misaligned access");
    const std::vector<char>& shared = fibers::current->block->shared;
    const uintptr_t offset = address - uintptr_t(shared.data());
    if (offset < shared.size() && offset + bytes <= shared.size()) return;
    const Range* range = std::partition_point(first_allocation, end_of_allocations,
                                              [&](const Range& it) { return it.end <= address; });
    if (range == end_of_allocations || address < range->start || address + bytes > range->end) {
        fibers::fail("it made an access out of bounds");
    }
}

template <class T> T& at(T* address) {
    check_access(uintptr_t(address), sizeof(T), alignof(T));
    return *address;
}

template <class T> T load_now(const T* address) { return at(address); }
template <class T> T __ldcg(const T* address) { return *address; }

inline void atomicAdd(unsigned* address, unsigned value) { at(address) += value; }
inline void __threadfence() {}

inline void pause() {
    fibers::paused = true;
    fibers::yield();
}

inline bool __syncthreads_or(bool vote) {
    fibers::Block& block = *fibers::current->block;
    bool& votes = block.votes[block.barrier.generation % 2];
    votes = vote || (block.barrier.arrived > 0 && votes);
    fibers::wait(block.barrier, fibers::BLOCK_SIZE);
    return votes;
}

inline void __syncthreads() { __syncthreads_or(false); }

inline double __shfl_xor_sync(unsigned, double value, unsigned distance) {
    const unsigned lane = threadIdx.x % fibers::WARP_SIZE;
    fibers::Warp& warp = fibers::current->block->warps[threadIdx.x / fibers::WARP_SIZE];
    double* values = warp.values[warp.barrier.generation % 2];
    values[lane] = value;
    fibers::wait(warp.barrier, fibers::WARP_SIZE);
    return values[lane ^ distance];
}

template <class To, class From> To same_bits(From from) {
    To to;
    static_assert(sizeof to == sizeof from);
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline unsigned __double2loint(double value) { return same_bits<uint64_t>(value); }
inline unsigned __double2hiint(double value) { return same_bits<uint64_t>(value) >> 32; }
inline double __hiloint2double(uint64_t high, unsigned low) {
    return same_bits<double>(high << 32 | low);
}
inline unsigned __umulhi(uint64_t a, unsigned b) { return a * b >> 32; }
inline uint64_t __umul64hi(unsigned __int128 a, uint64_t b) { return a * b >> 64; }
inline float __fdividef(float a, float b) { return b > 0x1p126f ? 0 : a / b; }
using std::min;

// The `half` crate does these.
extern "C" float f16_to_float(unsigned short bits);
extern "C" unsigned f16_pair(float low, float high);
