//! The instructions that a call consists of, and running them.

use batchnorm_core::{Access, Arg, Call, Carver, Moments, Repack, Result, SavedArray};
use batchnorm_core::{inverse_deviation, with_element};

use crate::PrimitiveKey;
use crate::ffi::failure;
use crate::primitive::{Primitives, cached};

/// Each piece of scratch starts on a cache line, which oneDNN's streaming stores need.
const PIECE_ALIGN: usize = 64;

/// Some bytes into one of a call's arguments, which may be its scratch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    pub(crate) arg: Arg,
    pub(crate) offset: usize,
}

impl From<Arg> for Place {
    fn from(arg: Arg) -> Self {
        Self { arg, offset: 0 }
    }
}

impl Place {
    pub(crate) fn saved(array: SavedArray, channels: usize) -> Self {
        Self { arg: Arg::Saved, offset: array as usize * channels * size_of::<f32>() }
    }

    #[inline]
    fn address<T>(self, call: &Call) -> *mut T {
        call.address::<u8>(self.arg).wrapping_add(self.offset).cast()
    }
}

/// A batch's or a given mean and biased variance.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Statistics {
    pub(crate) mean: Place,
    pub(crate) variance: Place,
}

#[derive(Debug)]
pub(crate) enum Instruction {
    /// Runs a primitive on the places that its operation lists, and then its scratchpad.
    Primitive { key: PrimitiveKey, places: Vec<Place>, scratchpad_bytes: usize },
    /// Copies an input view into a dense tensor.
    Gather { repack: Repack, view: Arg, dense: Place },
    /// Writes or adds a dense tensor to an output view.
    Scatter { repack: Repack, view: Arg, dense: Place, access: Access },
    /// Zeroes the padding of a blocked output. oneDNN does so only if that of its inputs is zero.
    ClearPadding { repack: Repack, view: Arg },
    /// Sets one value for every channel.
    Fill { place: Place, value: f32 },
    /// Adds a parameter's gradient to the caller's.
    Accumulate { gradient: Place, total: Arg },
    /// Completes the saved arrays and updates the running statistics, as far as the call has them.
    Finish(Statistics),
}

#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) scratch: Carver,
    /// The size of the workspace that the instructions use, or 0.
    pub(crate) workspace_bytes: usize,
    /// What runs, in order: oneDNN's name for each primitive, and `repack` for each copy.
    pub(crate) names: Vec<String>,
}

impl Default for Program {
    fn default() -> Self {
        let scratch = Carver::new(PIECE_ALIGN);
        Self { instructions: Vec::new(), scratch, workspace_bytes: 0, names: Vec::new() }
    }
}

impl Instruction {
    /// # Safety
    ///
    /// The instruction must have been composed for the call's problem, the call must have the program's
    /// scratch and workspace, and OpenMP must grant the key's threads.
    #[inline]
    pub(crate) unsafe fn run(&self, call: &Call, cache: &Primitives) -> Result<()> {
        let (channels, dtype) = (call.problem().channels(), call.problem().dtype());
        // SAFETY: the composer gave each instruction places that hold what the instruction takes them to, and it
        // writes only outputs and scratch.
        unsafe {
            match *self {
                Self::Primitive { ref key, ref places, scratchpad_bytes } => {
                    let primitive = cached(cache, key)?;
                    // It may have been evicted and made again since the scratch was laid out.
                    if primitive.scratchpad_bytes() > scratchpad_bytes {
                        return Err(failure(format!("`{key}` has outgrown its scratchpad")));
                    }
                    primitive.run(places.iter().map(|place| place.address(call)))?;
                }
                Self::Gather { ref repack, view, dense } => {
                    with_element!(dtype, T => repack.gather::<T>(call.address(view), dense.address(call)))
                }
                Self::Scatter { ref repack, view, dense, access } => with_element!(dtype, T => {
                    repack.scatter::<T>(call.address(view), dense.address(call), access)
                }),
                Self::ClearPadding { ref repack, view } => {
                    with_element!(dtype, T => repack.clear::<T>(call.address(view)))
                }
                Self::Fill { place, value } => {
                    let values = place.address::<f32>(call);
                    (0..channels).for_each(|channel| *values.add(channel) = value);
                }
                Self::Accumulate { gradient, total } => {
                    let (from, to) = (gradient.address::<f32>(call), call.address::<f32>(total));
                    (0..channels).for_each(|channel| *to.add(channel) += *from.add(channel));
                }
                Self::Finish(statistics) => finish(call, statistics),
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// `statistics` must hold a value for each of the running call's channels.
#[inline]
unsafe fn finish(call: &Call, statistics: Statistics) {
    let problem = call.problem();
    let (channels, epsilon) = (problem.channels(), problem.epsilon());
    // SAFETY: the caller promises these arrays, which nothing below writes.
    let [means, variances] = [statistics.mean, statistics.variance]
        .map(|place| unsafe { std::slice::from_raw_parts(place.address::<f32>(call), channels) });

    if problem.has(Arg::Saved) {
        let [remainders, inverses] = [SavedArray::Remainder, SavedArray::InverseDeviation]
            .map(|array| Place::saved(array, channels).address::<f32>(call));
        for (channel, &variance) in variances.iter().enumerate() {
            // SAFETY: each saved array has a value per channel, and is the call's to write.
            unsafe {
                *remainders.add(channel) = 0.0;
                *inverses.add(channel) = inverse_deviation(variance.into(), epsilon) as f32;
            }
        }
    }
    if let Some(update) = call.running_update::<f32>() {
        let count = problem.x().values_per_channel() as f64;
        let batch = |channel: usize| {
            let (mean, variance) = (means[channel].into(), variances[channel].into());
            Moments { count, mean, remainder: 0.0, variance }
        };
        // SAFETY: the call is running, the channels exist, and this is the only thread.
        unsafe { update.apply(0..means.len(), batch) };
    }
}
