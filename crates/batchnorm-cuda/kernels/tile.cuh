// One thread's share of a channel block, and the loop over it.
//
// A channel block is a matrix of `positions` rows, each `width` vectors wide. A thread keeps to one
// column, so each of its lanes stays with one channel, and takes every (team * rows)th row, one an
// iteration. The first `kept` of them stay in shared memory from the summing sweep to the writing.

enum Sweep { MEASURING, SUMMING, WRITING };

// How many rows this thread has, from `first` on.
DEVICE u32 iterations_from(const Walk& walk, u32 first) {
    if (walk.iterations == 0) return 0;
    const u64 last = first + u64(walk.iterations - 1) * (walk.team * walk.rows);
    return walk.iterations - (last >= walk.positions);
}

struct Tile {
    const Params& p;
    const Walk& walk;
    u64 channel_block, first_channel;
    // Fewer than `walk.block_channels` in the last channel block.
    u32 channels;
    // This thread's first lane: its channel within the block, and its place in that channel's span.
    // A folded row holds the channels several times, and there the index counts on past them.
    u32 channel_index, place;
    u32 first_position, iterations;

    DEVICE Tile(const Params& p, u64 channel_block)
        : p(p), walk(p.walk), channel_block(channel_block) {
        first_channel = channel_block * walk.block_channels;
        const u64 left = walk.channels - first_channel;
        channels = left < walk.block_channels ? u32(left) : walk.block_channels;
        const u32 row = threadIdx.x / walk.width;
        const u32 column = threadIdx.x % walk.width * LANES;
        channel_index = column / walk.span;
        place = column % walk.span;
        first_position = team_rank(walk) * walk.rows + row;
        const bool active = row < walk.rows && channel_index % walk.block_channels < channels;
        iterations = active ? iterations_from(walk, first_position) : 0;
    }

    DEVICE Channel& channel(u32 index) const {
        return at(reinterpret_cast<Channel*>(shared_memory()) + index);
    }

    // Here and below, `lane` is where a sweep that goes by lane has got to, and otherwise 0.
    template <class Real> DEVICE Steps<Real> steps(int lane) const {
        Steps<Real> steps;
        steps.slope = Real(p.slope);
        const u32 start = MIXED && by_lane<Real>() ? place + lane : place;
        u32 index = (channel_index + start / walk.span) % walk.block_channels;
        u32 within = start % walk.span;
        UNROLL for (int i = 0; i < lanes<Real>(); ++i) {
            steps.of[i] = coefficients_of<Real>(channel(index));
            if (MIXED && ++within == walk.span) {
                within = 0;
                index = index + 1 == walk.block_channels ? 0 : index + 1;
            }
        }
        return steps;
    }

    DEVICE u64 position(u32 iteration) const {
        const u32 stride = walk.team * walk.rows;
        return UNIFORM ? first_position + iteration * stride
                       : first_position + u64(iteration) * stride;
    }

    DEVICE u64 exact_offset(Tensor tensor, u32 iteration) const {
        return channel_offset(walk, tensor, first_channel + channel_index) + place +
               position_offset(walk, tensor, position(iteration));
    }

    // A ragged plane is covered by the aligned vectors that it touches. This is the index in the
    // plane of such a vector's first lane, which may lie before the plane or after it.
    DEVICE int plane_index(u32 iteration) const {
        const u32 skew = u32(exact_offset(X, iteration)) % LANES;
        return int(fast_index(walk, u32(position(iteration))) * LANES - skew);
    }

    // In elements, to this thread's vector of an iteration.
    DEVICE u64 offset(Tensor tensor, u32 iteration) const {
        const u64 exact = exact_offset(tensor, iteration);
        if (!RAGGED) return exact;
        // A vector that is all past its plane could be past the tensor too.
        return exact - exact % LANES - (plane_index(iteration) >= int(walk.plane) ? LANES : 0);
    }

    DEVICE u32 valid_lanes(u32 iteration) const {
        if (RAGGED) {
            const int index = plane_index(iteration);
            const int begin = max(-index, 0), end = max(min(int(walk.plane) - index, LANES), 0);
            return ((1u << end) - 1) >> begin << begin;
        }
        // Under a mask, mixed lanes share one position, and alike lanes have adjacent ones.
        const u32 bits = valid_bits(p, position(iteration) * walk.span + place);
        return MIXED ? -(bits & 1) : bits;
    }

    template <class Real> DEVICE Vector load(Tensor tensor, u32 iteration, int lane) const {
        return load_vector(address(p, tensor, offset(tensor, iteration) + lane), lanes<Real>());
    }

    template <class Real> DEVICE void store(Tensor tensor, u32 iteration, int lane, u32 valid,
                                            const Vector& vector) const {
        char* const to = address(p, tensor, offset(tensor, iteration) + lane);
        if (!RAGGED || valid == (1u << LANES) - 1) {
            store_vector(to, vector, lanes<Real>());
        } else {
            UNROLL for (int i = 0; i < lanes<Real>(); ++i) {
                if (valid >> i & 1) store_vector(to + i * element_size(), from_lane(vector, i), 1);
            }
        }
    }

    // The workspace has a byte of the ReLU mask for each vector: in the tensor's order, or else
    // channel block by channel block.
    DEVICE u8* relu_mask(u32 iteration) const {
        if (!RAGGED && !PIPELINE) return p.to.workspace + offset(X, iteration) / LANES;
        const u64 within = position(iteration) * walk.width + threadIdx.x % walk.width;
        return p.to.workspace + channel_block * walk.relu_mask_pitch + within;
    }

    // When the pipeline hands a channel block over, the lanes' sums take the place of its stash.
    template <class Real> DEVICE u32 kept() const {
        return REDUCES && !PIPELINE && lanes<Real>() > 1 ? walk.kept : 0;
    }

    // The stash holds the kept vectors of x, then those of dy, then their ReLU masks.
    DEVICE char* stashed(u32 part, u32 iteration, u32 bytes) const {
        const u32 start = walk.stash_at + part * walk.kept * THREADS * VECTOR_BYTES;
        return shared_memory() + start + (iteration * THREADS + threadIdx.x) * bytes;
    }

    DEVICE void keep(const Inputs& in, u32 iteration) const {
        store_vector(stashed(0, iteration, VECTOR_BYTES), in.x, LANES);
        if (!BACKWARD) return;
        store_vector(stashed(1, iteration, VECTOR_BYTES), in.dy, LANES);
        if (DERIVATIVE == FROM_OUTPUT) at(stashed(2, iteration, 1)) = char(in.relu_mask);
    }

    DEVICE Inputs recall(u32 iteration) const {
        auto vector = [&](u32 part) {
            return vector_of(at(reinterpret_cast<uint4*>(stashed(part, iteration, VECTOR_BYTES))));
        };
        Inputs in = {vector(0)};
        if (BACKWARD) in.dy = vector(1);
        if (BACKWARD && DERIVATIVE == FROM_OUTPUT) in.relu_mask = u8(at(stashed(2, iteration, 1)));
        return in;
    }

    template <class Real, Sweep SWEEP> DEVICE Inputs fetch(u32 iteration, int lane) const {
        Inputs in = {};
        const bool gradient = BACKWARD && SWEEP != MEASURING;
        const bool skips_x =
            gradient && SWEEP == WRITING && DERIVATIVE != FROM_INPUT && is_frozen(p);
        if (!skips_x) in.x = load<Real>(X, iteration, lane);
        if (!gradient) return in;
        in.dy = load<Real>(DY, iteration, lane);
        if (RELU_MASK) in.relu_mask = load_now(relu_mask(iteration));
        if (!RELU_MASK && DERIVATIVE == FROM_OUTPUT) in.y = load<Real>(Y, iteration, lane);
        return in;
    }

    // Calls body(inputs, iteration) from `begin` to `end`. The loads of UNROLLED iterations all
    // start before any is used, and no branch comes between them: a short round repeats its last
    // one. Writing after a reduction goes backwards, to start on what the L2 cache still holds.
    template <class Real, Sweep SWEEP, class Body>
    DEVICE void sweep(u32 begin, u32 end, int lane, Body body) const {
        const int unrolled = by_lane<Real>() ? 1 : UNROLLED;
        const bool recalls = SWEEP == WRITING && end <= kept<Real>();
        NO_UNROLL for (u32 done = 0; begin + done < end; done += unrolled) {
            auto iteration = [&](int i) {
                const u32 index = min(done + i, end - begin - 1);
                return SWEEP == WRITING && REDUCES ? end - 1 - index : begin + index;
            };
            Inputs inputs[MAX_UNROLLED];
            if (recalls) {
                UNROLL for (int i = 0; i < unrolled; ++i) inputs[i] = recall(iteration(i));
            } else {
                UNROLL for (int i = 0; i < unrolled; ++i) {
                    inputs[i] = fetch<Real, SWEEP>(iteration(i), lane);
                }
            }
            UNROLL for (int i = 0; ADDS_RESIDUAL && SWEEP != MEASURING && i < unrolled; ++i) {
                inputs[i].residual = load<Real>(RESIDUAL, iteration(i), lane);
            }
            UNROLL for (int i = 0; MASKED && i < unrolled; ++i) {
                inputs[i].valid = valid_lanes(iteration(i)) >> lane;
            }
            UNROLL for (int i = 0; i < unrolled; ++i) {
                if (i > 0 && begin + done + i >= end) break;
                Inputs& in = inputs[i];
                if (RAGGED) in.valid = valid_lanes(iteration(i)) >> lane;
                if (BACKWARD && DERIVATIVE == FROM_OUTPUT && !recalls) {
                    in.relu_mask = RELU_MASK ? in.relu_mask >> lane : relu_mask_of<Real>(in.y);
                }
                const bool first_sweep = SWEEP == (BACKWARD ? SUMMING : MEASURING);
                if (first_sweep && iteration(i) < kept<Real>()) keep(in, iteration(i));
                body(in, iteration(i));
            }
        }
    }

    // Zeroes the lanes after the last channel of a blocked output.
    DEVICE void zero_padding(Tensor tensor) const {
        const u32 last_lane = (1u << walk.blocking_shifts[tensor]) - 1;
        if (!p.to.tensors[tensor] || (walk.channels & last_lane) == 0) return;
        const u64 first = u64(team_rank(walk)) * THREADS + threadIdx.x;
        NO_UNROLL for (u64 row = first; row < walk.positions; row += u64(walk.team) * THREADS) {
            NO_UNROLL for (u64 channel = walk.channels; channel & last_lane; ++channel) {
                const u64 offset =
                    channel_offset(walk, tensor, channel) + position_offset(walk, tensor, row);
                store_vector(address(p, tensor, offset), Vector{}, 1);
            }
        }
    }
};
