// The general kernel's sweeps over a channel block: those that sum, and the one that writes.

// Adds this lane's share of a run's sums for its sub-warp's channel, times `shrink`, to `share`.
template <class Real>
DEVICE void add_run(const Tile& tile, Pair<Real> (&sums)[MAX_LANES], int lane, Sums& share) {
    const Walk& walk = tile.walk;
    // A slot for each lane, or for each thread if its lanes share a channel.
    const u32 per_thread = MIXED ? LANES : 1, span = walk.span / (LANES / per_thread);
    const u32 filled = MIXED ? lanes<Real>() : 1;
    join_alike_lanes(sums);
    Pair<Real>* slots = reinterpret_cast<Pair<Real>*>(shared_memory() + walk.slots_at);
    UNROLL for (u32 i = 0; i < filled; ++i) at(slots + threadIdx.x * filled + i) = sums[i];
    __syncthreads();

    const u32 channel = sub_warp_channel(walk);
    const u32 count = walk.rows * walk.width * per_thread / walk.block_channels;
    if (channel < tile.channels) {
        // The channel has `span` slots in every `period`. Counting through them saves divisions.
        const u32 period = walk.block_channels * span, first = sub_warp_lane(walk);
        const u32 leap = walk.sub_warp / span * period, creep = walk.sub_warp % span;
        u32 start = first / span * period + channel * span, within = first % span;
        NO_UNROLL for (u32 i = first; i < count; i += walk.sub_warp) {
            const u32 slot = start + within;
            start += within + creep < span ? leap : leap + period;
            within += within + creep < span ? creep : creep - span;
            if (filled < per_thread && slot % per_thread != u32(lane)) continue;
            const Pair<Real> part = at(slots + slot / (per_thread / filled));
            share.first += double(part.first) * tile.p.shrink;
            share.second += double(part.second) * tile.p.shrink;
        }
    }
    __syncthreads();
}

// Sets in `seen` the bits that are set in the lanes of x that count.
DEVICE void add_valid_bits(const Inputs& in, Vector& seen) {
    UNROLL for (int word = 0; word < 4; ++word) {
        auto ones = [&](int lane) { return is_valid(in, lane) ? ~0u : 0; };
        const u32 halves = (ones(2 * word) & 0xffffu) | ones(2 * word + 1) << 16;
        seen.words[word] |= in.x.words[word] & (element_size() == 2 ? halves : ones(word));
    }
}

// Around a pivot of zero, squares can vanish in float, and the channel would pass for dead. Such a
// lane gets the least sum there is, which asks for f64.
template <class Real>
DEVICE void expose_vanished(const Steps<Real>& steps, const Vector& seen,
                            Pair<Real> (&sums)[MAX_LANES]) {
    UNROLL for (int lane = 0; sizeof(Real) == 4 && DTYPE != F16 && lane < lanes<Real>(); ++lane) {
        const bool vanished =
            steps.of[lane].magnified_center == 0 && element<Real>(seen, lane) != 0;
        if (vanished && sums[lane].second == 0) sums[lane].second = 0x1p-149f;
    }
}

// Each sub-warp's totals over the whole channel block. The whole team must call this.
template <class Real, Sweep SWEEP> DEVICE Sums reduce(const Tile& tile, Team& team) {
    Sums share = {};
    NO_UNROLL for (int lane = 0; lane < LANES; lane += lanes<Real>()) {
        NO_UNROLL for (u32 begin = 0; begin < tile.walk.iterations; begin += RUN) {
            const Steps<Real> steps = tile.steps<Real>(lane);
            Pair<Real> sums[MAX_LANES] = {};
            Vector seen = {};
            const u32 end = min(begin + RUN, tile.iterations);
            tile.sweep<Real, SWEEP>(begin, end, lane, [&](const Inputs& in, u32) {
                SWEEP == MEASURING ? steps.moments(in, sums) : steps.grad_sums(in, sums);
                add_valid_bits(in, seen);
            });
            if (SWEEP == MEASURING) expose_vanished(steps, seen, sums);
            add_run(tile, sums, lane, share);
        }
    }
    return team.total(tile.p, tile.channels, share);
}

// y, and its ReLU mask for backward.
template <class Real>
DEVICE void write_y(const Tile& tile, const Steps<Real>& steps, const Inputs& in, u32 iteration,
                    int lane) {
    const Vector y = steps.apply(in);
    tile.store<Real>(Y, iteration, lane, in.valid, y);
    if (RELU_MASK && tile.p.to.workspace) {
        const u32 earlier = lane > 0 ? at(tile.relu_mask(iteration)) : 0;
        at(tile.relu_mask(iteration)) = u8(earlier | relu_mask_of_own<Real>(y) << lane);
    }
}

template <class Real>
DEVICE void write_gradients(const Tile& tile, const Steps<Real>& steps, const Inputs& in,
                            u32 iteration, int lane) {
    auto give = [&](Tensor tensor, Flag add, Real (&values)[MAX_LANES]) {
        if (!tile.p.to.tensors[tensor]) return;
        if (tile.p.flags & add) {
            const Vector old = tile.load<Real>(tensor, iteration, lane);
            UNROLL for (int i = 0; i < lanes<Real>(); ++i) values[i] += element<Real>(old, i);
        }
        tile.store<Real>(tensor, iteration, lane, in.valid, rounded(values));
    };
    Real dx[MAX_LANES], dresidual[MAX_LANES];
    steps.grad_apply(tile.p, in, dx, dresidual);
    give(DX, ADD_TO_DX, dx);
    give(DRESIDUAL, ADD_TO_DRESIDUAL, dresidual);
}

template <class Real> DEVICE void write(const Tile& tile) {
    NO_UNROLL for (int lane = 0; lane < LANES; lane += lanes<Real>()) {
        const Steps<Real> steps = tile.steps<Real>(lane);
        auto body = [&](const Inputs& in, u32 iteration) {
            BACKWARD ? write_gradients(tile, steps, in, iteration, lane)
                     : write_y(tile, steps, in, iteration, lane);
        };
        // The rows that must be read again, then those that were kept.
        const u32 kept = min(tile.kept<Real>(), tile.iterations);
        NO_UNROLL for (u32 begin = kept, end = tile.iterations; end > 0; end = begin, begin = 0) {
            tile.sweep<Real, WRITING>(begin, end, lane, body);
        }
    }
}
