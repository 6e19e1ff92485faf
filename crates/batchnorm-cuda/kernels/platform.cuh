// All that only a GPU can do. The emulator has a twin of this file.

#define DEVICE __device__ __forceinline__

extern __shared__ uint4 dynamic_shared[];

DEVICE char* shared_memory() { return reinterpret_cast<char*>(dynamic_shared); }

// Every access to global or shared memory goes through this, so that the emulator can check it.
template <class T> DEVICE T& at(T* address) { return *address; }

// Loads from global memory that stay where they are written. The compiler would otherwise move each
// plain load of an unrolled loop down to its use, and wait for them one by one. They are cached as
// usual.
DEVICE uint4 load_now(const uint4* address) {
    uint4 v;
    asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(__cvta_generic_to_global(address)));
    return v;
}

#define LOAD_NOW(Stored, Register, type, constraint)                   \
    DEVICE Register load_now(const Stored* address) {                  \
        Register value;                                                \
        asm volatile("ld.relaxed.cta.global." type " %0, [%1];"        \
                     : constraint(value)                               \
                     : "l"(__cvta_generic_to_global(address)));        \
        return value;                                                  \
    }

LOAD_NOW(unsigned long long, unsigned long long, "u64", "=l")
LOAD_NOW(unsigned int, unsigned int, "u32", "=r")
LOAD_NOW(unsigned short, unsigned int, "u16", "=r")
LOAD_NOW(unsigned char, unsigned int, "u8", "=r")

// The pipeline's accesses. All but the messages need compute capability 8.0.

// Asks the L2 cache to drop a line before any other, which leaves room for what will be read again.
DEVICE unsigned long long evict_first() {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// `load_now` for data that this kernel does not read again.
DEVICE uint4 load_last(const uint4* address) {
    uint4 v;
    asm volatile("ld.relaxed.cta.global.L1::no_allocate.L2::cache_hint.v4.u32"
                 " {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(__cvta_generic_to_global(address)), "l"(evict_first()));
    return v;
}

DEVICE void store_last(uint4* address, uint4 v) {
    asm volatile("st.global.L2::cache_hint.v4.u32 [%4], {%0, %1, %2, %3}, %5;"
                 :
                 : "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(__cvta_generic_to_global(address)),
                   "l"(evict_first()));
}

// Starts a copy from global to shared memory. A cache hint could gain 2%, but compilers before CUDA
// 13.4 turn some copies that have one into an illegal instruction.
DEVICE void start_copy(uint4* to, const uint4* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

DEVICE void start_copy(unsigned* to, const unsigned* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

// Closes a stage: the copies that this thread has started since the last one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's stages but the newest `PENDING`.
template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A message to other blocks. Each of its two words arrives whole, but they may arrive apart.
DEVICE void post(ulonglong2* address, ulonglong2 words) {
    asm volatile("st.relaxed.gpu.global.v2.u64 [%2], {%0, %1};"
                 :
                 : "l"(words.x), "l"(words.y), "l"(__cvta_generic_to_global(address))
                 : "memory");
}

DEVICE ulonglong2 peek(const ulonglong2* address) {
    ulonglong2 words;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(__cvta_generic_to_global(address))
                 : "memory");
    return words;
}

// One turn of a loop that waits for another block.
DEVICE void pause() { __nanosleep(20); }

DEVICE float f16_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Two values rounded to nearest, in the low and high halves of a word.
DEVICE unsigned f16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    unsigned short halves[2];
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
    return halves[0] | unsigned(halves[1]) << 16;
#endif
}

// The greater of a value and +0, or a positive NaN.
DEVICE float positive_part(float value) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
    return value;
#else
    return value <= 0 ? 0 : fabsf(value);
#endif
}

#if __CUDA_ARCH__ >= 800
#define HAS_BF16_PAIR
DEVICE unsigned bf16_pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#endif
