// One thread's share of a group of channels, and the sweeps over it.
//
// A group is a matrix of `positions` rows, each `width` vectors wide. A thread keeps to one column,
// so each of its lanes stays with one channel, and takes every (team * rows)th row: its *steps*.
// The first `kept_steps` of them stay in shared memory from the summing sweep to the writing sweep.

// What one step reads.
struct Inputs {
    Vector x, dy, y, residual;
    // The lanes where a gated activation's derivative is 1.
    u32 open;
};

enum Sweep { MEASURING, SUMMING, WRITING };

struct Tile {
    const Params& p;
    const Walk& walk;
    // This block's place in its team.
    u32 rank;
    u64 first_channel;
    // The group's channels: fewer than `walk.group` in the last.
    u32 channels;
    // This thread's first lane: its channel within the group, and its place in that channel's span.
    // A folded row holds the group several times, and there the channel counts on past the group.
    u32 channel_index, place;
    u32 first_position, steps;

    DEVICE Tile(const Params& p, u64 group) : p(p), walk(p.walk) {
        rank = blockIdx.x / walk.teams;
        first_channel = group * walk.group;
        const u64 left = walk.channels - first_channel;
        channels = left < walk.group ? u32(left) : walk.group;
        const u32 row = threadIdx.x / walk.width;
        const u32 column = threadIdx.x % walk.width * LANES;
        channel_index = column / walk.span;
        place = column % walk.span;
        first_position = rank * walk.rows + row;
        const bool active = row < walk.rows && channel_index % walk.group < channels;
        steps = active ? walk.steps : 0;
        if (steps > 0 && position(steps - 1) >= walk.positions) --steps;
    }

    DEVICE Channel& channel(u32 index) const {
        return at(reinterpret_cast<Channel*>(shared_memory()) + index);
    }

    // Calls visit(channel, i) for the lanes of a sweep, of which the first is `lane`.
    template <class Real, class Visit> DEVICE void each_lane(int lane, Visit visit) const {
        const u32 start = MIXED && by_lane<Real>() ? place + lane : place;
        u32 index = (channel_index + start / walk.span) % walk.group, within = start % walk.span;
        UNROLL for (int i = 0; i < lanes<Real>(); ++i) {
            visit(channel(index), i);
            if (MIXED && ++within == walk.span) {
                within = 0;
                index = index + 1 == walk.group ? 0 : index + 1;
            }
        }
    }

    DEVICE u64 position(u32 step) const {
        const u32 stride = walk.team * walk.rows;
        return UNIFORM ? first_position + step * stride : first_position + u64(step) * stride;
    }

    DEVICE u64 position_offset(Tensor tensor, u64 position) const {
        if (UNIFORM) {
            const Axis &fast = walk.axes[0], &slow = walk.axes[1];
            const u32 index = u32(position);
            const u32 quotient = (__umulhi(index, u32(fast.magic)) + index) >> u32(fast.shift);
            const u32 rest = index - quotient * u32(fast.size);
            return u64(quotient) * u32(slow.strides[X]) + u64(rest) * u32(fast.strides[X]);
        }
        u64 offset = 0;
        NO_UNROLL for (u32 depth = 0; depth + 1 < walk.axis_count; ++depth) {
            const Axis& axis = walk.axes[depth];
            const u64 quotient = (__umul64hi(position, axis.magic) + position) >> axis.shift;
            offset += (position - quotient * axis.size) * axis.strides[tensor];
            position = quotient;
        }
        return offset + position * walk.axes[walk.axis_count - 1].strides[tensor];
    }

    DEVICE u64 channel_offset(Tensor tensor, u64 channel) const {
        const int layout = UNIFORM ? X : tensor;
        const u32 shift = walk.block_shifts[layout];
        return (channel >> shift) * walk.channel_strides[layout] + (channel & ((1u << shift) - 1));
    }

    // In elements, to this thread's vector of a step.
    DEVICE u64 offset(Tensor tensor, u32 step) const {
        return channel_offset(tensor, first_channel + channel_index) + place +
               position_offset(tensor, position(step));
    }

    DEVICE char* address(Tensor tensor, u64 offset) const {
        return p.to.tensors[tensor] + offset * element_size();
    }

    // `lane` is where a sweep that goes by lane has got to, and otherwise 0.
    template <class Real> DEVICE Vector load(Tensor tensor, u32 step, int lane) const {
        return load_vector(address(tensor, offset(tensor, step) + lane), lanes<Real>());
    }

    template <class Real>
    DEVICE void store(Tensor tensor, u32 step, int lane, const Vector& vector) const {
        store_vector(address(tensor, offset(tensor, step) + lane), vector, lanes<Real>());
    }

    // The attachment has a byte of open lanes for each vector of a dense tensor.
    DEVICE u8* gates(u32 step) const { return p.to.gates + offset(X, step) / LANES; }

    template <class Real> DEVICE u32 kept_steps() const {
        return REDUCES && lanes<Real>() > 1 ? walk.kept_steps : 0;
    }

    // Shared memory holds the kept vectors of x, then those of dy, then their open lanes.
    DEVICE char* kept(u32 part, u32 step, u32 bytes) const {
        const u32 start = walk.stash_at + part * walk.kept_steps * THREADS * 16;
        return shared_memory() + start + (step * THREADS + threadIdx.x) * bytes;
    }

    DEVICE void keep(const Inputs& in, u32 step) const {
        store_vector(kept(0, step, 16), in.x, LANES);
        if (BACKWARD) store_vector(kept(1, step, 16), in.dy, LANES);
        if (BACKWARD && gated()) at(reinterpret_cast<u8*>(kept(2, step, 1))) = u8(in.open);
    }

    DEVICE Inputs recall(u32 step) const {
        Inputs in = {vector_of(at(reinterpret_cast<uint4*>(kept(0, step, 16))))};
        if (BACKWARD) in.dy = vector_of(at(reinterpret_cast<uint4*>(kept(1, step, 16))));
        if (BACKWARD && gated()) in.open = at(reinterpret_cast<u8*>(kept(2, step, 1)));
        return in;
    }

    template <class Real, Sweep SWEEP> DEVICE Inputs fetch(u32 step, int lane) const {
        Inputs in = {};
        const bool gradient = BACKWARD && SWEEP != MEASURING;
        const bool skips_x = gradient && SWEEP == WRITING && ACTIVATION != SILU && p.flags & FROZEN;
        if (!skips_x) in.x = load<Real>(X, step, lane);
        if (gradient) in.dy = load<Real>(DY, step, lane);
        if (gradient && GATES) in.open = load_now(gates(step));
        if (gradient && gated() && !GATES) in.y = load<Real>(Y, step, lane);
        return in;
    }

    // Calls visit(inputs, step) for the steps from `begin` to `end`. All the loads of a batch start
    // before any is used, and no branch comes between them: a short batch repeats its last step.
    // Writing after a reduction goes backwards, to start on what the L2 cache still holds.
    template <class Real, Sweep SWEEP, class Visit>
    DEVICE void sweep(u32 begin, u32 end, int lane, Visit visit) const {
        const int batch = by_lane<Real>() ? 1 : BATCH;
        const bool recalls = SWEEP == WRITING && end <= kept_steps<Real>();
        NO_UNROLL for (u32 done = 0; begin + done < end; done += batch) {
            auto step = [&](int i) {
                const u32 index = min(done + i, end - begin - 1);
                return SWEEP == WRITING && REDUCES ? end - 1 - index : begin + index;
            };
            Inputs inputs[MAX_BATCH];
            if (recalls) {
                UNROLL for (int i = 0; i < batch; ++i) inputs[i] = recall(step(i));
            } else {
                UNROLL for (int i = 0; i < batch; ++i) {
                    inputs[i] = fetch<Real, SWEEP>(step(i), lane);
                }
            }
            UNROLL for (int i = 0; RESIDUAL && SWEEP != MEASURING && i < batch; ++i) {
                inputs[i].residual = load<Real>(ADDEND, step(i), lane);
            }
            UNROLL for (int i = 0; i < batch; ++i) {
                if (i > 0 && begin + done + i >= end) break;
                Inputs& in = inputs[i];
                if (BACKWARD && gated() && !recalls) {
                    in.open = GATES ? in.open >> lane : open_lanes<Real>(in.y);
                }
                const bool first_sweep = SWEEP == (BACKWARD ? SUMMING : MEASURING);
                if (first_sweep && step(i) < kept_steps<Real>()) keep(in, step(i));
                visit(in, step(i));
            }
        }
    }

    // Zeroes the lanes after the last channel of a blocked output.
    DEVICE void zero_padding(Tensor tensor) const {
        const u32 last_lane = (1u << walk.block_shifts[tensor]) - 1;
        if (!p.to.tensors[tensor] || (walk.channels & last_lane) == 0) return;
        const u64 first = u64(rank) * THREADS + threadIdx.x, stride = u64(walk.team) * THREADS;
        NO_UNROLL for (u64 row = first; row < walk.positions; row += stride) {
            NO_UNROLL for (u64 channel = walk.channels; channel & last_lane; ++channel) {
                const u64 offset = channel_offset(tensor, channel) + position_offset(tensor, row);
                store_vector(address(tensor, offset), Vector{}, 1);
            }
        }
    }
};
