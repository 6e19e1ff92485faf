// All that only a GPU can do. The emulator has a twin of this file.

#define DEVICE __device__ __forceinline__

extern __shared__ uint4 dynamic_shared[];

DEVICE char* shared_memory() { return reinterpret_cast<char*>(dynamic_shared); }

// Every access to global or shared memory goes through this, so that the emulator can check it.
template <class T> DEVICE T& at(T* address) { return *address; }

// Loads from global memory that stay where they are written. The compiler would otherwise move each
// plain load of a batch down to its use, and wait for them one by one. They are cached as usual.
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

#if __CUDA_ARCH__ >= 800
#define HAS_BF16_PAIR
DEVICE unsigned bf16_pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#endif
