//! The constants that plans are tuned by, with what each trades off.
//!
//! Those of the first section shape the order of additions, so changing one changes the last bits of
//! results. They must not depend on the machine.

// Tiling.

/// The most columns of an interleaved tile. Wider tiles avoid partial vectors for more shapes, and
/// their tables of coefficients fall out of the first-level cache.
pub(super) const MAX_COLUMNS: usize = 2048;

/// The fewest columns that a tile has if it can choose. Narrower ones spend more on starting rows;
/// wider ones spend more on merging columns, and split a wide tensor among fewer threads.
pub(super) const MIN_COLUMNS: usize = 256;

/// The fewest rows that repay building a table of coefficients for their columns.
pub(super) const MIN_TABLE_ROWS: usize = 8;

/// Planes up to this length, if they are not whole vectors, run as interleaved columns: that avoids
/// a partial vector per plane, at the price of the tables.
pub(super) const SHORT_PLANE: usize = 256;

/// The values in a piece of a plane: the finest split of one among threads.
pub(super) const SEGMENT: usize = 2048;

/// The values of a repacked tile. All of a call's should fit the second-level cache with room to
/// spare; smaller tiles cost more calls.
pub(super) const REPACKED_VALUES: usize = 8192;

/// The channels and the values of a planar tile that a channels-last tensor is transposed into. More
/// channels read longer runs of that tensor, and more values longer runs of the others.
pub(super) const TRANSPOSED_CHANNELS: usize = 64;
pub(super) const TRANSPOSED_VALUES: usize = 16384;

/// The columns of a repacked interleaved tile. With fewer it has more rows, and so longer runs in a
/// channels-first tensor and shorter ones in a channels-last one.
pub(super) const REPACKED_COLUMNS: usize = 64;

/// The bytes that a block reads in one piece, at least, for memory to deliver at full speed.
pub(super) const MIN_RUN_BYTES: usize = 4096;

/// Tasks per worker, so that the others can cover for one that starts late.
pub(super) const TASKS_PER_WORKER: usize = 4;

/// The most partial sums of a channel. It bounds scratch, and the threads that can share a channel.
pub(super) const MAX_CHUNKS: usize = 256;

/// The threads that a tensor of this many bytes is tiled for. Finer tiling serves larger machines,
/// and costs every machine more partial sums.
pub(super) fn design_workers(bytes: usize) -> usize {
    let workers = match bytes {
        ..4_000_000 => (bytes >> 16).clamp(1, 16),
        _ => (bytes >> 18).clamp(64, MAX_CHUNKS),
    };
    1 << workers.ilog2()
}

/// The busiest worker's load over the mean that a tiling aims for. Less needs more partial sums.
pub(super) const TILING_IMBALANCE: f64 = 1.2;

// Scheduling.

/// The bytes that a call moves for each worker that joins. With smaller shares, handing over the
/// work costs more than it saves.
pub(super) const MIN_WORKER_BYTES: usize = 120_000;

/// A channel block reads this fraction of a private cache, which then also holds the next block
/// as it is prefetched. Smaller blocks cost more set-up.
pub(super) const BLOCK_DIVISOR: usize = 8;

/// The input bytes of a task. Smaller ones finish together and follow the cache more closely
/// backwards; each costs a hand-out and restarts the prefetches.
pub(super) const TASK_BYTES: usize = 516 << 10;

/// A worker's share of a step is one task if it reads at most this many private caches. Several would
/// cover for a late worker, but each is handed out, starts cold and has sums to exchange.
pub(super) const SMALL_SHARE_CACHES: usize = 2;

/// A worker's channels are one block if they read at most this fraction of a private cache.
pub(super) const ONE_BLOCK_DIVISOR: usize = 2;

/// The streamed bytes that cost as much as passing one channel's numbers between cores. Cores
/// that share a last-level cache would do best with none, and others with four times as many.
pub(super) const SHARED_CHANNEL_BYTES: usize = 100;

/// The fewest reducing tasks per worker that chunks are joined into, and the imbalance that
/// joining may add. With more tasks a late worker is covered better, and more sums change cores.
pub(super) const REDUCING_TASKS_PER_WORKER: usize = 2;
pub(super) const REDUCING_IMBALANCE: f64 = 1.03;

/// The most workers, and the most private caches' worth of traffic, at which each worker works out
/// all channels for itself. That saves a fork and passing the coefficients around, but whatever must
/// be swept again is swept by each.
pub(super) const MAX_WHOLE_PASS_WORKERS: usize = 8;
pub(super) const WHOLE_PASS_CACHES: usize = 48;

/// The imbalance up to which workers take whole blocks. Sharing each block instead balances better,
/// but forks twice and reuses caches less.
pub(super) const BLOCK_IMBALANCE: f64 = 1.15;

/// How far ahead a sequential read prefetches: the bytes in flight that hide memory latency.
pub(super) const PREFETCH_BYTES: usize = 4096;

/// The same beside wide tables, which more would push out of the first-level cache, and in small
/// shares, where more would reach into the next worker's.
pub(super) const NEAR_PREFETCH_BYTES: usize = 1536;

/// The same in each of the streams that interleaved `moments` and `grad_sums` read. The second has twice
/// as many, and more lines than a core can wait for at once only hold up its loads.
pub(super) const STREAM_PREFETCH_BYTES: [usize; 2] = [1536, 768];

/// Runs up to this long prefetch the next run instead of their own continuation. That covers each
/// run's start, but holds a whole run of every tensor in the first-level cache.
pub(super) const SHORT_RUN_BYTES: usize = 16 << 10;

/// A pass that reads its inputs twice counts on this fraction of the shared cache, which also holds
/// other layers' tensors and other programs'. Counting on too much costs it far more than too little.
pub(super) const SHARED_CACHE_DIVISOR: usize = 2;

/// Outputs are streamed if the inputs alone fill this much of the shared cache, and all tensors
/// overflow it. Below that, most ordinary stores still hit the cache, which is faster than memory.
pub(super) const STREAM_FILL: f64 = 2.0 / 3.0;

/// Shorter runs are not streamed: the partly written cache lines at their ends cost too much.
pub(super) const MIN_STREAM_BYTES: usize = 1024;
