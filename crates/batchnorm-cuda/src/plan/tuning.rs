//! The numbers that planning trades off.

/// What [`Cuda`](crate::Cuda) assumes of a GPU when it compares ways to launch a problem. Any
/// values give right results. The defaults are for an H100, and are estimates unless they say that
/// they were measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// Memory bandwidth per multiprocessor, as measured. Higher favours fewer barriers over fewer
    /// bytes.
    pub bytes_per_us: f64,
    /// How long a block takes to load and use the rows that it loads at once. Higher spreads small
    /// tensors over more blocks.
    pub latency_us: f64,
    /// The fixed cost of one channel block in one block. Higher favours wider channel blocks.
    pub channel_block_us: f64,
    /// The cost of blocks waiting for each other, as measured. Higher makes teams smaller.
    pub barrier_us: f64,
    /// The cost of starting a run of adjacent bytes, in bytes. Higher favours wider channel blocks.
    pub seek_bytes: f64,
    /// The share of the L2 cache that still holds inputs when the second sweep starts, as measured.
    /// Higher tolerates channel blocks that overflow shared memory.
    pub l2_share: f64,
    /// The part of each multiprocessor's shared memory that is left to its L1 cache, where loads
    /// wait. More leaves less room to keep inputs in.
    pub l1_bytes: usize,
    /// The most partial sums that every block of a team reads for itself. Beyond that they are
    /// added up once, at the cost of a second barrier.
    pub most_partials: usize,
    /// The most vectors that a thread takes when there is nothing to sum. More spread a block's
    /// set-up over more data; fewer leave less idle time at the end.
    pub streaming_iterations: usize,
    /// The share of the multiprocessors that a cooperative grid leaves free. Such a grid starts only
    /// when all of it fits, so without room it would wait for any other kernel, such as an
    /// all-reduce. More leaves less shared memory to keep inputs in.
    pub spare_share: f64,
    /// The pipeline's own numbers.
    pub pipeline: PipelineTuning,
}

/// These were fitted to a sweep of schedules that a prototype of the pipeline ran on an H100. Costs
/// count the time in which every thread of a full GPU moves one vector: about 0.37 µs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PipelineTuning {
    /// The width of an interleaved channel block. A copy of 64-byte rows reached 2 TB/s, and one of
    /// 128-byte rows 2.7. Wider ones gain under 2%, and fewer of their rows stay on chip.
    pub row_bytes: usize,
    /// The narrowest rows of a large tensor. The general kernel, whose channel blocks can have any
    /// width, takes the rest.
    pub least_row_bytes: usize,
    /// Likewise the shortest planes: the general kernel reads several channels' planes together.
    pub least_plane_bytes: usize,
    /// Up to this size a tensor's time is latency, and not traffic.
    pub small_bytes: usize,
    /// The width of such a tensor's channel blocks. Narrow ones spread it over more multiprocessors,
    /// which then need not wait for each other.
    pub small_row_bytes: usize,
    /// The cost of finishing a channel block, while memory idles. Higher favours more teams, at the
    /// price of rows that are read twice.
    pub exchange: f64,
    /// The cost of clearing the teams' tables and of their first messages. Higher leaves larger
    /// tensors to teams of one block.
    pub cooperation: f64,
    /// The share of the multiprocessors that can keep memory busy. Higher favours full grids.
    pub saturating_share: f64,
    /// The most shared memory of a block. Less leaves more L1 cache; 196 KB and 228 KB did as well as
    /// each other on average.
    pub shared_bytes: usize,
    /// The most messages that every block of a team reads for itself. Beyond that each channel's are
    /// added up once, at the cost of a second message. This one is an estimate.
    pub most_messages: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            bytes_per_us: 22_000.0,
            latency_us: 1.2,
            channel_block_us: 1.5,
            barrier_us: 1.5,
            seek_bytes: 16.0,
            l2_share: 0.25,
            l1_bytes: 32 << 10,
            most_partials: 2048,
            streaming_iterations: 16,
            spare_share: 0.125,
            pipeline: PipelineTuning {
                row_bytes: 128,
                least_row_bytes: 64,
                least_plane_bytes: 256,
                small_bytes: 8 << 20,
                small_row_bytes: 32,
                exchange: 16.0,
                cooperation: 6.0,
                saturating_share: 0.8,
                shared_bytes: usize::MAX,
                most_messages: 512,
            },
        }
    }
}
