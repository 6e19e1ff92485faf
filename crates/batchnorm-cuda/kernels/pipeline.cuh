// The pipeline: training on dense, aligned tensors, with loads and stores that overlap.
//
// A team takes one channel block after another, as in the general kernel, and each thread keeps its
// first rows in shared memory. But one loop, the *turnover*, writes a kept row of the old channel
// block, starts to copy the new one's row into its place, and sums the rows that have arrived. Rows
// that do not fit are summed last and read again first, backwards, while the L2 cache has them.
//
// It runs in float and sums once. It stops at a channel block that needs f64 or a second sweep,
// before it has written anything of it, and leaves that one to the general kernel.

// The stages of copies that are under way while an older one is summed. One stage would leave
// memory idle while it is summed.
constexpr int STAGES = 2;

struct Pipeline {
    const Params& p;
    const Walk& walk;
    Team& team;
    const u32 column, first_position;
    const int iterations, kept;
    // Shared memory has two sets of channels: one is prepared while the other is finished.
    u32 set = 0;

    DEVICE Pipeline(const Params& p, Team& team)
        : p(p),
          walk(p.walk),
          team(team),
          column(MIXED ? threadIdx.x % walk.width : 0),
          first_position(team_rank(walk) * walk.rows +
                         (MIXED ? threadIdx.x / walk.width : threadIdx.x)),
          iterations(iterations_from(walk, first_position)),
          kept(min(int(walk.kept), iterations)) {}

    // The rows of a stage, and those that are loaded at once when they are not kept.
    static DEVICE int stage_rows() { return BACKWARD ? 2 : 4; }
    static DEVICE int loaded_rows() { return BACKWARD || ADDS_RESIDUAL ? 4 : 8; }

    // Global memory. A tensor has fewer than 2^31 vectors.

    DEVICE uint4* vector(Tensor tensor, u32 block, int iteration) const {
        const u32 position = first_position + iteration * (walk.team * walk.rows);
        const u32 index =
            MIXED ? block * walk.width + column + position * walk.pitch
                  : block * walk.pitch + position + slow_index(walk, position) * walk.gap;
        return reinterpret_cast<uint4*>(p.to.tensors[tensor]) + index;
    }

    // The byte that `Tile::relu_mask` has for `thread`.
    DEVICE u8* relu_mask(u32 block, int iteration, u32 thread) const {
        const u32 round = team_rank(walk) + iteration * walk.team;
        return p.to.workspace + (block * walk.relu_mask_pitch + round * THREADS + thread);
    }

    // Shared memory. A kept row has each thread's x, then its dy, then the word with its ReLU mask.

    template <class T> DEVICE T* stashed(int iteration, int part) const {
        const u32 row_bytes = BACKWARD ? 2 * VECTOR_BYTES + (RELU_MASK ? 4 : 0) : VECTOR_BYTES;
        char* start = shared_memory() + walk.stash_at;
        start += (iteration * row_bytes + part * VECTOR_BYTES) * THREADS;
        return reinterpret_cast<T*>(start) + threadIdx.x;
    }

    DEVICE Channel& channel(u32 in_set, u32 local) const {
        return at(reinterpret_cast<Channel*>(shared_memory()) + in_set * walk.block_channels +
                  local);
    }

    // Lane by lane, so that a warp reads adjacent ones.
    DEVICE Coefficients<float>& coefficients(u32 in_set, u32 of_column, u32 lane) const {
        auto* all = reinterpret_cast<Coefficients<float>*>(shared_memory() + walk.coefficients_at);
        return at(all + in_set * walk.block_channels + (MIXED ? lane * walk.width + of_column : 0));
    }

    DEVICE Steps<float> steps(u32 in_set) const {
        Steps<float> steps;
        steps.slope = float(p.slope);
        UNROLL for (int lane = 0; lane < LANES; ++lane) steps.of[lane] =
            coefficients(in_set, column, lane);
        return steps;
    }

    // Rows.

    DEVICE void start_stage(u32 block, int first) const {
        UNROLL for (int i = 0; i < stage_rows(); ++i) {
            if (first + i < kept) start_row(block, first + i);
        }
        commit_copies();
    }

    DEVICE void start_row(u32 block, int iteration) const {
        start_copy(stashed<uint4>(iteration, 0), vector(X, block, iteration));
        if (BACKWARD) start_copy(stashed<uint4>(iteration, 1), vector(DY, block, iteration));
        if (BACKWARD && RELU_MASK) {
            // A word is the least that can be copied.
            const u8* word = relu_mask(block, iteration, threadIdx.x & ~3u);
            start_copy(stashed<u32>(iteration, 2), reinterpret_cast<const u32*>(word));
        }
    }

    DEVICE Inputs recall(int iteration) const {
        Inputs in = {vector_of(at(stashed<uint4>(iteration, 0)))};
        if (BACKWARD) in.dy = vector_of(at(stashed<uint4>(iteration, 1)));
        if (BACKWARD && RELU_MASK) {
            in.relu_mask = at(reinterpret_cast<u8*>(stashed<u32>(iteration, 2)) + threadIdx.x % 4);
        }
        return in;
    }

    template <Sweep SWEEP> DEVICE Vector load(Tensor tensor, u32 block, int iteration) const {
        const uint4* from = vector(tensor, block, iteration);
        return vector_of(SWEEP == WRITING ? load_last(from) : load_now(from));
    }

    template <Sweep SWEEP> DEVICE Inputs fetch(u32 block, int iteration) const {
        Inputs in = {load<SWEEP>(X, block, iteration)};
        if (BACKWARD) in.dy = load<SWEEP>(DY, block, iteration);
        if (BACKWARD && RELU_MASK)
            in.relu_mask = load_now(relu_mask(block, iteration, threadIdx.x));
        if (SWEEP == WRITING && ADDS_RESIDUAL)
            in.residual = load<SWEEP>(RESIDUAL, block, iteration);
        return in;
    }

    static DEVICE void add(const Steps<float>& steps, const Inputs& in,
                           Pair<float> (&sums)[MAX_LANES]) {
        BACKWARD ? steps.grad_sums(in, sums) : steps.moments(in, sums);
    }

    DEVICE void write(const Steps<float>& steps, const Inputs& in, u32 block, int iteration) const {
        auto store = [&](Tensor tensor, const Vector& values) {
            store_last(vector(tensor, block, iteration), words_of(values));
        };
        if (BACKWARD) {
            float dx[MAX_LANES], dresidual[MAX_LANES];
            steps.grad_apply(p, in, dx, dresidual);
            store(DX, rounded(dx));
            if (WRITES_DRESIDUAL) store(DRESIDUAL, rounded(dresidual));
        } else {
            const Vector y = steps.apply(in);
            store(Y, y);
            if (RELU_MASK)
                at(relu_mask(block, iteration, threadIdx.x)) = u8(relu_mask_of_own<float>(y));
        }
    }

    // Loops.

    // Writes the kept rows of `old`, and sums those of `next`; or does one of the two. With nothing
    // to write, the first stages have been started already.
    template <bool WRITES, bool SUMS>
    DEVICE void turn_over(u32 old, u32 next, Pair<float> (&sums)[MAX_LANES]) const {
        const int rows = stage_rows(), lag = SUMS ? STAGES * rows : 0;
        const Steps<float> writing = steps(set ^ 1), summing = steps(set);
        // The residual is not kept, so it is loaded a stage ahead.
        Vector residuals[MAX_UNROLLED] = {};
        auto load_residual = [&](int i, int iteration) {
            if (WRITES && ADDS_RESIDUAL && iteration < kept) {
                residuals[i] = load<WRITING>(RESIDUAL, old, iteration);
            }
        };
        UNROLL for (int i = 0; i < rows; ++i) load_residual(i, i);
        NO_UNROLL for (int first = WRITES ? 0 : lag; first < kept + lag; first += rows) {
            UNROLL for (int i = 0; i < rows; ++i) {
                if (first + i >= kept) break;
                if (WRITES) {
                    Inputs in = recall(first + i);
                    if (ADDS_RESIDUAL) in.residual = residuals[i];
                    write(writing, in, old, first + i);
                    load_residual(i, first + i + rows);
                }
                if (SUMS) start_row(next, first + i);
            }
            if (!SUMS) continue;
            commit_copies();
            await_copies<STAGES>();
            UNROLL for (int i = 0; i < rows; ++i) {
                if (u32(first - lag + i) < u32(kept)) add(summing, recall(first - lag + i), sums);
            }
        }
    }

    DEVICE void sum_unkept(u32 block, Pair<float> (&sums)[MAX_LANES]) const {
        const int rows = BACKWARD ? loaded_rows() : 8;
        const Steps<float> summing = steps(set);
        NO_UNROLL for (int begin = kept; begin < iterations; begin += RUN) {
            const int end = min(begin + int(RUN), iterations);
            Pair<float> run[MAX_LANES] = {};
            NO_UNROLL for (int first = begin; first < end; first += rows) {
                Inputs inputs[MAX_UNROLLED];
                UNROLL for (int i = 0; i < rows; ++i) {
                    inputs[i] = fetch<SUMMING>(block, min(first + i, end - 1));
                }
                UNROLL for (int i = 0; i < rows; ++i) {
                    if (i == 0 || first + i < end) add(summing, inputs[i], run);
                }
            }
            UNROLL for (int lane = 0; lane < LANES; ++lane) {
                sums[lane].first += run[lane].first;
                sums[lane].second += run[lane].second;
            }
        }
    }

    DEVICE void write_unkept(u32 block) const {
        const Steps<float> writing = steps(set ^ 1);
        NO_UNROLL for (int last = iterations - 1; last >= kept; last -= loaded_rows()) {
            Inputs inputs[MAX_UNROLLED];
            UNROLL for (int i = 0; i < loaded_rows(); ++i) {
                inputs[i] = fetch<WRITING>(block, max(last - i, kept));
            }
            UNROLL for (int i = 0; i < loaded_rows(); ++i) {
                if (i == 0 || last - i >= kept) write(writing, inputs[i], block, last - i);
            }
        }
    }

    // Channels.

    // The first half of the block has the sub-warps, so the second is free to wait for these loads.
    DEVICE void prepare(u32 block, u32 in_set) const {
        const u32 local = threadIdx.x - THREADS / 2;
        if (local >= walk.block_channels || block >= walk.channel_blocks) return;
        const u64 index = block * walk.block_channels + local;
        Channel fresh = {};
        load_affine(p, index, fresh);
        if (BACKWARD) {
            fresh.statistics = given_statistics(p, index);
            fresh.magnification = gradient_magnification(fresh.statistics);
        } else {
            choose_pivot(p, index, fresh);
        }
        channel(in_set, local) = fresh;
        coefficients(in_set, local / LANES, local % LANES) = coefficients_of<float>(fresh);
    }

    // This lane's share of the block's sums for its sub-warp's channel.
    DEVICE Sums block_share(Pair<float> (&sums)[MAX_LANES]) const {
        const int distinct = MIXED ? LANES : 1;
        join_alike_lanes(sums);
        NO_UNROLL for (u32 distance = WARP / 2; distance >= walk.width; distance /= 2) {
            UNROLL for (int lane = 0; lane < distinct; ++lane) {
                sums[lane].first += __shfl_xor_sync(~0u, sums[lane].first, distance);
                sums[lane].second += __shfl_xor_sync(~0u, sums[lane].second, distance);
            }
        }
        auto of_warp = [&](u32 warp, u32 local) -> Pair<float>& {
            auto* all = reinterpret_cast<Pair<float>*>(shared_memory() + walk.warp_sums_at);
            return at(all + warp * walk.block_channels + local);
        };
        UNROLL for (int lane = 0; lane < distinct && threadIdx.x % WARP < walk.width; ++lane) {
            of_warp(threadIdx.x / WARP, column * distinct + lane) = sums[lane];
        }
        __syncthreads();
        Sums share = {};
        const u32 local = sub_warp_channel(walk),
                  warps = local < walk.block_channels ? THREADS / WARP : 0;
        NO_UNROLL for (u32 warp = sub_warp_lane(walk); warp < warps; warp += walk.sub_warp) {
            const Pair<float> part = of_warp(warp, local);
            share.first += double(part.first) * p.shrink;
            share.second += double(part.second) * p.shrink;
        }
        return share;
    }

    // From the sums to the coefficients. Returns whether every channel passed its checks.
    DEVICE bool finish(u32 block, Pair<float> (&sums)[MAX_LANES]) {
        const Sums share = block_share(sums);
        prepare(block + walk.teams, set ^ 1);
        const Sums total = team.total(p, walk.block_channels, share);

        const u32 local = sub_warp_channel(walk);
        const bool is_lane_0 = sub_warp_lane(walk) == 0 && local < walk.block_channels;
        Channel done = {};
        Summed summed = {};
        bool failed = false;
        if (is_lane_0) {
            done = channel(set, local);
            if (BACKWARD) {
                summed = finish_grad_sums(p, done, total);
                failed = summed.needs_f64 | prepare_y(done) | prepare_dx(done, summed.sums);
            } else {
                const Measured measured = finish_moments(p, done, total);
                done.statistics = measured.statistics;
                failed = measured.needs_f64 | measured.needs_recompute | prepare_y(done);
            }
            coefficients(set, local / LANES, local % LANES) = coefficients_of<float>(done);
        }
        if (__syncthreads_or(failed)) return false;
        if (is_lane_0 && team_rank(walk) == 0) {
            const u64 index = block * walk.block_channels + local;
            BACKWARD ? record_sums(p, index, summed.sums)
                     : record_statistics(p, index, done.statistics);
        }
        set ^= 1;
        return true;
    }

    // Takes the team's channel blocks from `block` on. Returns the first that it has not done.
    DEVICE u32 run(u32 block) {
        // These travel while the pivots do, so a small call waits for memory once.
        UNROLL for (int stage = 0; stage < STAGES; ++stage)
            start_stage(block, stage * stage_rows());
        prepare(block, set);
        __syncthreads();
        Pair<float> sums[MAX_LANES] = {};
        turn_over<false, true>(block, block, sums);
        NO_UNROLL while (true) {
            sum_unkept(block, sums);
            if (!finish(block, sums)) return block;
            write_unkept(block);
            const u32 old = block;
            block += walk.teams;
            if (block >= walk.channel_blocks) {
                turn_over<true, false>(old, old, sums);
                return block;
            }
            UNROLL for (int lane = 0; lane < LANES; ++lane) sums[lane] = {};
            turn_over<true, true>(old, block, sums);
        }
    }
};
