// The kernel. Each team takes every `teams`th channel block.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    batchnorm(const __grid_constant__ Params p) {
    Team team;
    const Walk& walk = p.walk;
    NO_UNROLL for (u64 next = blockIdx.x % walk.teams; next < walk.channel_blocks;
                   next += walk.teams) {
        if (PIPELINE && walk.iterations <= MOST_PIPELINED) {
            next = Pipeline(p, team).run(u32(next));
            if (next >= walk.channel_blocks) break;
        }
        ChannelBlock(p, next, team).run();
    }
    if (!BACKWARD && p.to.batches && blockIdx.x == 0 && threadIdx.x == 0) count_batch(p);
}
