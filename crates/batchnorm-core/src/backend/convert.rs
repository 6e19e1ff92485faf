//! Brings a host call's statistics into the one form that kernels read.

use std::slice;

use crate::memory::Carver;
use crate::problem::Problem;
use crate::types::inverse_deviation;
use crate::types::{Access, Arg, Element, GradSums, Mergeable, Moments, Pass, SavedArray};
use crate::with_element;

/// The work in scratch that comes before the kernel, for a problem with
/// [unconverted statistics](Problem::unconverted_statistics).
#[derive(Debug)]
pub(super) struct Conversion {
    /// The problem that is left for the kernel.
    pub(super) problem: Problem,
    /// Where in scratch each converted argument goes.
    places: Vec<(Arg, usize)>,
}

impl Conversion {
    pub(super) fn new(given: &Problem) -> Self {
        let mut problem = Problem { ranks: 1, ..given.clone() };
        if given.pass() == Pass::Backward {
            for arg in [Arg::Mean, Arg::Variance, Arg::InverseDeviation] {
                problem.accesses.remove(arg);
            }
            problem.accesses.set(Arg::Saved, Access::Read);
        }
        Self { problem, places: Vec::new() }
    }

    /// Takes room for the converted arguments.
    pub(super) fn carve(&mut self, scratch: &mut Carver) {
        for (arg, bytes) in [
            (Arg::Saved, SavedArray::COUNT * self.problem.dtype().param().size()),
            (Arg::Moments, size_of::<Moments>()),
            (Arg::GradSums, size_of::<GradSums>()),
        ] {
            if self.problem.access(arg) == Some(Access::Read) {
                self.places
                    .push((arg, scratch.take(self.problem.channels().saturating_mul(bytes))));
            }
        }
    }

    /// Converts, and changes `addresses` into those of [`Self::problem`].
    ///
    /// # Safety
    ///
    /// `addresses` must be those of a validated host call of `given`, with the scratch that was carved.
    pub(super) unsafe fn run(&self, given: &Problem, addresses: &mut [*mut u8; Arg::COUNT]) {
        for &(arg, offset) in &self.places {
            let from = addresses[arg as usize];
            let to = addresses[Arg::Scratch as usize].wrapping_add(offset);
            // SAFETY: validation has sized the inputs, and `carve` the aligned room at `to`.
            unsafe {
                match arg {
                    Arg::Moments => merge::<Moments>(given, from.cast(), to.cast()),
                    Arg::GradSums => merge::<GradSums>(given, from.cast(), to.cast()),
                    _ => with_element!(given.dtype().param(), P => {
                        expand::<P>(given, addresses, to.cast())
                    }),
                }
            }
            addresses[arg as usize] = to;
        }
    }
}

/// Merges each channel's entries in rank order.
///
/// # Safety
///
/// `from` must hold `ranks × C` entries, and `to` have room for `C`.
unsafe fn merge<R: Mergeable>(problem: &Problem, from: *const R, to: *mut R) {
    let channels = problem.channels();
    // SAFETY: by this function's contract, that many entries are there to read.
    let all = unsafe { slice::from_raw_parts(from, problem.ranks() * channels) };
    for channel in 0..channels {
        let merged = all[channel..].iter().step_by(channels).copied().fold(R::default(), R::merge);
        // SAFETY: by the same contract, `to` has a place for each channel.
        unsafe { to.add(channel).write(merged) };
    }
}

/// Writes the [`SavedArray`]s of a mean with a variance or an inverse deviation, and takes those
/// from `addresses`.
///
/// # Safety
///
/// They must hold a `P` for each channel, and `to` have room for the arrays.
unsafe fn expand<P: Element>(problem: &Problem, addresses: &mut [*mut u8; Arg::COUNT], to: *mut P) {
    let (channels, epsilon) = (problem.channels(), problem.epsilon());
    let spread = if problem.has(Arg::Variance) { Arg::Variance } else { Arg::InverseDeviation };
    let [means, spreads] = [Arg::Mean, spread].map(|arg| {
        let address = std::mem::take(&mut addresses[arg as usize]);
        // SAFETY: by this function's contract, it holds a `P` for each channel.
        unsafe { slice::from_raw_parts(address.cast::<P>(), channels) }
    });
    for (channel, (mean, value)) in means.iter().zip(spreads).enumerate() {
        let (variance, inverse) = match (spread, value.to_f64()) {
            (Arg::Variance, variance) => (variance, inverse_deviation(variance, epsilon)),
            // This is what forward saves for a constant channel with no epsilon.
            (_, 0.0) if epsilon == 0.0 => (0.0, 0.0),
            // Unlike `max`, `clamp` keeps a NaN.
            (_, inverse) => ((inverse.powi(-2) - epsilon).clamp(0.0, f64::INFINITY), inverse),
        };
        for (array, value) in [
            (SavedArray::Mean, mean.to_f64()),
            (SavedArray::Remainder, 0.0),
            (SavedArray::Variance, variance),
            (SavedArray::InverseDeviation, inverse),
        ] {
            // SAFETY: by the same contract, `to` has room for every array.
            unsafe { to.add(array as usize * channels + channel).write(P::from_f64(value)) };
        }
    }
}
