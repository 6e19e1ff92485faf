// What a channel is measured around, from a few of its values.

// More make a second sweep rarer, and cost loads.
constexpr int SAMPLES = 8;

// How often a sample that a mask leaves out is drawn again, before one known position stands in.
constexpr int MOST_DRAWS = 16;

// The draws' spacing is irrational, so as not to keep step with the image's rows or the batch. They
// move on every 64 channels, or the compiler would hold all their offsets through every sweep.
DEVICE u64 draw(u64 index, int number, u64 end) {
    return __umul64hi((index / 64 + number + 1) * 0x9e3779b97f4a7c15ull, end);
}

DEVICE Vector load_sample(const Params& p, u64 index, int sample) {
    const Walk& walk = p.walk;
    u64 position = draw(index, sample, walk.positions);
    u64 place = (2 * sample + 1) * walk.span / (2 * SAMPLES);
    if (MASKED) {
        u64 drawn = position * walk.span + place;
        NO_UNROLL for (int draws = 1; !(valid_bits(p, drawn) & 1); ++draws) {
            drawn = draws < MOST_DRAWS ? draw(index, sample + draws * SAMPLES, u64(p.count))
                                       : at(p.to.validity).last;
        }
        position = drawn / walk.span;
        place = drawn % walk.span;
    }
    u64 offset = channel_offset(walk, X, index) + position_offset(walk, X, position) + place;
    if (RAGGED && fast_index(walk, u32(position)) * LANES + place >= walk.plane)
        offset -= 2 * LANES;
    return load_vector(address(p, X, offset), 1);
}

// The pivot is the mean of the samples' middle half, which a sparse channel's spikes do not move.
template <class Real> DEVICE void sample_channel(const Params& p, u64 index, Channel& channel) {
    Vector loaded[SAMPLES] = {};
    if (valid_count(p) > 0 && p.walk.positions > 0) {
        UNROLL for (int i = 0; i < SAMPLES; ++i) loaded[i] = load_sample(p, index, i);
    }
    Real sorted[SAMPLES];
    UNROLL for (int i = 0; i < SAMPLES; ++i) sorted[i] = element<Real>(loaded[i], 0);
    UNROLL for (int round = 0; round < SAMPLES; ++round) {
        UNROLL for (int i = round % 2; i + 1 < SAMPLES; i += 2) {
            const Real low = fmin(sorted[i], sorted[i + 1]), high = fmax(sorted[i], sorted[i + 1]);
            sorted[i] = low;
            sorted[i + 1] = high;
        }
    }
    const double first = sorted[SAMPLES / 4];
    double gaps = 0;
    UNROLL for (int i = 1; i < SAMPLES / 2; ++i) gaps += sorted[SAMPLES / 4 + i] - first;
    channel.statistics.center = to_param(first + gaps / (SAMPLES / 2));

    // Small values are brought to about 1. Behind zeros, values from 1e-26 to 1e7 stay in range.
    const double largest = fmax(-sorted[0], sorted[SAMPLES - 1]);
    const double magnification = largest == 0 ? 0x1p32 : 1 / power_of_two(fmax(largest, 0x1p-126));
    channel.magnification = DTYPE != F64 && largest < 0x1p-20 ? magnification : 1;
}

// Sets a channel's center and magnification for measuring it.
DEVICE void choose_pivot(const Params& p, u64 index, Channel& channel) {
    DTYPE == F64 ? sample_channel<double>(p, index, channel)
                 : sample_channel<float>(p, index, channel);
}
