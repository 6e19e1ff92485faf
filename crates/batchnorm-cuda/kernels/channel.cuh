// The algebra of one channel, in double. One thread does it, between the sweeps.

struct Statistics {
    // The mean is center + remainder, where the center is a parameter value. While the moments are
    // being measured, the center is their pivot.
    double count, center, remainder, variance, inverse;
};

// With d = x - center: z = d * gain + bias, and dx = gain * (g + (d * tilt + level)).
struct Channel {
    Statistics statistics;
    double gain, bias, tilt, level;
};

// Floats between these can be multiplied and added to without leaving float's normal range.
constexpr double TINY = 0x1p-100, HUGE_FLOAT = 0x1p100;

DEVICE bool is_finite(double value) { return fabs(value) <= 0x1.fffffffffffffp1023; }
DEVICE bool is_tiny(double value) { return value != 0 && fabs(value) < TINY; }
DEVICE bool is_moderate(double value) { return fabs(value) <= HUGE_FLOAT; }
DEVICE bool is_comfortable(double value) { return is_moderate(value) && !is_tiny(value); }

// The statistics of values whose mean is pivot + offset.
DEVICE Statistics around(const Params& p, double pivot, double offset, double variance,
                         double count) {
    const double center = to_param(pivot + offset), padded = variance + p.epsilon;
    const double remainder = is_finite(center) ? (pivot - center) + offset : 0;
    return {count, center, remainder, variance, padded == 0 ? 0 : 1 / sqrt(padded)};
}

DEVICE Statistics given_statistics(const Params& p, u64 channel) {
    if (BACKWARD && p.to.saved) {
        auto saved = [&](SavedArray array) {
            return load_param(p.to.saved, array * p.walk.channels + channel);
        };
        return {p.count, saved(SAVED_MEAN), saved(SAVED_REMAINDER), saved(SAVED_VARIANCE),
                saved(SAVED_INVERSE)};
    }
    Moments given;
    if (p.to.mean) {
        given = {p.count, load_param(p.to.mean, channel), 0, load_param(p.to.variance, channel)};
        if (p.flags & GIVEN_IS_UNBIASED) given.variance *= (p.count - 1) / p.count;
    } else {
        given = at(p.to.moments + channel);
    }
    return around(p, given.mean, given.remainder, given.variance, given.count);
}

// Turns the scale and shift, which the gain and bias start as, into those of d. Returns whether
// float can do the rest.
DEVICE bool prepare_line(Channel& channel) {
    const Statistics& statistics = channel.statistics;
    channel.gain *= statistics.inverse;
    channel.bias -= statistics.remainder * channel.gain;
    return is_moderate(statistics.center) && is_comfortable(statistics.inverse) &&
           is_comfortable(channel.gain) && is_moderate(channel.bias);
}

// Likewise for dx.
DEVICE bool prepare_gradient(Channel& channel, const GradSums& sums) {
    const double projection = sums.dscale / sums.count;
    channel.tilt = -projection * channel.statistics.inverse;
    channel.level = -sums.dshift / sums.count - channel.statistics.remainder * channel.tilt;
    return is_moderate(projection) && is_comfortable(channel.tilt) && is_comfortable(channel.level);
}

DEVICE void update_running(const Params& p, u64 channel, const Statistics& batch) {
    const double degrees = batch.count - (p.flags & UNBIASED ? 1 : 0);
    const double variance = batch.variance * (batch.count / degrees);
    const double news[2] = {batch.center + batch.remainder, variance};
    const bool usable =
        batch.count > 0 && is_finite(to_param(news[0])) && is_finite(to_param(news[1]));
    const u64* before = p.to.batches_before;
    const double weight = before ? 1 / (double(at(before)) + 1) : p.weight;
    const double olds[2] = {load_param(p.to.running[0], channel),
                            load_param(p.to.running[1], channel)};
    UNROLL for (int i = 0; i < 2; ++i) {
        const double blend = (1 - weight) * olds[i] + weight * news[i];
        store_param(p.to.updated[i], channel, usable ? blend : olds[i]);
    }
}

// Writes whatever the call keeps of the batch's statistics.
DEVICE void record_statistics(const Params& p, u64 channel, const Statistics& batch) {
    if (p.to.updated[0]) update_running(p, channel, batch);
    if (p.to.saved) {
        const double arrays[] = {batch.center, batch.remainder, batch.variance, batch.inverse};
        UNROLL for (int array = SAVED_MEAN; array <= SAVED_INVERSE; ++array) {
            store_param(p.to.saved, array * p.walk.channels + channel, arrays[array]);
        }
    }
    if (REDUCES && p.to.moments) {
        const double mean = batch.center + batch.remainder;
        const double remainder = (batch.center - mean) + batch.remainder;
        at(p.to.moments + channel) = {batch.count, mean, remainder, batch.variance};
    }
}

DEVICE void record_gradient(char* array, u64 channel, double value, u64 add) {
    if (array) store_param(array, channel, add ? load_param(array, channel) + value : value);
}

DEVICE void record_sums(const Params& p, u64 channel, const GradSums& sums) {
    record_gradient(p.to.dscale, channel, sums.dscale, p.flags & ADD_TO_DSCALE);
    record_gradient(p.to.dshift, channel, sums.dshift, p.flags & ADD_TO_DSHIFT);
    if (p.to.sums) at(p.to.sums + channel) = sums;
}

// Adds one to the counter unless the batch was empty. One thread of the grid does it.
DEVICE void count_batch(const Params& p) {
    bool has_values = !p.to.moments && p.count > 0;
    NO_UNROLL for (u64 i = 0; p.to.moments && !has_values && i < p.walk.channels; ++i) {
        has_values = at(p.to.moments + i).count > 0;
    }
    if (has_values && at(p.to.batches) != ~0ull) ++at(p.to.batches);
}
