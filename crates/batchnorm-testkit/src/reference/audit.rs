//! One call's outputs, held against the reference channel by channel.

use std::collections::HashMap;
use std::fmt;

use batchnorm_core::{Arg, Estimator, Problem, Stored};

use super::Tolerance;
use super::array::Array;
use super::contract::Rounding;
use super::passes::{Blend, Channel, settle_remainder};

/// Compares a call's outputs with the reference. It widens one channel at a time, so a few channels
/// of a large call are cheap to check.
///
/// Name every input of the problem except [`Arg::Saved`], and the outputs to check. For a call in
/// place, or an accumulated gradient, the input is a copy from before the call.
///
/// ```
/// use batchnorm_core::{Arg, Layout, Op, Plan, View, ViewMut};
/// use batchnorm_testkit::{Audit, ReferenceBackend, Tolerance, ordinary};
///
/// let layout = Layout::channels_last(&[4, 100, 5])?;
/// let (x, mut y) = (ordinary::<f32>(Arg::X, &layout, 1), vec![0f32; layout.span()]);
/// let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
/// let problem = op.problem()?;
/// Plan::new(&ReferenceBackend, &problem)?.run(op, &mut [0u8; 0])?;
///
/// let audit = Audit::new(&problem).input(Arg::X, &x).output(Arg::Y, &y);
/// audit.check([0, 50, 99], Tolerance::CONTRACT)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Audit<'a> {
    problem: &'a Problem,
    blend: Option<Blend>,
    inputs: HashMap<Arg, (Array, &'a [u8])>,
    outputs: Vec<(Arg, Array, &'a [u8])>,
}

/// An output's value that is furthest from the reference.
#[derive(Clone, Copy, Debug)]
pub struct Discrepancy {
    /// The output.
    pub arg: Arg,
    /// The value's channel.
    pub channel: usize,
    /// Its place in the channel, counting the other axes in row-major order.
    pub index: usize,
    /// The reference's value.
    pub expected: f64,
    /// The call's value.
    pub actual: f64,
    /// The distance, in the units of a [`Tolerance`].
    pub error: f64,
}

impl<'a> Audit<'a> {
    /// An audit of a call that had this problem.
    pub fn new(problem: &'a Problem) -> Self {
        Self { problem, blend: None, inputs: HashMap::new(), outputs: Vec::new() }
    }

    /// What an argument held before the call.
    pub fn input<T: Stored>(mut self, arg: Arg, values: &'a [T]) -> Self {
        self.inputs.insert(arg, (Array::of(self.problem, arg), bytemuck::cast_slice(values)));
        self
    }

    /// What an argument held after the call.
    pub fn output<T: Stored>(mut self, arg: Arg, values: &'a [T]) -> Self {
        self.outputs.push((arg, Array::of(self.problem, arg), bytemuck::cast_slice(values)));
        self
    }

    /// How the running statistics were updated. Only a check of the updated values needs it.
    pub fn update(self, weight_of_new: f64, estimator: Estimator) -> Self {
        Self { blend: Some(Blend { weight_of_new, estimator }), ..self }
    }

    /// Fails with the worst value of the first output that is out of tolerance in `channels`.
    ///
    /// # Panics
    ///
    /// As [`Self::worst`].
    pub fn check(
        &self,
        channels: impl IntoIterator<Item = usize>,
        tolerance: Tolerance,
    ) -> Result<(), Discrepancy> {
        let limit = tolerance.of(self.problem.dtype());
        self.worst(channels).into_iter().find(|worst| worst.error > limit).map_or(Ok(()), Err)
    }

    /// The worst value in `channels` of each output that has values there.
    ///
    /// # Panics
    ///
    /// If an input was not named, or if no output was, or one that the call does not write.
    pub fn worst(&self, channels: impl IntoIterator<Item = usize>) -> Vec<Discrepancy> {
        assert!(!self.outputs.is_empty(), "the audit of `{}` has no output", self.problem);
        let mut worst: Vec<Option<Discrepancy>> = vec![None; self.outputs.len()];
        for channel in channels {
            let read = |arg| match self.inputs.get(&arg) {
                Some((array, bytes)) => array.read(bytes, channel),
                None => panic!("the audit of `{}` lacks the input {arg}", self.problem),
            };
            let mut reference =
                Channel { problem: self.problem, blend: self.blend, read: &read }.outputs();
            for (&(arg, array, bytes), worst) in self.outputs.iter().zip(&mut worst) {
                let Some((_, expected)) = reference.iter_mut().find(|output| output.0 == arg)
                else {
                    panic!("the reference for `{}` has no {arg}", self.problem);
                };
                let (actual, rounding) = (array.read(bytes, channel), Rounding::to(array.dtype));
                settle_remainder(arg, expected, &actual);
                let mut largest = worst.map_or(-1.0, |worst| worst.error);
                for (index, (bound, &actual)) in expected.iter().zip(&actual).enumerate() {
                    let expected = bound.value;
                    // A sum that is not finite depends on its order. `y` does not.
                    let same = || actual == expected || (actual.is_nan() && expected.is_nan());
                    let error = match arg == Arg::Y && !expected.is_finite() && !same() {
                        true => f64::INFINITY,
                        false => bound.error(actual, rounding),
                    };
                    if error > largest {
                        largest = error;
                        *worst = Some(Discrepancy { arg, channel, index, expected, actual, error });
                    }
                }
            }
        }
        worst.into_iter().flatten().collect()
    }
}

impl fmt::Display for Discrepancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arg, channel, index, expected, actual, error } = self;
        write!(f, "{arg} of channel {channel} at {index} is {actual:.8e}, not {expected:.8e}")?;
        write!(f, " (error {error:.1e})")
    }
}

impl std::error::Error for Discrepancy {}
