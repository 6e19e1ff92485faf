// The algebra of one channel, in double. One thread does it, between the sweeps. "The per-channel
// algebra" in docs/architecture.md derives it; what is here decides when float will do.

struct Statistics {
    // The mean is center + remainder, where the center is a parameter value. While the moments are
    // being measured, the center is their pivot.
    double count, center, remainder, variance, inverse;
};

// With d = x - center: z = d * y_scale + y_shift, and dx = y_scale * (g + d * dx_slope +
// dx_offset).
struct Channel {
    Statistics statistics;
    double y_scale, y_shift, dx_slope, dx_offset;
    // The power of two that d is multiplied by before it is summed. It costs no instruction, and
    // keeps the products of a nearly dead channel within float's range.
    double magnification;
};

static_assert(sizeof(Channel) == CHANNEL_BYTES);

// A channel's two sums, times `shrink`.
typedef Pair<double> Sums;

// Sums of squares more than this many times the variance have lost too much to cancellation.
constexpr double MOST_CANCELLATION = 4;

// Floats between these keep their precision through a sweep's products and sums.
constexpr double TINY = 0x1p-116, HUGE_FLOAT = 0x1p100;

DEVICE bool is_finite(double value) { return fabs(value) <= 0x1.fffffffffffffp1023; }
DEVICE bool is_tiny(double value) { return value != 0 && fabs(value) < TINY; }
DEVICE bool is_subnormal_float(double value) { return value != 0 && fabs(value) < 0x1p-126; }
DEVICE bool is_moderate(double value) { return fabs(value) <= HUGE_FLOAT; }

// The largest power of two that is at most |value|.
DEVICE double power_of_two(double value) {
    return __hiloint2double(__double2hiint(value) & 0x7ff00000, 0);
}

// The statistics of values whose mean is pivot + offset.
DEVICE Statistics around(const Params& p, double pivot, double offset, double variance,
                         double count) {
    const double center = to_param(pivot + offset), total = variance + p.epsilon;
    const double remainder = is_finite(center) ? (pivot - center) + offset : 0;
    return {count, center, remainder, variance, total == 0 ? 0 : 1 / sqrt(total)};
}

// The same operations as `Moments::merge`.
DEVICE Moments merge(const Moments& a, const Moments& b) {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    const double count = a.count + b.count, a_share = a.count / count, b_share = b.count / count;
    const double gap = (b.mean - a.mean) + (b.remainder - a.remainder);
    const double variance =
        a_share * a.variance + b_share * b.variance + (a_share * gap) * (b_share * gap);
    const double offset = a.remainder + b_share * gap, mean = a.mean + offset;
    const double taken = mean - a.mean;
    return {count, mean, (a.mean - (mean - taken)) + (offset - taken), variance};
}

DEVICE GradSums merge(const GradSums& a, const GradSums& b) {
    return {a.count + b.count, a.dshift + b.dshift, a.dscale + b.dscale};
}

// A channel's records from all the ranks, merged in rank order so that each rank gets the same
// bits.
template <class Record> DEVICE Record merged(const Params& p, const Record* records, u64 index) {
    Record all = at(records + index);
    NO_UNROLL for (u64 rank = 1; rank < p.ranks; ++rank) {
        all = merge(all, at(records + rank * p.walk.channels + index));
    }
    return all;
}

DEVICE Statistics given_statistics(const Params& p, u64 index) {
    const double count = valid_count(p);
    if (BACKWARD && p.to.saved) {
        auto saved = [&](SavedArray array) {
            return load_param(p.to.saved, array * p.walk.channels + index);
        };
        return {count, saved(SAVED_MEAN), saved(SAVED_REMAINDER), saved(SAVED_VARIANCE),
                saved(SAVED_INVERSE)};
    }
    if (BACKWARD && p.to.inverse_deviation) {
        const double inverse = load_param(p.to.inverse_deviation, index);
        return {count, load_param(p.to.mean, index), 0, 0, inverse};
    }
    Moments given;
    if (p.to.mean) {
        given = {count, load_param(p.to.mean, index), 0, load_param(p.to.variance, index)};
        if (p.flags & GIVEN_IS_UNBIASED) given.variance *= (count - 1) / count;
    } else {
        given = merged(p, p.to.moments, index);
    }
    return around(p, given.mean, given.remainder, given.variance, given.count);
}

// y_scale and y_shift start as the scale and the shift.
DEVICE void load_affine(const Params& p, u64 index, Channel& channel) {
    channel.y_scale = p.to.scale ? load_param(p.to.scale, index) : 1;
    channel.y_shift = p.to.shift ? load_param(p.to.shift, index) : 0;
}

struct Measured {
    Statistics statistics;
    bool needs_f64, needs_recompute;
};

// From the sums of the magnified d and of its square.
DEVICE Measured finish_moments(const Params& p, const Channel& channel, Sums sums) {
    const double count = valid_count(p), unshrink = count > 0 ? 1 / (count * p.shrink) : 0;
    const double offset = sums.first * unshrink, square = sums.second * unshrink;
    const double difference = square - offset * offset, variance = difference < 0 ? 0 : difference;
    const double demagnify = 1 / channel.magnification, pivot = channel.statistics.center;
    return {around(p, pivot, offset * demagnify, variance * demagnify * demagnify, count),
            !is_finite(square) || is_tiny(square), square > MOST_CANCELLATION * variance};
}

// Turns the scale and the shift into the coefficients of d. Returns whether they need f64.
DEVICE bool prepare_y(Channel& channel) {
    const Statistics& statistics = channel.statistics;
    channel.y_scale *= statistics.inverse;
    channel.y_shift -= statistics.remainder * channel.y_scale;
    // However small y_scale is, its rounding is lost in the bound on y. It is a factor of dx,
    // though.
    return !is_moderate(statistics.center) || !is_moderate(statistics.inverse) ||
           is_tiny(statistics.inverse) || !is_moderate(channel.y_scale) ||
           !is_moderate(channel.y_shift) || (BACKWARD && is_subnormal_float(channel.y_scale));
}

// Backward sums g times about the normalised d. In float that is made larger still: gradients are
// small, and so is the normalised d of a channel whose variance is far below epsilon.
DEVICE double gradient_magnification(const Statistics& statistics) {
    return power_of_two(statistics.inverse) * (DTYPE == F64 ? 1 : 0x1p32);
}

// A lower bound on the mean size of the terms that the gradients are made of.
DEVICE double gradient_size(const GradSums& sums) {
    return fmax(fabs(sums.dshift), fabs(sums.dscale)) / sums.count;
}

struct Summed {
    GradSums sums;
    bool needs_f64;
};

// From the sums of g and of g times the magnified d.
DEVICE Summed finish_grad_sums(const Params& p, const Channel& channel, Sums sums) {
    const Statistics& statistics = channel.statistics;
    const double count = valid_count(p), unshrink = 1 / p.shrink;
    if (count == 0) return {};
    const double demagnify =
        channel.magnification == 0 ? 0 : statistics.inverse / channel.magnification;
    const double dshift = sums.first * unshrink, products = sums.second * unshrink * demagnify;
    const GradSums all = {count, dshift,
                          products - statistics.remainder * statistics.inverse * dshift};
    // Products that vanish even when magnified are too small for a float dscale, but not for a
    // record.
    const double typical = sums.first * sqrt(fabs(statistics.variance)) * channel.magnification;
    const bool vanished = p.to.sums && (is_tiny(typical) || is_tiny(sums.second));
    return {all, !is_finite(dshift + products) || is_tiny(gradient_size(all)) || vanished};
}

// Sets the coefficients of dx. Returns whether they need f64.
DEVICE bool prepare_dx(Channel& channel, const GradSums& sums) {
    const Statistics& statistics = channel.statistics;
    const double projection = sums.dscale / sums.count, size = gradient_size(sums);
    channel.dx_slope = -projection * statistics.inverse;
    channel.dx_offset = -sums.dshift / sums.count - statistics.remainder * channel.dx_slope;
    // Either may be as small as it likes, if what float drops of it is nothing beside the terms.
    return !is_moderate(projection) || !is_moderate(channel.dx_slope) ||
           !is_moderate(channel.dx_offset) || is_tiny(size) || is_tiny(size * statistics.inverse);
}

DEVICE void update_running(const Params& p, u64 index, const Statistics& batch) {
    const double degrees = batch.count - (p.flags & UNBIASED ? 1 : 0);
    const double variance = batch.variance * (batch.count / degrees);
    const double news[2] = {batch.center + batch.remainder, variance};
    const bool usable =
        batch.count > 0 && is_finite(to_param(news[0])) && is_finite(to_param(news[1]));
    const u64* before = p.to.batches_before;
    const double weight = before ? 1 / (double(at(before)) + 1) : p.weight;
    const double olds[2] = {load_param(p.to.running[0], index), load_param(p.to.running[1], index)};
    UNROLL for (int i = 0; i < 2; ++i) {
        const double blend = (1 - weight) * olds[i] + weight * news[i];
        store_param(p.to.updated[i], index, usable ? blend : olds[i]);
    }
}

// Writes whatever the call keeps of the batch's statistics.
DEVICE void record_statistics(const Params& p, u64 index, const Statistics& batch) {
    if (p.to.updated[0]) update_running(p, index, batch);
    if (p.to.saved) {
        auto save = [&](SavedArray array, double value) {
            store_param(p.to.saved, array * p.walk.channels + index, value);
        };
        save(SAVED_MEAN, batch.center);
        save(SAVED_REMAINDER, batch.remainder);
        save(SAVED_VARIANCE, batch.variance);
        save(SAVED_INVERSE, batch.inverse);
    }
    if (REDUCES && p.to.moments) {
        const double mean = batch.center + batch.remainder;
        const double remainder = (batch.center - mean) + batch.remainder;
        at(p.to.moments + index) = {batch.count, mean, remainder, batch.variance};
    }
}

DEVICE void record_gradient(char* array, u64 index, double value, u64 add) {
    if (array) store_param(array, index, add ? load_param(array, index) + value : value);
}

DEVICE void record_sums(const Params& p, u64 index, const GradSums& sums) {
    record_gradient(p.to.dscale, index, sums.dscale, p.flags & ADD_TO_DSCALE);
    record_gradient(p.to.dshift, index, sums.dshift, p.flags & ADD_TO_DSHIFT);
    if (p.to.sums) at(p.to.sums + index) = sums;
}

// Adds one to the counter unless the batch was empty. One thread of the grid does it.
DEVICE void count_batch(const Params& p) {
    bool has_values = !p.to.moments && valid_count(p) > 0;
    NO_UNROLL for (u64 i = 0; p.to.moments && !has_values && i < p.ranks * p.walk.channels; ++i) {
        has_values = at(p.to.moments + i).count > 0;
    }
    if (has_values && at(p.to.batches) != ~0ull) ++at(p.to.batches);
}
