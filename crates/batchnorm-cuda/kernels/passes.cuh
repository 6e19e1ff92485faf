// The passes, a group of channels at a time: the steps, and the choice of float or double.

// The pivot is the mean of this many values. More make a second sweep rarer, and cost loads.
constexpr int SAMPLES = 8;

// Sums of squares more than this many times the variance have lost too much to cancellation.
constexpr double MOST_CANCELLATION = 4;

// A float sweep finds the mean to 3e-6 of the deviation at worst, and the scale multiplies that
// error into y. Above this scale it could break the contract.
constexpr double LARGE_SCALE = 3;

struct Group {
    const Params& p;
    const Tile tile;
    Team& team;
    // Whether this thread is the leader of a channel, and which.
    const bool leads;
    const u64 index;
    // Whether the group runs in double. Once it does, it stays so.
    bool wide = DTYPE == F64;

    DEVICE Group(const Params& p, u64 group, Team& team)
        : p(p), tile(p, group), team(team),
          leads(crew_member(p.walk) == 0 && crew_channel(p.walk) < tile.channels),
          index(tile.first_channel + crew_channel(p.walk)) {}

    DEVICE Channel& led() const { return tile.channel(crew_channel(p.walk)); }
    DEVICE bool records() const { return leads && tile.rank == 0; }

    // Also the barrier after which all threads see what the leaders wrote.
    DEVICE void widen_if(bool needed) { wide = __syncthreads_or(needed) || wide; }

    DEVICE void load_affine() const {
        led().gain = p.to.scale ? load_param(p.to.scale, index) : 1;
        led().bias = p.to.shift ? load_param(p.to.shift, index) : 0;
    }

    // The mean of values from all over the channel. Their spacing is irrational, so as not to keep
    // step with the image's rows or the batch.
    DEVICE double sample_pivot() const {
        const Walk& walk = p.walk;
        if (walk.positions == 0) return 0;
        Vector samples[SAMPLES];
        UNROLL for (int i = 0; i < SAMPLES; ++i) {
            const u64 position = __umul64hi((i + 1) * 0x9e3779b97f4a7c15ull, walk.positions);
            const u64 offset = tile.channel_offset(X, index) + tile.position_offset(X, position) +
                               (2 * i + 1) * walk.span / (2 * SAMPLES);
            samples[i] = load_vector(tile.address(X, offset), 1);
        }
        const double first = element<double>(samples[0], 0);
        double gaps = 0;
        UNROLL for (int i = 1; i < SAMPLES; ++i) gaps += element<double>(samples[i], 0) - first;
        return to_param(first + gaps / SAMPLES);
    }

    // Measures each channel around its center. The center that this leaves is the parameter value
    // nearest to the mean, and no stored value is nearer, so one more sweep is always enough.
    DEVICE void measure() {
        const double unshrink = p.count > 0 ? 1 / (p.count * p.shrink) : 0;
        bool recentered = false;
        NO_UNROLL while (true) {
            const Sums sums = wide || BACKWARD ? reduce<double, MEASURING, MomentsStep>(tile, team)
                                               : reduce<float, MEASURING, MomentsStep>(tile, team);
            const double offset = sums.first * unshrink, square = sums.second * unshrink;
            const double difference = square - offset * offset;
            const double variance = difference < 0 ? 0 : difference;
            // Moments that the caller takes away may later meet any epsilon.
            const double padded = p.to.moments ? variance : variance + p.epsilon;
            const bool vanishing = is_tiny(variance) || (padded < TINY && p.count > 0);
            const bool out_of_range = !is_finite(square) || vanishing;
            if (!wide && __syncthreads_or(leads && out_of_range)) {
                wide = true;
                recentered = false;
                continue;
            }
            if (leads) {
                led().statistics = around(p, led().statistics.center, offset, variance, p.count);
            }
            const bool cancelled = leads && square > MOST_CANCELLATION * variance;
            if (!__syncthreads_or(cancelled) || recentered) return;
            recentered = true;
        }
    }

    DEVICE void forward() {
        if (leads) {
            if (REDUCES) led().statistics.center = sample_pivot();
            load_affine();
        }
        if (REDUCES) {
            widen_if(leads && fabs(led().gain) > LARGE_SCALE);
            measure();
        }
        Statistics batch;
        bool fits = true;
        if (leads) {
            batch = REDUCES ? led().statistics : given_statistics(p, index);
            // Inference measures the batch only to update the running statistics.
            led().statistics = REDUCES && p.to.mean ? given_statistics(p, index) : batch;
            fits = prepare_line(led());
        }
        widen_if(!fits);
        if (records()) record_statistics(p, index, batch);
        if (!p.to.tensors[Y]) return;
        wide ? write<double, ApplyStep>(tile) : write<float, ApplyStep>(tile);
    }

    DEVICE GradSums sum_gradients() {
        NO_UNROLL while (true) {
            const Sums sums = wide ? reduce<double, SUMMING, GradSumsStep>(tile, team)
                                   : reduce<float, SUMMING, GradSumsStep>(tile, team);
            const double dshift = sums.first / p.shrink;
            double dscale = sums.second / p.shrink;
            bool out_of_range = false;
            if (leads && p.count > 0) {
                const Statistics& statistics = led().statistics;
                // The products are of about this size, and may have vanished in float.
                const double spread = sqrt(statistics.variance) * statistics.inverse;
                const double product = sums.first * (spread > 0 ? spread : 1);
                const bool vanishing = is_tiny(product) || is_tiny(sums.second);
                out_of_range = !is_finite(dshift + dscale) || vanishing;
                dscale -= statistics.remainder * statistics.inverse * dshift;
            }
            if (wide || !__syncthreads_or(out_of_range)) return {p.count, dshift, dscale};
            wide = true;
        }
    }

    DEVICE void backward() {
        if (leads) {
            led().statistics = given_statistics(p, index);
            load_affine();
        }
        if (REDUCES && DTYPE != F64 && p.to.saved) {
            // Float could not hold this inverse deviation, nor the variance that it came from.
            widen_if(leads && led().statistics.inverse > 0x1p127);
            if (wide) measure();
        }
        widen_if(leads && !prepare_line(led()));

        GradSums sums;
        if (REDUCES) {
            sums = sum_gradients();
        } else if (leads && !(p.flags & FROZEN)) {
            sums = at(p.to.sums + index);
        }
        widen_if(leads && !(p.flags & FROZEN) && !prepare_gradient(led(), sums));
        if (REDUCES && records()) record_sums(p, index, sums);
        if (!p.to.tensors[DX] && !p.to.tensors[DADDEND]) return;
        wide ? write<double, GradApplyStep>(tile) : write<float, GradApplyStep>(tile);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    batchnorm(const __grid_constant__ Params p) {
    Team team;
    const u32 teams = p.walk.teams;
    NO_UNROLL for (u64 index = blockIdx.x % teams; index < p.walk.groups; index += teams) {
        Group group(p, index, team);
        BACKWARD ? group.backward() : group.forward();
        if (!UNIFORM && index + 1 == p.walk.groups) {
            group.tile.zero_padding(BACKWARD ? DX : Y);
            if (BACKWARD) group.tile.zero_padding(DADDEND);
        }
        // The next group's channels take the place of this one's.
        __syncthreads();
    }
    if (!BACKWARD && p.to.batches && blockIdx.x == 0 && threadIdx.x == 0) count_batch(p);
}
