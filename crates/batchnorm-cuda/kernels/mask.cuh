// Masks and lengths. A kernel of its own turns either into a bit for each position and counts the
// bits, so that the host need not read them.

// The values that count in each channel.
DEVICE double valid_count(const Params& p) { return MASKED ? at(p.to.validity).count : p.count; }

// The bits of a position and of those after it, up to a multiple of 8.
DEVICE u32 valid_bits(const Params& p, u64 position) {
    return at(p.to.valid_bits + position / 8) >> position % 8;
}

DEVICE bool given_as_valid(const Params& p, u64 position) {
    if (p.to.mask) return at(p.to.mask + position) != 0;
    return position % p.line < at(p.to.lengths + position / p.sample_positions);
}

// Each thread makes one byte. The `Validity` starts as zeros.
extern "C" __global__ void pack_mask(const __grid_constant__ Params p) {
    if (!MASKED) return;
    const u64 first = 8 * (u64(blockIdx.x) * THREADS + threadIdx.x), end = u64(p.count);
    u32 bits = 0;
    double count = 0, last = 0;
    NO_UNROLL for (u64 position = first; position < first + 8 && position < end; ++position) {
        if (!given_as_valid(p, position)) continue;
        bits |= 1u << position % 8;
        count += 1;
        last = double(position);
    }
    if (first < end) at(p.to.valid_bits + first / 8) = u8(bits);
    NO_UNROLL for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
        count += __shfl_xor_sync(~0u, count, distance);
        last = fmax(last, __shfl_xor_sync(~0u, last, distance));
    }
    if (threadIdx.x % WARP == 0) {
        // Whole numbers add up to the same in any order.
        atomicAdd(&p.to.validity->count, count);
        atomicMax(&p.to.validity->last, u64(last));
    }
}
