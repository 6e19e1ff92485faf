// Stored values, and the vectors that they travel in.
//
// `Real` is the type of the arithmetic. Narrower data normally runs in float, a vector at a time.
// Where float will not do it runs in double, one lane of each vector at a time, which is slow but
// takes few registers.

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <class T> struct alignas(2 * sizeof(T)) Pair {
    T first, second;
};

DEVICE int element_size() { return DTYPE == F64 ? 8 : DTYPE == F32 ? 4 : 2; }

template <class Real> DEVICE bool by_lane() { return sizeof(Real) == 8 && DTYPE != F64; }
template <class Real> DEVICE int lanes() { return by_lane<Real>() ? 1 : LANES; }

// Up to 16 bytes of a tensor.
struct Vector {
    u32 words[4];
};

DEVICE Vector vector_of(uint4 all) { return {{all.x, all.y, all.z, all.w}}; }
DEVICE uint4 words_of(const Vector& v) { return {v.words[0], v.words[1], v.words[2], v.words[3]}; }

// The vector whose first lane is this lane of another. Its other lanes hold anything.
DEVICE Vector from_lane(const Vector& vector, int lane) {
    const int word = lane * element_size() / 4;
    const int shift = element_size() == 2 ? lane % 2 * 16 : 0;
    return {{vector.words[word & 3] >> shift, vector.words[(word + 1) & 3]}};
}

// One element, or 16 bytes of them, from global memory.
DEVICE Vector load_vector(const char* address, int count) {
    if (count > 1) return vector_of(load_now(reinterpret_cast<const uint4*>(address)));
    if (DTYPE == F64) {
        const u64 bits = load_now(reinterpret_cast<const u64*>(address));
        return {{u32(bits), u32(bits >> 32)}};
    }
    if (DTYPE == F32) return {{load_now(reinterpret_cast<const u32*>(address))}};
    return {{load_now(reinterpret_cast<const u16*>(address))}};
}

DEVICE void store_vector(char* address, const Vector& vector, int count) {
    const u32* words = vector.words;
    if (count > 1) {
        at(reinterpret_cast<uint4*>(address)) = words_of(vector);
    } else if (DTYPE == F64) {
        at(reinterpret_cast<u64*>(address)) = words[0] | u64(words[1]) << 32;
    } else if (DTYPE == F32) {
        at(reinterpret_cast<u32*>(address)) = words[0];
    } else {
        at(reinterpret_cast<u16*>(address)) = u16(words[0]);
    }
}

template <class Real> DEVICE Real element(const Vector& vector, int lane) {
    const u32* words = vector.words;
    if (DTYPE == F64) return Real(__hiloint2double(words[(2 * lane + 1) & 3], words[2 * lane & 3]));
    if (DTYPE == F32) return __uint_as_float(words[lane & 3]);
    const u32 pair = words[lane / 2];
    if (DTYPE == F16) return f16_to_float(u16(lane % 2 ? pair >> 16 : pair));
    return __uint_as_float(lane % 2 ? pair & 0xffff0000u : pair << 16);
}

#ifndef HAS_BF16_PAIR
DEVICE u32 bf16_bits(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 bf16_pair(float low, float high) { return bf16_bits(low) | bf16_bits(high) << 16; }
#endif

template <class Real> DEVICE Vector rounded(const Real (&values)[MAX_LANES]) {
    Vector vector = {};
    UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
        if (DTYPE == F64) {
            vector.words[2 * lane & 3] = __double2loint(values[lane]);
            vector.words[(2 * lane + 1) & 3] = __double2hiint(values[lane]);
        } else if (DTYPE == F32) {
            vector.words[lane & 3] = __float_as_uint(float(values[lane]));
        } else if (lane % 2 == 0) {
            const float low = float(values[lane]);
            const float high = lanes<Real>() > 1 ? float(values[lane | 1]) : 0.0f;
            vector.words[lane / 2] = DTYPE == F16 ? f16_pair(low, high) : bf16_pair(low, high);
        }
    }
    return vector;
}

// Parameters and statistics are double for f64 data, and otherwise float.
DEVICE double to_param(double value) { return DTYPE == F64 ? value : double(float(value)); }

DEVICE double load_param(const char* array, u64 index) {
    if (DTYPE == F64) return at(reinterpret_cast<const double*>(array) + index);
    return at(reinterpret_cast<const float*>(array) + index);
}

DEVICE void store_param(char* array, u64 index, double value) {
    if (DTYPE == F64) {
        at(reinterpret_cast<double*>(array) + index) = value;
    } else {
        at(reinterpret_cast<float*>(array) + index) = float(value);
    }
}
