// The general kernel: a pass over one channel block, and the choice of float or double.

struct ChannelBlock {
    const Params& p;
    const Tile tile;
    Team& team;
    // Whether this thread is lane 0 of a channel's sub-warp, and which channel that is.
    const bool is_lane_0;
    const u64 index;
    // Once any channel needs f64, all of them run in it to the end.
    bool needs_f64 = DTYPE == F64;

    DEVICE ChannelBlock(const Params& p, u64 channel_block, Team& team)
        : p(p), tile(p, channel_block), team(team),
          is_lane_0(sub_warp_lane(p.walk) == 0 && sub_warp_channel(p.walk) < tile.channels),
          index(tile.first_channel + sub_warp_channel(p.walk)) {}

    DEVICE Channel& channel() const { return tile.channel(sub_warp_channel(p.walk)); }
    DEVICE bool records() const { return is_lane_0 && team_rank(p.walk) == 0; }

    // Also the barrier after which all threads see what each lane 0 wrote.
    DEVICE void use_f64_if(bool needed) { needs_f64 = __syncthreads_or(needed) || needs_f64; }

    // Measures each channel around its center. The center that this leaves is the parameter value
    // nearest to the mean, and no stored value is nearer, so one more sweep is always enough.
    DEVICE void measure() {
        bool recentered = false;
        NO_UNROLL while (true) {
            const Sums sums = needs_f64 || BACKWARD ? reduce<double, MEASURING>(tile, team)
                                                    : reduce<float, MEASURING>(tile, team);
            Measured measured = {};
            if (is_lane_0) measured = finish_moments(p, channel(), sums);
            if (!needs_f64 && __syncthreads_or(measured.needs_f64)) {
                needs_f64 = true;
                recentered = false;
                continue;
            }
            if (is_lane_0) channel().statistics = measured.statistics;
            if (!__syncthreads_or(measured.needs_recompute) || recentered) return;
            recentered = true;
        }
    }

    DEVICE void forward() {
        if (is_lane_0) {
            if (REDUCES) choose_pivot(p, index, channel());
            load_affine(p, index, channel());
        }
        if (REDUCES) {
            __syncthreads();
            measure();
        }
        // Left unset in the other lanes, it would take registers all through the kernel.
        Statistics batch = {};
        if (is_lane_0) {
            batch = REDUCES ? channel().statistics : given_statistics(p, index);
            // Inference measures the batch only to update the running statistics.
            channel().statistics = REDUCES && p.to.mean ? given_statistics(p, index) : batch;
        }
        use_f64_if(is_lane_0 && prepare_y(channel()));
        if (records()) record_statistics(p, index, batch);
        if (!p.to.tensors[Y]) return;
        needs_f64 ? write<double>(tile) : write<float>(tile);
    }

    DEVICE GradSums sum_gradients() {
        NO_UNROLL while (true) {
            const Sums sums = needs_f64 ? reduce<double, SUMMING>(tile, team)
                                        : reduce<float, SUMMING>(tile, team);
            Summed summed = {};
            if (is_lane_0) summed = finish_grad_sums(p, channel(), sums);
            if (needs_f64 || !__syncthreads_or(summed.needs_f64)) return summed.sums;
            needs_f64 = true;
        }
    }

    DEVICE void backward() {
        if (is_lane_0) {
            channel().statistics = given_statistics(p, index);
            channel().magnification = 1;
            load_affine(p, index, channel());
        }
        if (REDUCES && DTYPE != F64 && p.to.saved) {
            // Float could not hold this inverse deviation, nor the variance that it came from.
            use_f64_if(is_lane_0 && channel().statistics.inverse > 0x1p127);
            if (needs_f64) measure();
        }
        if (REDUCES && is_lane_0)
            channel().magnification = gradient_magnification(channel().statistics);
        use_f64_if(is_lane_0 && prepare_y(channel()));

        GradSums sums = {};
        if (REDUCES) {
            sums = sum_gradients();
        } else if (is_lane_0 && !is_frozen(p)) {
            sums = merged(p, p.to.sums, index);
        }
        use_f64_if(is_lane_0 && !is_frozen(p) && prepare_dx(channel(), sums));
        if (REDUCES && records()) record_sums(p, index, sums);
        if (!p.to.tensors[DX] && !p.to.tensors[DRESIDUAL]) return;
        needs_f64 ? write<double>(tile) : write<float>(tile);
    }

    DEVICE void run() {
        BACKWARD ? backward() : forward();
        if (!UNIFORM && tile.channel_block + 1 == p.walk.channel_blocks) {
            tile.zero_padding(BACKWARD ? DX : Y);
            if (BACKWARD) tile.zero_padding(DRESIDUAL);
        }
        // The next channel block's channels take the place of this one's.
        __syncthreads();
    }
};
