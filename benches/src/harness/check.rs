//! Whether a contender computes what a row asks for.

use anyhow::Result;
use batchnorm::{Element, Layout, Op, Saved, View, ViewMut};
use batchnorm_core::{Arg, with_element};
use batchnorm_testkit::{Audit, Discrepancy, Tolerance};
use fastrand::Rng;
use itertools::{Itertools, chain, iproduct};

use crate::contenders::Role;
use crate::job::data::{self, Channel};
use crate::job::{Buffers, EPSILON};
use crate::rows::{Epilogue, Pass, Row};

/// Loose enough for a peer that sums in f32 and rounds between its operations. A missing term, a
/// wrong layout or the wrong statistics are far outside it.
const PEER: Tolerance = Tolerance { f32: 0.02, f64: 1e-6, f16: 0.02, bf16: 0.02 };

/// A sample has about this many values. The reference takes tens of nanoseconds for each, so more
/// would make checking most of a run's time.
const SAMPLE_VALUES: usize = 150_000;

/// The reference holds a whole channel, at about 100 bytes a value. A sample leaves out longer ones.
const LONGEST_SAMPLED_CHANNEL: usize = 8 << 20;

/// Which channels are compared with the reference. All are checked for having been written.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Coverage {
    /// The last, and random others.
    Sample,
    /// Every one. It takes several times as long as the timing.
    All,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Right,
    /// Every value was written, but the channels are too long to compare.
    Written,
    Wrong(String),
}

impl Coverage {
    fn channels(self, row: &Row, repeats: usize, role: Role) -> Vec<usize> {
        let is_asked = |&index: &usize| role != Role::Peer || Channel::new(row, index).is_easy();
        let mut asked = (0..row.channels()).filter(is_asked);
        match (self, row.values_per_channel()) {
            (Self::All, _) => asked.collect(),
            (Self::Sample, values) if values > LONGEST_SAMPLED_CHANNEL => Vec::new(),
            (Self::Sample, values) => {
                let (mut rng, last) = (Rng::with_seed(row.traffic() as u64), asked.next_back());
                // A GPU takes far less time over a row than the reference over a full sample.
                let count = SAMPLE_VALUES / values / repeats.min(8);
                chain(rng.choose_multiple(asked, count), last).collect()
            }
        }
    }

    /// Holds a layer's outputs, which were [poisoned](poison) before its call, to the accuracy
    /// contract, or a peer's to a loose bound. The call had `repeats` times the layer's samples.
    pub(super) fn check(self, layer: &Buffers, repeats: usize, role: Role) -> Result<Verdict> {
        let is_poisoned = |&arg: &Arg| match layer.row.scalar_of(arg).size() {
            2 => layer.values(arg).contains(&u16::MAX),
            4 => layer.values(arg).contains(&u32::MAX),
            _ => layer.values(arg).contains(&u64::MAX),
        };
        if let Some(arg) = outputs(&layer.row).find(is_poisoned) {
            return Ok(Verdict::Wrong(format!("some of {arg} was not written")));
        }
        let channels = self.channels(&layer.row, repeats, role);
        let tolerance = if role == Role::Peer { PEER } else { Tolerance::CONTRACT };
        if channels.is_empty() {
            return Ok(Verdict::Written);
        }
        let fault =
            with_element!(layer.row.dtype, T => audit::<T>(layer, &channels, repeats, tolerance))?;
        let wrong = |it: Discrepancy| Discrepancy { channel: channels[it.channel], ..it };
        Ok(fault.map_or(Verdict::Right, |it| Verdict::Wrong(wrong(it).to_string())))
    }
}

/// The valid values of these channels of a tensor, one channel after another.
fn gather<T: Element>(layer: &Buffers, tensor: Arg, channels: &[usize]) -> Vec<T> {
    let (layout, values, mask) = (layer.layout(tensor), layer.values(tensor), Arg::Mask);
    let (dims, strides, block) = (layout.dims(), layout.strides(), layout.block());
    let mut offsets = if values.is_empty() { Vec::new() } else { vec![0] };
    for axis in (0..dims.len()).filter(|&axis| axis != 1) {
        offsets = iproduct!(offsets, 0..dims[axis]).map(|(at, i)| at + i * strides[axis]).collect();
    }
    let mut valid = layer.values::<u8>(mask).iter();
    offsets.retain(|_| valid.next() != Some(&0));
    let firsts = channels.iter().map(|channel| channel / block * strides[1] + channel % block);
    firsts.flat_map(|first| offsets.iter().map(move |offset| values[first + offset])).collect()
}

/// What forward and backward have in common.
struct Options<'a, P> {
    row: &'a Row,
    scale: &'a [P],
    shift: &'a [P],
    residual: Option<View<'a>>,
}

impl<P: Element> Options<'_, P> {
    fn complete<'a>(&'a self, op: Op<'a>) -> Op<'a> {
        let op = op.scale(self.scale).shift(self.shift).with(self.residual, Op::residual);
        op.epsilon(EPSILON).activation(self.row.epilogue.activation())
    }
}

/// Audits the dense call that has just those values.
fn audit<T: Element>(
    layer: &Buffers,
    channels: &[usize],
    repeats: usize,
    tolerance: Tolerance,
) -> Result<Option<Discrepancy>> {
    use Arg::{DResidual, DScale, DShift, Dx, Dy, Mean, Residual, Scale, Shift, Variance, X, Y};
    let row = &layer.row;
    let [x, residual, y, dy, dx, dresidual] =
        [X, Residual, Y, Dy, Dx, DResidual].map(|arg| gather::<T>(layer, arg, channels));
    let pick = |arg, divisor: usize| {
        let value = |&at: &usize| layer.values::<T::Param>(arg)[at].to_f64() / divisor as f64;
        channels.iter().map(value).map(T::Param::from_f64).collect_vec()
    };
    let [scale, shift, mean, variance] = [Scale, Shift, Mean, Variance].map(|arg| pick(arg, 1));
    let [dscale, dshift] = [DScale, DShift].map(|arg| pick(arg, repeats));

    // Only an op can describe a problem, and only a forward call can make a backward op.
    let layout = Layout::contiguous(&[channels.len(), x.len() / channels.len()], 0)?;
    let ([mut first, mut second], mut saved) = ([x.clone(), x.clone()], Saved::new());
    let (view, adds) = (|values| View::new(values, &layout), row.epilogue == Epilogue::AddRelu);
    let added = adds.then(|| view(&residual)).transpose()?;
    let options = Options { row, scale: &scale, shift: &shift, residual: added };
    let mut output = ViewMut::new(&mut first, &layout)?;
    let forward = options.complete(match row.pass.forward() {
        Pass::Forward => Op::forward(view(&x)?, output.reborrow()),
        _ => Op::inference(view(&x)?, output.reborrow(), &mean, &variance),
    });
    let mut checks = vec![(forward.problem()?, vec![(Y, bytemuck::cast_slice::<_, u8>(&y))])];
    if row.pass.is_backward() {
        let backward = match row.pass {
            Pass::Backward => {
                batchnorm::run(forward.save(&mut saved))?;
                Op::backward(view(&x)?, view(&dy)?, &saved)
            }
            _ => Op::frozen_backward(view(&x)?, view(&dy)?, &mean, &variance),
        };
        let ([mut a, mut b], mut third) = ([scale.clone(), scale.clone()], x.clone());
        let op = options.complete(backward).output(view(&y)?).dscale(&mut a).dshift(&mut b);
        let op = op.with(adds.then_some(ViewMut::new(&mut third, &layout)?), Op::dresidual);
        let sums =
            [(DScale, &dscale), (DShift, &dshift)].map(|it| (it.0, bytemuck::cast_slice(it.1)));
        let tensors =
            [(Dx, &dx), (DResidual, &dresidual)].map(|it| (it.0, bytemuck::cast_slice(it.1)));
        let outputs = chain(tensors, sums).filter(|(_, bytes)| !bytes.is_empty()).collect();
        checks.push((op.dx(ViewMut::new(&mut second, &layout)?).problem()?, outputs));
    }
    // The forward row checks `y`, unless forward is only timed together with backward.
    let timed = checks.iter().skip(usize::from(row.pass.is_backward() && !row.with_forward));
    Ok(timed.into_iter().find_map(|(problem, outputs)| {
        let audit = Audit::new(problem).input(X, &x).input(Residual, &residual).input(Y, &y);
        let audit = audit.input(Dy, &dy).input(Scale, &scale).input(Shift, &shift);
        let audit = audit.input(Mean, &mean).input(Variance, &variance);
        let audit = outputs.iter().fold(audit, |audit, &(arg, bytes)| audit.output(arg, bytes));
        audit.check(0..channels.len(), tolerance).err()
    }))
}

/// Fills a layer's outputs with NaN, so that what another contender left there cannot pass.
pub(super) fn poison(layer: &mut Buffers) {
    outputs(&layer.row).for_each(|arg| layer.values_mut(arg).fill(u8::MAX));
    data::reset(layer);
}

/// What the row's call writes, and the forward call before it.
fn outputs(row: &Row) -> impl Iterator<Item = Arg> + use<> {
    let sums = row.pass.is_backward().then_some([Arg::DScale, Arg::DShift]);
    chain([Arg::Y, Arg::Dx, Arg::DResidual], sums.into_iter().flatten())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;
    use crate::contenders::{Lineup, Program};
    use crate::job::{Arena, Job};
    use crate::rows::{extras, suite};

    #[test]
    fn a_wrong_or_missing_value_in_any_output_is_noticed() {
        let Program::Rust(ours) = Lineup::Cpu.contenders()[0].program else { panic!() };
        for (row, dtype) in iproduct!(extras::tiny(), suite::DTYPES) {
            let with_forward = row.pass.is_backward();
            let row = Row { epilogue: Epilogue::AddRelu, dtype, with_forward, ..row };
            let job = Job::row(&row).unwrap();
            let file = Arena::file(job.layers[0].end).unwrap();
            let arena = Arena::map(file.as_raw_fd()).unwrap();
            // SAFETY: the contender runs only between the uses of these buffers.
            let layer = &mut unsafe { arena.bind(&job.layers[0]) }.unwrap();
            let verdict = |layer: &Buffers, role| Coverage::Sample.check(layer, 1, role).unwrap();
            data::fill(layer);
            poison(layer);
            let unwritten = Verdict::Wrong("some of y was not written".into());
            assert_eq!(verdict(layer, Role::Ours), unwritten, "{row}");
            ours(&job, arena).unwrap().unwrap().once(0).unwrap();
            assert_eq!(verdict(layer, Role::Ours), Verdict::Right, "{row}");

            for arg in outputs(&row) {
                // The top byte of the last value, which this makes large.
                let Some(last) = layer.values::<u8>(arg).len().checked_sub(1) else { continue };
                let old = std::mem::replace(&mut layer.values_mut(arg)[last], 0x70u8);
                let Verdict::Wrong(fault) = verdict(layer, Role::Peer) else {
                    panic!("{row}: {arg}")
                };
                assert!(fault.starts_with(&format!("{arg} of channel 63")), "{row}: {fault}");
                layer.values_mut(arg)[last] = old;
            }
        }
    }
}
