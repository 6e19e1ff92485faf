//! The kernel's one argument. `kernels/params.cuh` declares the same structs.

use batchnorm_core::{Arg, MAX_RANK};
use bytemuck::Zeroable;

/// The threads of a block.
pub(crate) const THREADS: usize = 256;

/// The threads of a warp.
pub(crate) const WARP: usize = 32;

/// The most blocks of a grid, and the most steps of a thread and rows of a step, which the kernel
/// counts in 32 bits.
pub(crate) const MOST_COUNTED: usize = i32::MAX as usize;

/// The size of the kernel's `Channel`, of which shared memory starts with one per channel.
pub(crate) const CHANNEL_BYTES: usize = 9 * size_of::<f64>();

/// The distance between two teams' counters of arrivals.
pub(crate) const ARRIVALS_BYTES: usize = 128;

/// The size of a pair of sums in the tables that a team exchanges.
pub(crate) const PARTIAL_BYTES: usize = 2 * size_of::<f64>();

const TENSORS: usize = Arg::TENSORS.len();

/// The bits of [`Params::flags`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flag {
    /// Backward takes the statistics as constants.
    Frozen = 1,
    AddToDx = 2,
    AddToDResidual = 4,
    AddToDScale = 8,
    AddToDShift = 16,
    /// The running variance is unbiased.
    Unbiased = 32,
    /// The given variance is unbiased.
    GivenIsUnbiased = 64,
    /// A team adds up its partial sums once, between two barriers.
    TwoStages = 128,
}

/// One of the axes that a position is an index into.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub(crate) struct Axis {
    size: u64,
    /// `n / size` is `(high half of n × magic + n) >> shift`, if `n` lacks the word's top bit.
    magic: u64,
    shift: u64,
    strides: [u64; TENSORS],
}

impl Axis {
    /// An axis that the kernel divides by in words of `bits` bits.
    pub(crate) fn new(axis: &batchnorm_core::Axis, bits: u32) -> Self {
        let size = axis.size.max(1) as u128;
        let shift = size.next_power_of_two().ilog2();
        Self {
            size: size as u64,
            magic: ((((1 << shift) - size) << bits) / size + 1) as u64,
            shift: shift.into(),
            strides: Arg::TENSORS.map(|arg| axis.strides[arg] as u64),
        }
    }
}

/// How threads go over the tensors. The fields are those of `Shape` and `Schedule`.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub(crate) struct Walk {
    pub(crate) channels: u64,
    pub(crate) groups: u64,
    pub(crate) positions: u64,
    pub(crate) group: u32,
    pub(crate) span: u32,
    pub(crate) width: u32,
    pub(crate) rows: u32,
    /// The threads that add up one channel's sums.
    pub(crate) crew: u32,
    pub(crate) team: u32,
    pub(crate) teams: u32,
    pub(crate) steps: u32,
    pub(crate) kept_steps: u32,
    pub(crate) axis_count: u32,
    pub(crate) slots_at: u32,
    pub(crate) stash_at: u32,
    pub(crate) channel_strides: [u64; TENSORS],
    /// The logarithm of each tensor's channel block.
    pub(crate) block_shifts: [u32; TENSORS],
    /// The fastest first.
    pub(crate) axes: [Axis; MAX_RANK - 1],
}

/// The arguments whose addresses [`Addresses::args`] holds.
pub(crate) const ARGS: [Arg; 20] = {
    use Arg::*;
    [
        X,
        Residual,
        Y,
        Dy,
        Dx,
        DResidual,
        Scale,
        Shift,
        Mean,
        Variance,
        Saved,
        Moments,
        GradSums,
        DScale,
        DShift,
        RunningMean,
        RunningVariance,
        UpdatedMean,
        UpdatedVariance,
        Batches,
    ]
};

/// Device addresses, or 0 for what the call lacks.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub(crate) struct Addresses {
    pub(crate) args: [u64; ARGS.len()],
    /// For a cumulative average, a copy of the batch counter, which the kernel itself changes.
    pub(crate) batches_before: u64,
    pub(crate) gates: u64,
    pub(crate) arrivals: u64,
    pub(crate) partials: u64,
}

impl Addresses {
    pub(crate) fn arg(&mut self, arg: Arg) -> &mut u64 {
        &mut self.args[ARGS.iter().position(|&it| it == arg).expect("the kernel takes it")]
    }
}

#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    pub(crate) to: Addresses,
    /// The values in a channel.
    pub(crate) count: f64,
    /// A power of two near `1 / count`. Sums are multiplied by it, so that they cannot overflow.
    pub(crate) shrink: f64,
    pub(crate) epsilon: f64,
    pub(crate) slope: f64,
    /// The weight of the batch in the running statistics.
    pub(crate) weight: f64,
    pub(crate) flags: u64,
    pub(crate) walk: Walk,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn magic_numbers_divide_exactly() {
        for bits in [32, 64] {
            let top = (1u128 << (bits - 1)) - 1;
            for size in (1..200).chain([65535, 65536, 65537, top / 16 - 1, top / 16]) {
                let axis =
                    batchnorm_core::Axis { size: size as usize, strides: Default::default() };
                let Axis { magic, shift, .. } = Axis::new(&axis, bits);
                for n in [0, 1, size - 1, size, top / size * size - 1, top / size * size, top] {
                    assert_eq!((((n * u128::from(magic)) >> bits) + n) >> shift, n / size);
                }
            }
        }
    }
}
