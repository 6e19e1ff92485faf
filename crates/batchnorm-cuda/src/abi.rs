//! All that the host and the kernel must agree on. `kernels/generated.cuh` is made from it.

use std::marker::PhantomData;

use batchnorm_core::{Arg, GradSums, MAX_RANK, Moments};
use bytemuck::Zeroable;

/// Defines constants, and a list of them for the generator.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub(crate) const $name: usize = $value;)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    /// The threads of a warp.
    WARP = 32;
    /// The bytes that a thread moves at once, where the layouts and addresses allow.
    VECTOR_BYTES = 16;
    /// The most rows that a thread loads at once.
    MAX_UNROLLED = 16;
    /// The size of the kernel's `Channel`, of which shared memory starts with one per channel.
    CHANNEL_BYTES = 10 * size_of::<f64>();
    /// The size of a channel's `Coefficients` in float.
    COEFFICIENTS_BYTES = 8 * size_of::<f32>();
    /// A cache line. Each team's counter of arrivals has one to itself.
    LINE_BYTES = 128;
    /// The most iterations of the pipeline. It adds up their sums in two levels of floats.
    MOST_PIPELINED = 2048;
}

/// The most blocks of a grid, and the most iterations of a thread and rows of an iteration, which
/// the kernel counts in 32 bits.
pub(crate) const MOST_COUNTED: usize = i32::MAX as usize;

const TENSORS: usize = Arg::TENSORS.len();

/// A type that CUDA C++ has too.
#[cfg(test)]
pub(crate) trait Declare {
    /// The declaration of a variable of this type.
    fn declare(name: &str) -> String;
}

/// Defines structs that the kernel has too, and their definitions in C++.
macro_rules! structs {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Zeroable)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$note])* pub(crate) $field: $type,)*
            }

            #[cfg(test)]
            impl Declare for $name {
                fn declare(name: &str) -> String {
                    format!("{} {name}", stringify!($name))
                }
            }
        )*

        /// Each struct's name, size and fields.
        #[cfg(test)]
        pub(crate) fn structs() -> Vec<(&'static str, usize, Vec<String>)> {
            vec![$((
                stringify!($name),
                size_of::<$name>(),
                vec![$(<$type>::declare(stringify!($field))),*],
            )),*]
        }
    };
}

/// Defines the bits of [`Params::flags`].
macro_rules! flags {
    ($($(#[$doc:meta])* $name:ident = $bit:literal;)*) => {
        $($(#[$doc])* pub(crate) const $name: u64 = 1 << $bit;)*

        #[cfg(test)]
        pub(crate) const FLAGS: &[(&str, u64)] = &[$((stringify!($name), $name)),*];
    };
}

flags! {
    /// Backward takes the statistics as constants.
    FROZEN = 0;
    ADD_TO_DX = 1;
    ADD_TO_DRESIDUAL = 2;
    ADD_TO_DSCALE = 3;
    ADD_TO_DSHIFT = 4;
    /// The running variance is unbiased.
    UNBIASED = 5;
    /// The given variance is unbiased.
    GIVEN_IS_UNBIASED = 6;
    /// A team adds up each channel's partial sums once, and then shares the totals.
    TWO_STAGES = 7;
}

/// The address of a `T` on the GPU, or 0 for what a call lacks.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(transparent)]
pub(crate) struct Pointer<T>(pub(crate) u64, PhantomData<T>);

impl<T> Pointer<T> {
    pub(crate) fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }
}

/// Values whose type depends on the variant.
type Untyped = Pointer<i8>;

structs! {
    /// One of the axes that a position is an index into.
    struct Axis {
        size: u64,
        /// `n / size` is `(high half of n × magic + n) >> shift`, if `n` lacks the word's top bit.
        magic: u64,
        shift: u64,
        strides: [u64; TENSORS],
    }

    /// How threads go over the tensors. Most fields are those of `Shape` and `Schedule`.
    struct Walk {
        channels: u64,
        channel_blocks: u64,
        positions: u64,
        block_channels: u32,
        span: u32,
        width: u32,
        rows: u32,
        /// The threads that add up one channel's sums.
        sub_warp: u32,
        team: u32,
        teams: u32,
        iterations: u32,
        kept: u32,
        axis_count: u32,
        /// The elements of a ragged plane.
        plane: u32,
        /// For the pipeline: the vectors from one interleaved row, or one plane, to the next.
        pitch: u32,
        /// For the pipeline: the vectors from the end of a plane to that channel's next one.
        gap: u32,
        /// The bytes of each channel block in a ReLU mask that goes by channel blocks.
        relu_mask_pitch: u32,
        coefficients_at: u32,
        warp_sums_at: u32,
        slots_at: u32,
        stash_at: u32,
        channel_strides: [u64; TENSORS],
        /// The logarithm of the channels that each tensor's layout blocks together.
        blocking_shifts: [u32; TENSORS],
        /// The fastest first.
        axes: [Axis; MAX_RANK - 1],
    }

    /// What packing a mask finds out about it.
    struct Validity {
        /// How many positions are valid.
        count: f64,
        /// The last of them.
        last: u64,
    }

    /// A call's arguments, then the parts of its scratch.
    struct Addresses {
        tensors: [Untyped; TENSORS],
        scale: Untyped,
        shift: Untyped,
        mean: Untyped,
        variance: Untyped,
        inverse_deviation: Untyped,
        saved: Untyped,
        moments: Pointer<Moments>,
        sums: Pointer<GradSums>,
        dscale: Untyped,
        dshift: Untyped,
        running: [Untyped; 2],
        updated: [Untyped; 2],
        batches: Pointer<u64>,
        mask: Pointer<u8>,
        lengths: Pointer<u64>,
        workspace: Pointer<u8>,
        /// For a cumulative average, a copy of the batch counter, which the kernel itself changes.
        batches_before: Pointer<u64>,
        validity: Pointer<Validity>,
        arrivals: Pointer<u32>,
        partials: Pointer<f64>,
        valid_bits: Pointer<u8>,
    }

    /// The kernel's one argument.
    struct Params {
        to: Addresses,
        /// The values in a channel, valid or not.
        count: f64,
        /// A power of two near `1 / count`. Sums are multiplied by it, so that they cannot overflow.
        shrink: f64,
        epsilon: f64,
        slope: f64,
        /// The weight of the batch in the running statistics.
        weight: f64,
        flags: u64,
        /// How many records for each channel the moments and sums that are read hold.
        ranks: u64,
        /// For lengths: the positions along the sequence axis, and in a whole sample.
        line: u64,
        sample_positions: u64,
        walk: Walk,
    }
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
