// Adding up a channel's sums over the blocks of its team, in an order that depends on the launch's
// shape alone. Every block ends with the same bits, and so takes the same branches.
//
// Each channel of a channel block has a sub-warp of adjacent threads, which adds up in double. Its
// lane 0 then does the channel's algebra.

DEVICE u32 sub_warp_channel(const Walk& walk) { return threadIdx.x / walk.sub_warp; }
DEVICE u32 sub_warp_lane(const Walk& walk) { return threadIdx.x % walk.sub_warp; }

// This block's place in its team.
DEVICE u32 team_rank(const Walk& walk) { return blockIdx.x / walk.teams; }

// The total of `threads` adjacent threads, in each of them. The whole warp must call it.
DEVICE Sums warp_total(Sums sums, u32 threads) {
    NO_UNROLL for (u32 distance = threads / 2; distance > 0; distance /= 2) {
        sums.first += __shfl_xor_sync(~0u, sums.first, distance);
        sums.second += __shfl_xor_sync(~0u, sums.second, distance);
    }
    return sums;
}

// The blocks that share a channel block. They are launched cooperatively, so they can wait for each
// other. The general kernel's blocks write their sums and meet at a barrier. The pipeline's need no
// barrier: the last byte of each double says which exchange it belongs to, and a reader waits for
// that. The counters of the one, and the tables of the other, start as zeros.
struct Team {
    u32 barriers = 0, exchanges = 0;

    static constexpr u64 STAMP_BITS = 0xff;
    DEVICE u64 stamp() const { return exchanges % STAMP_BITS + 1; }

    DEVICE void send(Sums* place, Sums sums) const {
        auto stamped = [&](double sum) {
            return (__double_as_longlong(sum) & ~STAMP_BITS) | stamp();
        };
        if (PIPELINE) {
            post(reinterpret_cast<ulonglong2*>(place), {stamped(sums.first), stamped(sums.second)});
        } else {
            at(place) = sums;
        }
    }

    DEVICE void meet(const Params& p) {
        if (PIPELINE) return;
        ++barriers;
        __syncthreads();
        if (threadIdx.x == 0) {
            u32* arrivals = p.to.arrivals + blockIdx.x % p.walk.teams * (LINE_BYTES / sizeof(u32));
            __threadfence();
            atomicAdd(arrivals, 1u);
            const volatile u32* seen = arrivals;
            while (int(at(seen) - barriers * p.walk.team) < 0) pause();
            __threadfence();
        }
        __syncthreads();
    }

    // Other blocks wrote it, so it is read past the L1 cache.
    static DEVICE ulonglong2 look(const Sums* place) {
        const ulonglong2* words = reinterpret_cast<const ulonglong2*>(place);
        return PIPELINE ? peek(words) : __ldcg(&at(words));
    }

    // The sums in a place, of which `seen` was the first look.
    DEVICE Sums receive(const Sums* place, ulonglong2 seen) const {
        const u64 bits = PIPELINE ? STAMP_BITS : 0;
        while (((seen.x ^ stamp()) | (seen.y ^ stamp())) & bits) {
            pause();
            seen = look(place);
        }
        return {__longlong_as_double(seen.x & ~bits), __longlong_as_double(seen.y & ~bits)};
    }

    // Adds up every `stride`th place from `first` to `end`.
    DEVICE Sums add_up(const Sums* places, u32 first, u32 end, u32 stride) const {
        constexpr u32 IN_FLIGHT = 8;
        Sums total = {};
        NO_UNROLL for (; first < end; first += IN_FLIGHT * stride) {
            ulonglong2 seen[IN_FLIGHT] = {};
            UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
                if (first + i * stride < end) seen[i] = look(places + first + i * stride);
            }
            UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
                if (PIPELINE && first + i * stride >= end) break;
                const Sums part = receive(places + first + i * stride, seen[i]);
                total.first += part.first;
                total.second += part.second;
            }
        }
        return total;
    }

    // Turns each lane's share of its sub-warp's sums into the team's total, for a channel block of
    // so many channels. All threads of the team must call it, with a `__syncthreads` between calls.
    DEVICE Sums total(const Params& p, u32 channels, Sums share) {
        const Walk& walk = p.walk;
        const Sums own = warp_total(share, walk.sub_warp);
        if (walk.team == 1) return own;

        // A channel has a place for each block, then one for their total. A block that runs ahead
        // writes the other of two tables, and cannot get further before all have left this one.
        const u32 places = walk.team + 1, rank = team_rank(walk);
        const u32 table = blockIdx.x % walk.teams * 2 + exchanges++ % 2;
        Sums* partials = reinterpret_cast<Sums*>(p.to.partials);
        partials += u64(table) * walk.block_channels * places;
        const u32 channel = sub_warp_channel(walk), lane = sub_warp_lane(walk);
        Sums* row = partials + channel * places;
        if (channel < channels && lane == 0) send(row + rank, own);
        meet(p);

        u32 first = 0, end = walk.team;
        if (p.flags & TWO_STAGES) {
            // There is too much for every block to read, so each warp adds up one channel for all.
            const u32 warps = walk.team * (THREADS / WARP), start = threadIdx.x / WARP * walk.team;
            NO_UNROLL for (u32 mine = start + rank; mine < channels; mine += warps) {
                Sums* parts = partials + mine * places;
                const Sums all =
                    warp_total(add_up(parts, threadIdx.x % WARP, walk.team, WARP), WARP);
                if (threadIdx.x % WARP == 0) send(parts + walk.team, all);
            }
            meet(p);
            first = walk.team;
            end = places;
        }
        if (channel >= channels) end = 0;
        return warp_total(add_up(row, first + lane, end, walk.sub_warp), walk.sub_warp);
    }
};
