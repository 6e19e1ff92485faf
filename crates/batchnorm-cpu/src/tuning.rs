//! Every tuning constant, with what it trades off.
//!
//! Those of the first two sections shape the order of additions, so changing one changes the last
//! bits of results. They must not depend on the machine.

use std::time::Duration;

// Kernels.

/// Vectors of a plane that a planar kernel sums in two sets of lanes: an even number. Longer pieces
/// are merged less often and round more.
pub(crate) const PLANAR_PIECE: usize = 56;

/// Pieces that a planar kernel sums before it merges them in f64. The trade is the same.
pub(crate) const PLANAR_RUN: usize = 8;

/// Rows that an interleaved kernel sums in registers. More rows load the sums less often, and read
/// more streams at once.
pub(crate) const ROW_BLOCK: usize = 8;

/// Rows that an interleaved kernel sums before it merges them in f64; the trade is [`PLANAR_RUN`]'s.
pub(crate) const INTERLEAVED_RUN: usize = 16 * ROW_BLOCK;

/// The values in a channel that repay absorbing its center. With fewer, a value that equals the mean
/// is also common, and then gives exactly the shift.
pub(crate) const MIN_ABSORBING_VALUES: f64 = 32.0;

// Tiling.

/// The most columns of an interleaved tile. Wider tiles avoid partial vectors for more shapes, and
/// their tables of coefficients fall out of the first-level cache.
pub(crate) const MAX_COLUMNS: usize = 2048;

/// The fewest columns that a tile has if it can choose. Narrower ones spend more on starting rows;
/// wider ones spend more on merging columns, and split a wide tensor among fewer threads.
pub(crate) const MIN_COLUMNS: usize = 256;

/// The fewest rows that repay building a table of coefficients for their columns.
pub(crate) const MIN_TABLE_ROWS: usize = 8;

/// Planes up to this length, if they are not whole vectors, run as interleaved columns: that avoids
/// a partial vector per plane, at the price of the tables.
pub(crate) const SHORT_PLANE: usize = 256;

/// The values in a piece of a plane: the finest split of one among threads.
pub(crate) const SEGMENT: usize = 2048;

/// The values of a repacked tile. All of a call's should fit the second-level cache with room to
/// spare; smaller tiles cost more calls.
pub(crate) const STAGED_VALUES: usize = 8192;

/// The channels of a repacked planar tile: enough to use the cache lines of a channels-last tensor.
pub(crate) const STAGED_CHANNELS: usize = 32;

/// The columns of a repacked interleaved tile. With fewer it has more rows, and so longer runs in a
/// channels-first tensor and shorter ones in a channels-last one.
pub(crate) const STAGED_COLUMNS: usize = 64;

/// The bytes that a group reads in one piece, at least, for memory to deliver at full speed.
pub(crate) const MIN_RUN_BYTES: usize = 4096;

/// Tasks per worker, so that the others can cover for one that starts late.
pub(crate) const TASKS_PER_WORKER: usize = 4;

/// The most partial sums of a channel. It bounds scratch, and the threads that can share a channel.
pub(crate) const MAX_CHUNKS: usize = 256;

/// The threads that a tensor of this many bytes is tiled for. Finer tiling serves larger machines,
/// and costs every machine more partial sums.
pub(crate) fn design_workers(bytes: usize) -> usize {
    let workers = match bytes {
        ..4_000_000 => (bytes >> 16).clamp(1, 16),
        _ => (bytes >> 18).clamp(64, MAX_CHUNKS),
    };
    1 << workers.ilog2()
}

/// The busiest worker's load over the mean that a tiling aims for. Less needs more partial sums.
pub(crate) const TILING_IMBALANCE: f64 = 1.2;

/// The values of a channel that its pivot is the mean of. With more, a second sweep is rarer. In
/// planes each costs a cache miss, and a second sweep takes only a few channels.
pub(crate) fn pivot_samples(values: usize, plane: usize) -> usize {
    let samples = if plane > 1 { values.isqrt() / 8 } else { values / 128 };
    samples.clamp(4, MAX_PIVOT_SAMPLES).next_power_of_two().min(values)
}

pub(crate) const MAX_PIVOT_SAMPLES: usize = 16;

// Scheduling.

pub(crate) const CACHE_LINE: usize = 64;

/// The bytes that a call moves for each worker that joins. With smaller shares, handing over the
/// work costs more than it saves.
pub(crate) const MIN_WORKER_BYTES: usize = 120_000;

/// A group of channels reads this fraction of a private cache, which then also holds the next group
/// as it is prefetched. Smaller groups cost more set-up.
pub(crate) const GROUP_DIVISOR: usize = 8;

/// The input bytes of a task. Smaller ones finish together and follow the cache more closely
/// backwards; each costs a hand-out and restarts the prefetches.
pub(crate) const TASK_BYTES: usize = 516 << 10;

/// A worker's share of a step is one task if it reads at most this many private caches. Several would
/// cover for a late worker, but each is handed out, starts cold and has sums to exchange.
pub(crate) const SMALL_SHARE_CACHES: usize = 2;

/// A worker's channels are one group if they read at most this fraction of a private cache.
pub(crate) const ONE_GROUP_DIVISOR: usize = 2;

/// The streamed bytes that cost as much as passing one channel's numbers between cores.
pub(crate) const SHARED_CHANNEL_BYTES: usize = 400;

/// The fewest reducing tasks per worker that chunks are batched into, and the imbalance that
/// batching may add. With more tasks a late worker is covered better, and more sums change cores.
pub(crate) const BATCHES_PER_WORKER: usize = 2;
pub(crate) const BATCH_IMBALANCE: f64 = 1.03;

/// The most workers, and the most private caches' worth of traffic, at which each worker works out
/// all channels for itself. That saves a fork and passing the coefficients around, but whatever must
/// be swept again is swept by each.
pub(crate) const MAX_MEMBERS: usize = 8;
pub(crate) const MEMBER_CACHES: usize = 48;

/// The imbalance up to which workers take whole groups. Sharing each group instead balances better,
/// but forks twice and reuses caches less.
pub(crate) const GROUP_IMBALANCE: f64 = 1.15;

/// How far ahead a sequential read prefetches: the bytes in flight that hide memory latency.
pub(crate) const PREFETCH_BYTES: usize = 4096;

/// The same beside wide tables, which more would push out of the first-level cache, and in small
/// shares, where more would reach into the next worker's.
pub(crate) const NEAR_PREFETCH_BYTES: usize = 1536;

/// An interleaved reducing step whose rows hold more values than this, over the tensors that it reads,
/// prefetches only [`ROW_PREFETCH_BYTES`] ahead in each row. A whole block ahead hides more latency,
/// as long as two blocks fit the first-level cache.
pub(crate) const LONG_ROW_VALUES: usize = 1024;
pub(crate) const ROW_PREFETCH_BYTES: usize = 512;

/// Runs up to this long prefetch the next run instead of their own continuation. That covers each
/// run's start, but holds a whole run of every tensor in the first-level cache.
pub(crate) const SHORT_RUN_BYTES: usize = 16 << 10;

/// A pass that reads its inputs twice counts on this fraction of the shared cache, which also holds
/// other layers' tensors and other programs'. Counting on too much costs it far more than too little.
pub(crate) const SHARED_CACHE_DIVISOR: usize = 2;

/// Outputs are streamed if the inputs alone fill this much of the shared cache, and all tensors
/// overflow it. Below that, most ordinary stores still hit the cache, which is faster than memory.
pub(crate) const STREAM_FILL: f64 = 2.0 / 3.0;

/// Shorter runs are not streamed: the partly written cache lines at their ends cost too much.
pub(crate) const MIN_STREAM_BYTES: usize = 1024;

/// How long a waiting thread spins before it starts to offer its core. Each offer is a system call,
/// which delays noticing that the wait is over.
pub(crate) const SPIN: Duration = Duration::from_micros(10);

/// How long a rayon helper waits for more work. It bridges a large call's forks and back-to-back
/// calls, and holds up other users of the pool for as long.
pub(crate) const LINGER: Duration = Duration::from_micros(60);
