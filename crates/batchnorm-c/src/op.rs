//! From a call's arguments to an [`Op`].

use std::ffi::CStr;

use batchnorm::memory::Scalar;
use batchnorm::{Activation, BufferMut, Dy, Estimator, ForwardRecord, Grad, Momentum, Op};
use batchnorm::{Running, SavedArray, SavedMut, SavedRef, Stream, View};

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

/// Hands the op of a pass to `finish`, with any scratch. A forward op fills `record`. It is
/// compiled for each pass alone, since merging the ops of several takes longer than building one.
///
/// # Safety
///
/// Each pointer in `args` that the pass uses is null or valid.
#[inline(always)]
pub(crate) unsafe fn with_op<const PASS: u32, T>(
    args: &Args,
    purpose: Purpose,
    record: &mut ForwardRecord,
    finish: impl FnOnce(Op, Option<BufferMut>) -> batchnorm::Result<T>,
) -> Result<T> {
    let build = |loans: &Loans| Builder { args, loans, purpose }.build(PASS, record, finish);
    // SAFETY: the builder gives the loans only the pointers of `args`.
    unsafe { Loans::with(args.x, args.channel_axis, build) }
}

/// Its methods are always inlined, because an op is a kilobyte that each return would copy.
struct Builder<'a> {
    args: &'a Args,
    loans: &'a Loans<'a>,
    purpose: Purpose,
}

impl Builder<'_> {
    #[inline(always)]
    fn build<T>(
        &self,
        pass: u32,
        record: &mut ForwardRecord,
        finish: impl FnOnce(Op, Option<BufferMut>) -> batchnorm::Result<T>,
    ) -> Result<T> {
        let Self { args, loans, .. } = self;
        let (x, y) = (loans.x(), loans.operand("y", args.y)?);
        let residual = loans.operand("residual", args.residual)?;
        let gradients;
        let mut op = match pass {
            BATCHNORM_PASS_INFERENCE | BATCHNORM_PASS_FORWARD => {
                let y = required("y", y.as_ref())?;
                let op = match pass {
                    BATCHNORM_PASS_INFERENCE => self.inference(&x, y)?,
                    _ => self.forward(&x, y)?,
                };
                let op = op.epsilon(args.epsilon).activation(self.activation()?);
                op.with((!args.record.is_null()).then_some(record), Op::record)
            }
            _ => {
                gradients = [
                    loans.operand("dy", args.dy)?,
                    loans.operand("dx", args.dx)?,
                    loans.operand("dresidual", args.dresidual)?,
                ];
                let y = y.as_ref().map(|y| loans.view(y)).transpose()?;
                self.backward(pass, loans.view(&x)?, &gradients, record)?.with(y, Op::output)
            }
        };
        op = op.with(loans.input("scale", args.scale)?, Op::scale);
        op = op.with(loans.input("shift", args.shift)?, Op::shift);
        op = op.with(loans.input("mask", args.mask)?, Op::mask);
        op = op.with(loans.input("lengths", args.lengths)?, Op::lengths);
        op = op.with(residual.as_ref().map(|it| loans.view(it)).transpose()?, Op::residual);
        // SAFETY: by the promise of `with_op`.
        op = op.stream(unsafe { Stream::from_raw(args.stream) });
        let scratch = self.bytes("scratch", args.scratch).map(|it| loans.write(it)).transpose()?;
        Ok(finish(op, scratch)?)
    }

    #[inline(always)]
    fn inference<'s>(&'s self, x: &'s Operand, y: &'s Operand) -> Result<Op<'s>> {
        let [mean, variance] = self.running()?;
        let output = self.loans.view_mut(y)?;
        Ok(match y.is(x) {
            true => Op::inference_in_place(output, mean, variance),
            false => Op::inference(self.loans.view(x)?, output, mean, variance),
        })
    }

    #[inline(always)]
    fn forward<'s>(&'s self, x: &'s Operand, y: &'s Operand) -> Result<Op<'s>> {
        let Self { args, loans, .. } = self;
        let x = loans.view(x)?;
        let mut op = Op::forward(x, loans.view_mut(y)?);
        let mean = loans.output("running_mean", args.running_mean)?;
        let variance = loans.output("running_variance", args.running_variance)?;
        if mean.is_some() || variance.is_some() {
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
            op = op.update(running);
        }
        if !args.record.is_null() || !args.saved.data.is_null() {
            let mut saved = SavedMut::lent(loans.write(self.saved(x)?)?);
            if let Some(workspace) = self.bytes("workspace", args.workspace) {
                saved = saved.with_workspace(loans.write(workspace)?);
            }
            op = op.save(saved);
        }
        Ok(op)
    }

    #[inline(always)]
    fn backward<'s>(
        &'s self,
        pass: u32,
        x: View<'s>,
        [dy, dx, dresidual]: &'s [Option<Operand>; 3],
        record: &'s mut ForwardRecord,
    ) -> Result<Op<'s>> {
        let Self { args, loans, .. } = self;
        let dy = required("dy", dy.as_ref())?;
        let (dy, dx) = match dx {
            Some(dx) if dx.is(dy) && !args.accumulate_dx => {
                (Dy::ReplaceWithDx(loans.view_mut(dx)?), None)
            }
            _ => (Dy::Keep(loans.view(dy)?), dx.as_ref()),
        };
        let op = if pass == BATCHNORM_PASS_BACKWARD_FROM_STATISTICS {
            let array = |name, tensor| required(name, loans.input(name, tensor)?);
            let mean = array("batch_mean", args.batch_mean)?;
            let inverse = array("batch_inverse_deviation", args.batch_inverse_deviation)?;
            Op::backward(x, dy, SavedRef::from_inverse_deviation(mean, inverse, args.epsilon))
                .activation(self.activation()?)
        } else {
            // SAFETY: by the promise of `with_op`.
            *record = (*required("record", unsafe { args.record.as_ref() })?).into();
            if pass == BATCHNORM_PASS_FROZEN_BACKWARD {
                let [mean, variance] = self.running()?;
                Op::frozen_backward(x, dy, mean, variance).matching(record)
            } else {
                let mut saved = SavedRef::new(loans.read(self.saved(x)?)?, record);
                if let Some(workspace) = self.bytes("workspace", args.workspace) {
                    saved = saved.with_workspace(loans.read(workspace)?);
                }
                Op::backward(x, dy, saved)
            }
        };
        let [dx, dresidual] = [dx, dresidual.as_ref()].map(|it| it.map(|it| loans.view_mut(it)));
        Ok(op
            .with(grad(dx.transpose()?, args.accumulate_dx), Op::dx)
            .with(grad(dresidual.transpose()?, args.accumulate_dresidual), Op::dresidual)
            .with(grad(loans.output("dscale", args.dscale)?, args.accumulate_dscale), Op::dscale)
            .with(grad(loans.output("dshift", args.dshift)?, args.accumulate_dshift), Op::dshift))
    }

    /// The running mean and variance, to read.
    #[inline(always)]
    fn running(&self) -> Result<[batchnorm::Buffer<'_>; 2]> {
        let array = |name, tensor| required(name, self.loans.input(name, tensor)?);
        let mean = array("running_mean", self.args.running_mean)?;
        Ok([mean, array("running_variance", self.args.running_variance)?])
    }

    #[inline(always)]
    fn activation(&self) -> Result<Activation> {
        if self.args.activation.is_null() {
            return Ok(Activation::Identity);
        }
        // SAFETY: by the promise of `with_op`.
        Ok(match unsafe { CStr::from_ptr(self.args.activation) }.to_string_lossy().parse()? {
            Activation::LeakyRelu { .. } => Activation::LeakyRelu { slope: self.args.slope },
            activation => activation,
        })
    }

    #[inline(always)]
    fn saved(&self, x: View) -> Result<Region> {
        let (scalar, bytes) = (x.dtype().param(), saved_bytes(x.dtype(), x.layout().channels()));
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

#[inline(always)]
fn grad<T>(output: Option<T>, accumulates: bool) -> Option<Grad<T>> {
    output.map(if accumulates { Grad::Accumulate } else { Grad::Write })
}
