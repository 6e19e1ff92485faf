//! The numbers that planning trades off.

/// What [`Cuda`](crate::Cuda) assumes of a GPU when it compares ways to launch a problem. Any
/// values give right results. The defaults are estimates for an H100, and have not been fitted on
/// one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// Memory bandwidth per multiprocessor. Higher favours fewer barriers over fewer bytes.
    pub bytes_per_us: f64,
    /// How long a block takes to load and use a batch. Higher spreads small tensors over more
    /// blocks.
    pub latency_us: f64,
    /// The fixed cost of one group of channels in one block. Higher favours wider groups.
    pub group_us: f64,
    /// The cost of blocks waiting for each other. Higher gives each group fewer blocks.
    pub barrier_us: f64,
    /// The cost of starting a run of adjacent bytes, in bytes. Higher favours wider groups.
    pub seek_bytes: f64,
    /// The share of the L2 cache that still holds inputs when the second sweep starts. Higher
    /// tolerates groups that overflow shared memory.
    pub l2_share: f64,
    /// The part of each multiprocessor's shared memory that is left to its L1 cache, where loads
    /// wait. More leaves less room to keep inputs in.
    pub l1_bytes: usize,
    /// The most partial sums that every block of a group reads for itself. Beyond that they are
    /// added up once, at the cost of a second barrier.
    pub most_partials: usize,
    /// The most vectors that a thread takes when there is nothing to sum. More spread a block's
    /// set-up over more data; fewer leave less idle time at the end.
    pub streaming_steps: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            bytes_per_us: 22_000.0,
            latency_us: 1.2,
            group_us: 1.5,
            barrier_us: 1.5,
            seek_bytes: 16.0,
            l2_share: 0.25,
            l1_bytes: 32 << 10,
            most_partials: 2048,
            streaming_steps: 16,
        }
    }
}
