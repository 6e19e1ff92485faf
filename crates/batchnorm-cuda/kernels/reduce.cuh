// From each lane's two sums to each channel's, in an order that depends on the launch shape alone.
//
// Each channel of a group has a *crew* of adjacent threads, which adds up the lanes' sums in
// double. Its first thread is the channel's *leader*. The blocks of a team then exchange their
// totals through global memory, so that every block holds the same bits and takes the same
// branches.

// How many values a lane adds up in its own type. More would round more; fewer cost more barriers.
constexpr u32 RUN = 64;

typedef Pair<double> Sums;

DEVICE u32 crew_channel(const Walk& walk) { return threadIdx.x / walk.crew; }
DEVICE u32 crew_member(const Walk& walk) { return threadIdx.x % walk.crew; }

// The total of `threads` adjacent threads, in each of them. The whole warp must call it.
DEVICE Sums warp_total(Sums sums, u32 threads) {
    NO_UNROLL for (u32 distance = threads / 2; distance > 0; distance /= 2) {
        sums.first += __shfl_xor_sync(~0u, sums.first, distance);
        sums.second += __shfl_xor_sync(~0u, sums.second, distance);
    }
    return sums;
}

// Adds this crew member's share of a run's sums, times `shrink`, to `total`.
template <class Real>
DEVICE void gather(const Tile& tile, Pair<Real> (&sums)[MAX_LANES], int lane, Sums& total) {
    const Walk& walk = tile.walk;
    // A slot for each lane, or for each thread if its lanes share a channel.
    const u32 per_thread = MIXED ? LANES : 1, span = walk.span / (LANES / per_thread);
    const u32 filled = MIXED ? lanes<Real>() : 1;
    UNROLL for (int i = 1; !MIXED && i < lanes<Real>(); ++i) {
        sums[0].first += sums[i].first;
        sums[0].second += sums[i].second;
    }
    Pair<Real>* slots = reinterpret_cast<Pair<Real>*>(shared_memory() + walk.slots_at);
    UNROLL for (u32 i = 0; i < filled; ++i) at(slots + threadIdx.x * filled + i) = sums[i];
    __syncthreads();

    const u32 channel = crew_channel(walk);
    const u32 count = walk.rows * walk.width * per_thread / walk.group;
    if (channel < tile.channels) {
        // The channel has `span` slots in every `period`. Stepping through them saves divisions.
        const u32 period = walk.group * span, member = crew_member(walk);
        const u32 leap = walk.crew / span * period, creep = walk.crew % span;
        u32 start = member / span * period + channel * span, within = member % span;
        NO_UNROLL for (u32 i = member; i < count; i += walk.crew) {
            const u32 slot = start + within;
            start += within + creep < span ? leap : leap + period;
            within += within + creep < span ? creep : creep - span;
            if (filled < per_thread && slot % per_thread != u32(lane)) continue;
            const Pair<Real> part = at(slots + slot / (per_thread / filled));
            total.first += double(part.first) * tile.p.shrink;
            total.second += double(part.second) * tile.p.shrink;
        }
    }
    __syncthreads();
}

// The blocks that share a group. They are launched cooperatively, so they can wait for each other.
struct Team {
    u32 barriers = 0, exchanges = 0;

    DEVICE void wait(const Params& p) {
        ++barriers;
        __syncthreads();
        if (threadIdx.x == 0) {
            // Each team's counter has a 128-byte line to itself, and starts at zero.
            u32* arrivals = p.to.arrivals + blockIdx.x % p.walk.teams * 32;
            __threadfence();
            atomicAdd(arrivals, 1u);
            const volatile u32* seen = arrivals;
            while (int(at(seen) - barriers * p.walk.team) < 0) pause();
            __threadfence();
        }
        __syncthreads();
    }

    // Adds up the values from `first` to `end` in steps of `stride`. Other blocks wrote them, so
    // they are read past the L1 cache.
    static DEVICE Sums add_up(const Sums* values, u32 first, u32 end, u32 stride) {
        constexpr u32 IN_FLIGHT = 8;
        Sums total = {};
        NO_UNROLL for (; first < end; first += IN_FLIGHT * stride) {
            double2 parts[IN_FLIGHT] = {};
            UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
                const double2* part = reinterpret_cast<const double2*>(values + first + i * stride);
                if (first + i * stride < end) parts[i] = __ldcg(&at(part));
            }
            UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
                total.first += parts[i].x;
                total.second += parts[i].y;
            }
        }
        return total;
    }

    // Turns each crew's block total into its team total.
    DEVICE Sums exchange(const Tile& tile, Sums own) {
        const Params& p = tile.p;
        const Walk& walk = tile.walk;
        // A channel has a place for each block, then one for their total. A block that runs ahead
        // writes the other of two tables, and cannot get further before all have left this one.
        const u32 places = walk.team + 1;
        const u32 table = blockIdx.x % walk.teams * 2 + exchanges++ % 2;
        Sums* partials = p.to.partials + u64(table) * walk.group * places;
        const u32 channel = crew_channel(walk), member = crew_member(walk);
        Sums* row = partials + channel * places;
        if (channel < tile.channels && member == 0) at(row + tile.rank) = own;
        wait(p);

        u32 first = 0, end = walk.team;
        if (p.flags & TWO_STAGES) {
            // There is too much for every block to read, so each warp adds up one channel for all.
            const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
            const u32 warps = walk.team * (THREADS / WARP), start = warp * walk.team + tile.rank;
            NO_UNROLL for (u32 mine = start; mine < tile.channels; mine += warps) {
                Sums* values = partials + mine * places;
                const Sums total = warp_total(add_up(values, lane, walk.team, WARP), WARP);
                if (lane == 0) at(values + walk.team) = total;
            }
            wait(p);
            first = walk.team;
            end = places;
        }
        if (channel >= tile.channels) end = 0;
        return warp_total(add_up(row, first + member, end, walk.crew), walk.crew);
    }
};

// Each crew's totals over the whole group, times `shrink`. `Step` adds the terms of a step's lanes
// to their sums. The whole team must call this.
template <class Real, Sweep SWEEP, template <class> class Step>
DEVICE Sums reduce(const Tile& tile, Team& team) {
    Sums total = {};
    NO_UNROLL for (int lane = 0; lane < LANES; lane += lanes<Real>()) {
        NO_UNROLL for (u32 begin = 0; begin < tile.walk.steps; begin += RUN) {
            const Step<Real> step(tile, lane);
            Pair<Real> sums[MAX_LANES] = {};
            const u32 end = min(begin + RUN, tile.steps);
            auto visit = [&](const Inputs& in, u32) { step.add(in, sums); };
            tile.sweep<Real, SWEEP>(begin, end, lane, visit);
            gather(tile, sums, lane, total);
        }
    }
    total = warp_total(total, tile.walk.crew);
    return tile.walk.team > 1 ? team.exchange(tile, total) : total;
}
