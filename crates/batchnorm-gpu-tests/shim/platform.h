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

struct alignas(16) ulonglong2 {
    unsigned long long x, y;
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

// How often threads have read a tensor or a ReLU mask. A second sweep, or one in f64, shows here.
inline uint64_t tensor_loads;

template <class T> T load_now(const T* address) {
    ++tensor_loads;
    return at(address);
}

template <class T> T __ldcg(const T* address) { return *address; }
inline uint4 load_last(const uint4* address) { return load_now(address); }
inline void store_last(uint4* address, uint4 value) { at(address) = value; }

// Until a copy arrives, its place holds NaN.
template <class T> void start_copy(T* to, const T* from) {
    at(to) = load_now(from);
    if (fibers::shape.order & fibers::EARLY_COPIES) return;
    std::memset(to, 0xff, sizeof(T));
    fibers::current->copies.push_back({to, from, sizeof(T), fibers::current->stages});
}

inline void commit_copies() { ++fibers::current->stages; }

template <int PENDING> void await_copies() {
    auto& copies = fibers::current->copies;
    for (; !copies.empty() && copies[0].stage + PENDING < fibers::current->stages;
         copies.pop_front()) {
        std::memcpy(copies[0].to, copies[0].from, copies[0].bytes);
    }
}

// Other threads get to run between a message's two words.
inline void post(ulonglong2* address, ulonglong2 words) {
    const bool reversed = fibers::shape.order & fibers::REVERSED;
    (reversed ? at(address).y : at(address).x) = reversed ? words.y : words.x;
    fibers::stand_aside();
    at(address) = words;
    fibers::posted = true;
}

inline ulonglong2 peek(const ulonglong2* address) { return at(address); }

template <class T> void atomicAdd(T* address, T value) { at(address) += value; }
template <class T> void atomicMax(T* address, T value) {
    at(address) = std::max(at(address), value);
}
inline void __threadfence() {}

inline void pause() {
    fibers::paused = true;
    fibers::yield();
}

inline bool __syncthreads_or(bool vote) {
    fibers::Block& block = *fibers::current->block;
    bool& votes = block.votes[block.barrier.generation % 2];
    votes = vote || (block.barrier.arrived > 0 && votes);
    fibers::wait(block.barrier, fibers::shape.threads);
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
inline unsigned long long __double_as_longlong(double value) { return same_bits<uint64_t>(value); }
inline double __longlong_as_double(uint64_t bits) { return same_bits<double>(bits); }
inline unsigned __double2loint(double value) { return same_bits<uint64_t>(value); }
inline unsigned __double2hiint(double value) { return same_bits<uint64_t>(value) >> 32; }
inline double __hiloint2double(uint64_t high, unsigned low) {
    return same_bits<double>(high << 32 | low);
}
inline unsigned __umulhi(uint64_t a, unsigned b) { return a * b >> 32; }
inline uint64_t __umul64hi(unsigned __int128 a, uint64_t b) { return a * b >> 64; }
inline unsigned __byte_perm(unsigned low, uint64_t high, unsigned selector) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; ++i)
        bytes |= uint8_t((high << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
    return bytes;
}
inline float positive_part(float value) { return value <= 0 ? 0 : fabsf(value); }
inline float __fdividef(float a, float b) { return b > 0x1p126f ? 0 : a / b; }
using std::max;
using std::min;

// The `half` crate does these.
extern "C" float f16_to_float(unsigned short bits);
extern "C" unsigned f16_pair(float low, float high);
