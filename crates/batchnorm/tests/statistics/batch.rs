//! A training step on some samples of a seeded batch, and the check of all its parts together.

use std::ops::Range;

use batchnorm::backend::Arg;
use batchnorm::{Activation, Element, Estimator, Format, Layout, Op, Result, Running, Saved};
use batchnorm::{SyncGroup, View, ViewMut};
use batchnorm_testkit::{Audit, Tolerance, ordinary};
use itertools::{Itertools, iproduct};

use crate::threads::on_ranks;

/// Samples, channels, positions.
const DIMS: [usize; 3] = [7, 19, 150];
pub(crate) const SAMPLES: usize = DIMS[0];
pub(crate) const CHANNELS: usize = DIMS[1];

/// Uneven shards of the samples. One is empty.
pub(crate) const SHARDS: [Range<usize>; 3] = [0..1, 1..1, 1..DIMS[0]];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    format: Format,
    activation: Activation,
    pub(crate) padding: Padding,
}

/// How the padding of a batch is marked. It holds NaN in every input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Padding {
    None,
    Lengths,
    Mask,
}

/// The first shard has one value, and one sample has none.
static LENGTHS: [u64; DIMS[0]] = [1, 150, 0, 64, 97, 149, 31];

impl Options {
    pub(crate) fn all() -> impl Iterator<Item = Self> + Clone {
        use Activation::*;
        let formats = [Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(8)];
        let activations = [Identity, Relu, Relu6, LeakyRelu { slope: 0.1 }, Silu];
        let paddings = [Padding::None, Padding::Lengths, Padding::Mask];
        iproduct!(formats, activations, paddings).map(|(format, activation, padding)| Self {
            format,
            activation,
            padding,
        })
    }

    fn is_valid(&self, sample: usize, position: usize) -> bool {
        let is_within = (position as u64) < LENGTHS[sample];
        match self.padding {
            Padding::None => true,
            Padding::Lengths => is_within,
            Padding::Mask => is_within && position % 41 != 7,
        }
    }

    /// The offsets of a whole tensor's valid values, or of its padding, as `[values, channels]`.
    fn offsets(&self, are_valid: impl Fn(bool) -> bool) -> Vec<usize> {
        let layout = self.layout(DIMS[0]);
        iproduct!(0..DIMS[0], 0..DIMS[2], 0..CHANNELS)
            .filter(|&(sample, position, _)| are_valid(self.is_valid(sample, position)))
            .map(|(sample, position, channel)| layout.offset(&[sample, channel, position]).unwrap())
            .collect()
    }

    fn layout(&self, samples: usize) -> Layout {
        Layout::dense(&[samples, CHANNELS, DIMS[2]], 1, self.format).unwrap()
    }
}

pub(crate) struct Batch<T: Element> {
    options: Options,
    x: Vec<T>,
    residual: Vec<T>,
    dy: Vec<T>,
    scale: Vec<T::Param>,
    shift: Vec<T::Param>,
    old_mean: Vec<T::Param>,
    old_variance: Vec<T::Param>,
}

/// What a training step writes.
#[derive(Debug, PartialEq)]
pub(crate) struct Outputs<T: Element> {
    y: Vec<T>,
    dx: Vec<T>,
    dresidual: Vec<T>,
    dscale: Vec<T::Param>,
    dshift: Vec<T::Param>,
    running: [Vec<T::Param>; 2],
}

impl<T: Element> Batch<T> {
    pub(crate) fn new(options: Options) -> Self {
        let layout = options.layout(DIMS[0]);
        let padding = options.offsets(|is_valid| !is_valid);
        let tensor = |arg| {
            let mut values = ordinary(arg, &layout, 7);
            padding.iter().for_each(|&offset| values[offset] = T::from_f64(f64::NAN));
            values
        };
        let per_channel = |arg| ordinary(arg, &layout, 7);
        let mut x: Vec<T> = tensor(Arg::X);
        // Samples have different means, and channel 0 one that is far from zero.
        for (sample, position) in iproduct!(0..DIMS[0], 0..DIMS[2]) {
            for (channel, offset) in [(0, 1000.0), (1, sample as f64)] {
                let value = &mut x[layout.offset(&[sample, channel, position]).unwrap()];
                *value = T::from_f64(value.to_f64() + offset);
            }
        }
        Self {
            options,
            x,
            residual: tensor(Arg::Residual),
            dy: tensor(Arg::Dy),
            scale: per_channel(Arg::Scale),
            shift: per_channel(Arg::Shift),
            old_mean: per_channel(Arg::RunningMean),
            old_variance: per_channel(Arg::RunningVariance),
        }
    }

    /// Forward and backward on some samples, each through `run`.
    pub(crate) fn step(&self, samples: Range<usize>, run: impl Fn(Op) -> Result<()>) -> Outputs<T> {
        let layout = self.options.layout(samples.len());
        let start = samples.start * self.options.layout(1).span();
        let [x, residual, dy] =
            [&self.x, &self.residual, &self.dy].map(|it| View::new(&it[start..], &layout).unwrap());
        let stale = || vec![T::from_f64(f64::NAN); layout.span()];
        let (mut y, mut dx, mut dresidual) = (stale(), stale(), stale());
        let (mut dscale, mut dshift) = (self.scale.clone(), self.shift.clone());
        let (mut mean, mut variance) = (self.old_mean.clone(), self.old_variance.clone());
        let (mut saved, mut batches) = (Saved::new(), 0);
        let positions = iproduct!(samples.clone(), 0..DIMS[2]);
        let mask = positions.map(|(sample, at)| self.options.is_valid(sample, at)).collect_vec();
        let mask = (self.options.padding == Padding::Mask).then_some(&mask);
        let lengths = (self.options.padding == Padding::Lengths).then_some(&LENGTHS[samples]);

        let forward = Op::forward(x, ViewMut::new(&mut y, &layout).unwrap()).save(&mut saved);
        let forward = forward.with(mask, Op::mask).with(lengths, Op::lengths);
        let running = Running::new(&mut mean, &mut variance).batches(&mut batches);
        run(self.complete(forward, residual).update(running)).unwrap();
        assert_eq!(batches, 1);

        let backward = Op::backward(x, dy, &saved)
            .with(mask, Op::mask)
            .with(lengths, Op::lengths)
            .output(View::new(&y, &layout).unwrap())
            .dx(ViewMut::new(&mut dx, &layout).unwrap())
            .dresidual(ViewMut::new(&mut dresidual, &layout).unwrap());
        run(self.complete(backward, residual).dscale(&mut dscale).dshift(&mut dshift)).unwrap();
        Outputs { y, dx, dresidual, dscale, dshift, running: [mean, variance] }
    }

    /// A synchronised step on each of [`SHARDS`].
    pub(crate) fn step_on_threads(&self) -> Vec<Outputs<T>> {
        on_ranks(SHARDS.len(), |rank| {
            let group = SyncGroup::connect(rank, CHANNELS).unwrap();
            rank.exchanges.set(0);
            let outputs = self.step(SHARDS[rank.index].clone(), |op| group.run(op));
            assert_eq!(rank.exchanges.get(), 2);
            outputs
        })
    }

    fn complete<'a>(&'a self, op: Op<'a>, residual: View<'a>) -> Op<'a> {
        let op = op.scale(&self.scale).shift(&self.shift);
        op.residual(residual).activation(self.options.activation)
    }

    /// Holds the outputs of consecutive shards to the reference on the whole batch.
    pub(crate) fn check(&self, shards: &[Outputs<T>]) {
        let options = self.options;
        assert!(shards.iter().map(|it| &it.running).all_equal(), "{options:?}");
        let joined = |part: fn(&Outputs<T>) -> &[T]| shards.iter().map(part).collect_vec().concat();
        let total = |part: fn(&Outputs<T>) -> &[T::Param]| -> Vec<T::Param> {
            let sum = |channel: usize| shards.iter().map(|it| part(it)[channel].to_f64()).sum();
            (0..CHANNELS).map(sum).map(Element::from_f64).collect()
        };
        let [y, dx, dresidual] =
            [joined(|it| &it.y), joined(|it| &it.dx), joined(|it| &it.dresidual)];
        for offset in options.offsets(|is_valid| !is_valid) {
            assert_eq!(
                [y[offset], dx[offset], dresidual[offset]],
                [T::default(); 3],
                "{options:?}"
            );
        }
        // The reference never sees the padding.
        let valid = options.offsets(|is_valid| is_valid);
        let rows = |tensor: &Vec<T>| valid.iter().map(|&offset| tensor[offset]).collect_vec();
        let [x, residual, dy, y, dx, dresidual] =
            [&self.x, &self.residual, &self.dy, &y, &dx, &dresidual].map(rows);
        let (dscale, dshift) = (total(|it| &it.dscale), total(|it| &it.dshift));

        // These ops only give the audit their problems.
        let layout = Layout::channels_first(&[x.len() / CHANNELS, CHANNELS]).unwrap();
        let view = View::new(&x, &layout).unwrap();
        let [mut a, mut b] = [x.clone(), x.clone()];
        let ([mut c, mut d], mut saved) = ([dscale.clone(), dshift.clone()], Saved::new());
        let forward = Op::forward(view, ViewMut::new(&mut a, &layout).unwrap()).save(&mut saved);
        let forward = self.complete(forward, view).update(Running::new(&mut c, &mut d));
        let forward_problem = forward.problem().unwrap();
        batchnorm::run(forward).unwrap();
        let backward = self.complete(Op::backward(view, view, &saved), view).output(view);
        let backward = backward.dx(ViewMut::new(&mut a, &layout).unwrap()).dscale(&mut c);
        let backward = backward.dresidual(ViewMut::new(&mut b, &layout).unwrap()).dshift(&mut d);
        let backward_problem = backward.problem().unwrap();

        let audit = |problem| {
            let audit = Audit::new(problem).input(Arg::X, &x).input(Arg::Residual, &residual);
            audit.input(Arg::Scale, &self.scale).input(Arg::Shift, &self.shift)
        };
        let forward = audit(&forward_problem)
            .update(0.1, Estimator::Unbiased)
            .input(Arg::RunningMean, &self.old_mean)
            .input(Arg::RunningVariance, &self.old_variance)
            .output(Arg::Y, &y)
            .output(Arg::UpdatedMean, &shards[0].running[0])
            .output(Arg::UpdatedVariance, &shards[0].running[1]);
        let backward = audit(&backward_problem)
            .input(Arg::Y, &y)
            .input(Arg::Dy, &dy)
            .output(Arg::Dx, &dx)
            .output(Arg::DResidual, &dresidual)
            .output(Arg::DScale, &dscale)
            .output(Arg::DShift, &dshift);
        for audit in [forward, backward] {
            let checked = audit.check(0..CHANNELS, Tolerance::CONTRACT);
            checked.unwrap_or_else(|worst| panic!("{} {options:?}: {worst}", T::DTYPE));
        }
    }
}
