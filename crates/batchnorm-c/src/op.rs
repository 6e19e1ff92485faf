//! From a call's arguments to an [`Op`].

use std::ffi::CStr;

use batchnorm::backend::Arg;
use batchnorm::memory::Scalar;
use batchnorm::{Activation, Buffer, BufferMut, Derivative, Dy, Estimator, ForwardRecord, Grad};
use batchnorm::{Momentum, Op, Pass, Running, SavedArray, SavedMut, SavedRef, Stream};

use crate::args::*;
use crate::error::{Result, invalid};
use crate::loans::{Loans, Operand, Region, UNTOUCHED, required};

/// What an op is built for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Run,
    /// The memory whose size is asked for need not be there yet.
    Measure,
}

/// Hands the op of a pass to `finish`, with any scratch. A forward op fills `record`, and a backward
/// op reads it.
///
/// # Safety
///
/// Each pointer in `args` that the pass uses is null or valid.
pub(crate) unsafe fn with_op<T>(
    pass: u32,
    args: &Args,
    purpose: Purpose,
    record: &mut ForwardRecord,
    finish: impl FnOnce(Op, Option<BufferMut>) -> batchnorm::Result<T>,
) -> Result<T> {
    let build = |loans: &Loans| {
        let builder = Builder { args, loans, purpose };
        let (x, y) = (loans.x(), loans.operand("y", args.y)?);
        let residual = loans.operand("residual", args.residual)?;
        let scratch = builder.bytes("scratch", args.scratch);
        let scratch = scratch.map(|it| loans.write(it)).transpose()?;
        if gives_y(pass) {
            let y = required("y", y.as_ref())?;
            let mut op = if pass == BATCHNORM_PASS_FORWARD {
                Op::forward(loans.view(&x)?, loans.view_mut(y)?)
            } else if y.is(&x) {
                let [mean, variance] = builder.running()?;
                Op::inference_in_place(loans.view_mut(y)?, mean, variance)
            } else {
                let [mean, variance] = builder.running()?;
                Op::inference(loans.view(&x)?, loans.view_mut(y)?, mean, variance)
            };
            builder.add_forward_options(&mut op, pass, record)?;
            builder.add_inputs(&mut op, residual.as_ref())?;
            return Ok(finish(op, scratch)?);
        }

        let dy = required("dy", loans.operand("dy", args.dy)?)?;
        let dresidual = loans.operand("dresidual", args.dresidual)?;
        let mut dx = loans.operand("dx", args.dx)?;
        let dy = match dx.take_if(|dx| !args.accumulate_dx && dx.is(&dy)) {
            Some(_) => Dy::ReplaceWithDx(loans.view_mut(&dy)?),
            None => Dy::Keep(loans.view(&dy)?),
        };
        let input = loans.view(&x)?;
        let mut op = if pass == BATCHNORM_PASS_FROZEN_BACKWARD {
            let [mean, variance] = builder.running()?;
            Op::frozen_backward(input, dy, mean, variance).matching(record)
        } else {
            Op::backward(input, dy, builder.saved_by_forward(pass, record)?)
        };
        builder.add_backward_options(&mut op, pass, [&y, &dx, &dresidual].map(Option::as_ref))?;
        builder.add_inputs(&mut op, residual.as_ref())?;
        if y.as_ref().is_some_and(|y| y.is(&x)) && !loans.x_layout.is_empty() {
            check_x_is_unused(&op)?;
        }
        Ok(finish(op, scratch)?)
    };
    // SAFETY: the builder gives the loans only the pointers of `args`.
    unsafe { Loans::with(args.x, args.channel_axis, build) }
}

pub(crate) fn gives_y(pass: u32) -> bool {
    matches!(pass, BATCHNORM_PASS_INFERENCE | BATCHNORM_PASS_FORWARD)
}

/// For a backward op whose `x` has been overwritten with `y`.
#[cold]
fn check_x_is_unused(op: &Op) -> Result<()> {
    let problem = op.problem()?;
    if problem.pass() != Pass::FrozenBackward
        || problem.has(Arg::DScale)
        || problem.activation().derivative() == Derivative::FromInput
    {
        invalid!("y must not be x, because these gradients need the values that x had in forward");
    }
    Ok(())
}

/// [`Op::with`] where the op lies. An op is most of a kilobyte, and moving it for each argument that
/// may be absent would cost a small call more than all the checks do.
#[inline(always)]
fn add<'a, T>(op: &mut Op<'a>, value: Option<T>, method: impl FnOnce(Op<'a>, T) -> Op<'a>) {
    if let Some(value) = value {
        // SAFETY: the op is put back. Its methods do not panic, and it has nothing to drop.
        unsafe { std::ptr::write(op, method(std::ptr::read(op), value)) }
    }
}

#[inline(always)]
fn add_gradient<'a, T>(
    op: &mut Op<'a>,
    output: Option<T>,
    accumulates: bool,
    method: impl FnOnce(Op<'a>, Grad<T>) -> Op<'a>,
) {
    match accumulates {
        true => add(op, output.map(Grad::Accumulate), method),
        false => add(op, output.map(Grad::Write), method),
    }
}

struct Builder<'a> {
    args: &'a Args,
    loans: &'a Loans<'a>,
    purpose: Purpose,
}

impl<'a> Builder<'a> {
    #[inline(never)]
    fn add_forward_options(
        &self,
        op: &mut Op<'a>,
        pass: u32,
        record: &'a mut ForwardRecord,
    ) -> Result<()> {
        let &Self { args, loans, .. } = self;
        add(op, Some(args.epsilon), Op::epsilon);
        add(op, Some(self.activation()?), Op::activation);
        add(op, (!args.record.is_null()).then_some(record), Op::record);
        if pass == BATCHNORM_PASS_INFERENCE {
            return Ok(());
        }
        add(op, self.update()?, Op::update);
        if !args.record.is_null() || !args.saved.data.is_null() {
            let mut saved = SavedMut::lent(loans.write(self.saved()?)?);
            if let Some(workspace) = self.bytes("workspace", args.workspace) {
                saved = saved.with_workspace(loans.write(workspace)?);
            }
            add(op, Some(saved), Op::save);
        }
        Ok(())
    }

    #[inline(always)]
    fn update(&self) -> Result<Option<Running<'a>>> {
        let &Self { args, loans, .. } = self;
        let mean = loans.output("running_mean", args.running_mean)?;
        let variance = loans.output("running_variance", args.running_variance)?;
        if mean.is_none() && variance.is_none() {
            return Ok(None);
        }
        let momentum = match args.momentum_kind {
            BATCHNORM_MOMENTUM_OF_NEW => Momentum::OfNew(args.momentum),
            BATCHNORM_MOMENTUM_OF_OLD => Momentum::OfOld(args.momentum),
            BATCHNORM_MOMENTUM_CUMULATIVE => Momentum::Cumulative,
            kind => invalid!(
                "momentum_kind must be one of the BATCHNORM_MOMENTUM_ constants, got {kind}"
            ),
        };
        let estimator = match args.biased_running_variance {
            true => Estimator::Biased,
            false => Estimator::Unbiased,
        };
        let (mean, variance) =
            (required("running_mean", mean)?, required("running_variance", variance)?);
        let mut running = Running::new(mean, variance).momentum(momentum).estimator(estimator);
        if let Some(batches) = loans.output("batches", args.batches)? {
            running = running.batches(batches);
        }
        Ok(Some(running))
    }

    #[inline(always)]
    fn saved_by_forward(&self, pass: u32, record: &'a ForwardRecord) -> Result<SavedRef<'a>> {
        let &Self { args, loans, .. } = self;
        if pass == BATCHNORM_PASS_BACKWARD_FROM_STATISTICS {
            let array = |name, tensor| required(name, loans.input(name, tensor)?);
            let mean = array("batch_mean", args.batch_mean)?;
            let inverse = array("batch_inverse_deviation", args.batch_inverse_deviation)?;
            return Ok(SavedRef::from_inverse_deviation(mean, inverse, args.epsilon));
        }
        let saved = SavedRef::new(loans.read(self.saved()?)?, record);
        Ok(match self.bytes("workspace", args.workspace) {
            Some(workspace) => saved.with_workspace(loans.read(workspace)?),
            None => saved,
        })
    }

    #[inline(never)]
    fn add_backward_options(
        &self,
        op: &mut Op<'a>,
        pass: u32,
        [y, dx, dresidual]: [Option<&'a Operand>; 3],
    ) -> Result<()> {
        let &Self { args, loans, .. } = self;
        if pass == BATCHNORM_PASS_BACKWARD_FROM_STATISTICS {
            add(op, Some(self.activation()?), Op::activation);
        }
        add(op, y.map(|y| loans.view(y)).transpose()?, Op::output);
        let dx = dx.map(|it| loans.view_mut(it)).transpose()?;
        add_gradient(op, dx, args.accumulate_dx, Op::dx);
        let dresidual = dresidual.map(|it| loans.view_mut(it)).transpose()?;
        add_gradient(op, dresidual, args.accumulate_dresidual, Op::dresidual);
        add_gradient(op, loans.output("dscale", args.dscale)?, args.accumulate_dscale, Op::dscale);
        add_gradient(op, loans.output("dshift", args.dshift)?, args.accumulate_dshift, Op::dshift);
        Ok(())
    }

    /// Adds what every pass takes.
    #[inline(never)]
    fn add_inputs(&self, op: &mut Op<'a>, residual: Option<&'a Operand>) -> Result<()> {
        let &Self { args, loans, .. } = self;
        add(op, loans.input("scale", args.scale)?, Op::scale);
        add(op, loans.input("shift", args.shift)?, Op::shift);
        add(op, loans.input("mask", args.mask)?, Op::mask);
        add(op, loans.input("lengths", args.lengths)?, Op::lengths);
        add(op, residual.map(|it| loans.view(it)).transpose()?, Op::residual);
        // SAFETY: by the promise of `with_op`.
        add(op, Some(unsafe { Stream::from_raw(args.stream) }), Op::stream);
        Ok(())
    }

    /// The running mean and variance, to read.
    #[inline(always)]
    fn running(&self) -> Result<[Buffer<'a>; 2]> {
        let mean = self.loans.input("running_mean", self.args.running_mean)?;
        let variance = self.loans.input("running_variance", self.args.running_variance)?;
        Ok([required("running_mean", mean)?, required("running_variance", variance)?])
    }

    #[inline(always)]
    fn activation(&self) -> Result<Activation> {
        if self.args.activation.is_null() {
            return Ok(Activation::Identity);
        }
        // SAFETY: by the promise of `with_op`.
        let name = unsafe { CStr::from_ptr(self.args.activation) };
        let known = Activation::ALL.into_iter().find(|it| it.name().as_bytes() == name.to_bytes());
        Ok(match known.map_or_else(|| name.to_string_lossy().parse(), Ok)? {
            Activation::LeakyRelu { .. } => Activation::LeakyRelu { slope: self.args.slope },
            activation => activation,
        })
    }

    #[inline(always)]
    fn saved(&self) -> Result<Region> {
        let (dtype, channels) = (self.loans.dtype, self.loans.x_layout.channels());
        let (scalar, bytes) = (dtype.param(), saved_bytes(dtype, channels));
        let data = match self.args.saved {
            _ if self.purpose == Purpose::Measure => UNTOUCHED.cast(),
            Memory { bytes: actual, .. } if actual < bytes => {
                invalid!("saved must hold {bytes} bytes, got {actual}")
            }
            Memory { data, .. } => data,
        };
        Ok(self.loans.memory("saved", Memory { data, bytes }, scalar.into()))
    }

    /// Optional memory, on which no plan depends.
    #[inline(always)]
    fn bytes(&self, name: &'static str, memory: Memory) -> Option<Region> {
        let is_given = !memory.data.is_null() || memory.bytes > 0;
        (is_given && self.purpose == Purpose::Run)
            .then(|| self.loans.memory(name, memory, Scalar::U8))
    }
}

pub(crate) fn saved_bytes(dtype: batchnorm::DType, channels: usize) -> usize {
    channels.saturating_mul(SavedArray::COUNT * dtype.param().size())
}
