//! A case is a few calls. Each may be handed the `Saved`, the record or the plan that an
//! earlier one left, whether or not it has the same problem.

use std::hint::black_box;

use batchnorm::backend::Backend;
use batchnorm::{Activation, BatchNorm, Context, DType, Dy, Error, Estimator, Executor};
use batchnorm::{
    ForwardRecord, Running, Saved, SavedArray, SavedMut, SavedRef, WeightOrder, Weights,
};
use batchnorm::{Grad, GradSums, Isa, Layout, Moments, Momentum, Native, Op, Pass, Plan, Result};
use batchnorm_core::{Mergeable, Split};

use crate::dice::{Dice, fuzz};
use crate::memory::{Lender, Memory};
use crate::shapes::Shape;

/// Valid calls with more values are only planned: a broadcast input can ask for years of work.
const MOST_VALUES: usize = 1 << 18;
/// No memory can be had for this many values or channels, so such a call must end at once.
const UNOBTAINABLE: usize = 1 << 31;

const PASSES: [Pass; 8] = [
    Pass::Forward,
    Pass::Backward,
    Pass::Inference,
    Pass::FrozenBackward,
    Pass::Moments,
    Pass::Apply,
    Pass::GradSums,
    Pass::GradApply,
];

/// Plans for many workers and runs them in turn, so that a seed always does the same.
#[derive(Debug)]
struct InTurn(usize);

impl Executor for InTurn {
    fn workers(&self) -> usize {
        self.0
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..workers).rev().for_each(work);
    }
}

fn only(backend: impl Backend + 'static) -> Context {
    Context::builder().only(backend.name()).backend(backend).build().unwrap()
}

/// What forward and backward must agree on.
struct Layer {
    shape: Shape,
    x: Layout,
    dtype: DType,
    epsilon: f64,
    activation: Activation,
    has_inputs: [bool; 3],
    mask: Option<Mask>,
    /// Decides which positions are valid.
    mask_seed: u64,
    is_split: bool,
}

#[derive(Clone, Copy)]
enum Mask {
    Flags,
    Lengths,
}

/// What earlier calls left.
#[derive(Default)]
struct Leftovers {
    saved: Saved,
    record: ForwardRecord,
    plan: Option<Plan>,
}

impl Layer {
    fn new(dice: &mut Dice) -> Result<Self> {
        let (shape, slope) = (Shape::new(dice), dice.real(0.1));
        Ok(Self {
            x: shape.layout(dice)?,
            shape,
            dtype: dice.pick(&DType::ALL),
            epsilon: dice.real(1e-5),
            activation: match dice.pick(&Activation::ALL) {
                Activation::LeakyRelu { .. } => Activation::LeakyRelu { slope },
                activation => activation,
            },
            has_inputs: [(); 3].map(|()| dice.one_in(2)),
            mask_seed: dice.below(usize::MAX) as u64,
            mask: dice.pick(&[None, None, None, Some(Mask::Flags), Some(Mask::Lengths)]),
            is_split: dice.one_in(8),
        })
    }

    fn other_layout(&self, dice: &mut Dice) -> Result<Layout> {
        match dice.below(8) {
            _ if dice.slips() => Shape::new(dice).layout(dice),
            0 => self.shape.layout(dice),
            1 => self.shape.dense(dice),
            _ => Ok(self.x),
        }
    }

    /// The arguments that `pass` cannot do without, and where forward saves.
    fn required<'a>(
        &'a self,
        pass: Pass,
        other: &'a Layout,
        (saved, record): (&'a mut Saved, &'a mut ForwardRecord),
        lend: &mut Lender<'a>,
    ) -> Result<Op<'a>> {
        let (dtype, param, channels) = (self.dtype, self.dtype.param(), self.x.channels());
        let x = lend.view(dtype, &self.x)?;
        let given = |lend: &mut Lender<'a>| lend.input(param, channels);
        let ranks = lend.dice.pick(&[1, 1, 3]);
        let moments =
            |lend: &mut Lender<'a>, ranks| lend.values::<Moments>(DType::F64, ranks * channels);
        let sums =
            |lend: &mut Lender<'a>, ranks| lend.values::<GradSums>(DType::F64, ranks * channels);
        let dy = |lend: &mut Lender<'a>| match lend.dice.one_in(8) {
            true => lend.view_mut(dtype, other).map(Dy::ReplaceWithDx),
            false => lend.view(dtype, other).map(Dy::Keep),
        };
        let bits = |lend: &mut Lender<'a>| lend.values::<u8>(DType::F64, self.x.len() / 8);
        let (statistics, owns) =
            (SavedArray::COUNT * channels, self.is_split || lend.dice.one_in(2));
        Ok(match pass {
            Pass::Forward => {
                let op = Op::forward(x, lend.view_mut(dtype, other)?);
                match lend.dice.below(8) {
                    0 => op,
                    _ if owns => op.save(saved),
                    1 => op.save(SavedMut::lent(lend.output(param, statistics))),
                    _ => {
                        let statistics = lend.output(param, statistics);
                        op.save(SavedMut::lent(statistics).with_workspace(bits(lend)))
                            .record(record)
                    }
                }
            }
            Pass::Backward if owns => Op::backward(x, dy(lend)?, &*saved),
            Pass::Backward if lend.dice.one_in(4) => {
                let constructor = lend.dice.pick(&[
                    SavedRef::from_variance as fn(_, _, _) -> _,
                    SavedRef::from_inverse_deviation,
                ]);
                Op::backward(x, dy(lend)?, constructor(given(lend), given(lend), self.epsilon))
            }
            Pass::Backward => {
                if lend.dice.slips() {
                    let mut words = record.to_words();
                    words[lend.dice.below(words.len())] ^= lend.dice.extreme() as u64;
                    *record = ForwardRecord::from_words(words);
                }
                let (statistics, bits) = (lend.input(param, statistics), &*bits(lend));
                Op::backward(x, dy(lend)?, SavedRef::new(statistics, record).with_workspace(bits))
            }
            Pass::Inference if lend.dice.one_in(4) => {
                Op::inference_in_place(lend.view_mut(dtype, other)?, given(lend), given(lend))
            }
            Pass::Inference => {
                Op::inference(x, lend.view_mut(dtype, other)?, given(lend), given(lend))
            }
            Pass::FrozenBackward => Op::frozen_backward(x, dy(lend)?, given(lend), given(lend)),
            Pass::Moments => Op::moments(x, moments(lend, 1)),
            Pass::Apply => Op::apply(x, lend.view_mut(dtype, other)?, &*moments(lend, ranks))
                .ranks(lend.dice.size(ranks)),
            Pass::GradSums => {
                Op::grad_sums(x, lend.view(dtype, other)?, &*moments(lend, ranks), sums(lend, 1))
                    .ranks(ranks)
            }
            Pass::GradApply => {
                Op::grad_apply(x, dy(lend)?, &*moments(lend, ranks), &*sums(lend, ranks))
                    .ranks(ranks)
            }
        })
    }

    fn optional<'a>(
        &self,
        op: Op<'a>,
        [first, second]: &'a [Layout; 2],
        lend: &mut Lender<'a>,
    ) -> Result<Op<'a>> {
        let (dtype, param, channels) = (self.dtype, self.dtype.param(), self.x.channels());
        let (pass, [has_scale, has_shift, has_residual]) = (op.pass(), self.has_inputs);
        let has_epilogue = pass != Pass::Moments;
        let sometimes = |dice: &mut Dice, fits: bool| dice.one_in(2) && dice.mostly(fits);
        let mut op = op.epsilon(lend.dice.real(self.epsilon));
        if lend.dice.mostly(has_epilogue) {
            op = op.activation(self.activation);
        }
        if lend.dice.mostly(has_scale) {
            op = op.scale(lend.input(param, channels));
        }
        if lend.dice.mostly(has_shift && has_epilogue) {
            op = op.shift(lend.input(param, channels));
        }
        if lend.dice.mostly(has_residual && has_epilogue) {
            op = op.residual(lend.view(dtype, first)?);
        }
        if lend.dice.mostly(pass.is_backward()) {
            op = op.output(lend.view(dtype, second)?);
        }
        for (layout, method) in [(first, Op::dx as fn(_, Grad<_>) -> _), (second, Op::dresidual)] {
            if sometimes(lend.dice, pass.is_backward() && pass != Pass::GradSums) {
                op = method(op, grad(lend.view_mut(dtype, layout)?, lend.dice));
            }
        }
        for method in [Op::dscale as fn(_, Grad<_>) -> _, Op::dshift] {
            if sometimes(lend.dice, pass.is_backward() && pass != Pass::GradApply) {
                op = method(op, grad(lend.output(param, channels), lend.dice));
            }
        }
        if sometimes(lend.dice, has_epilogue && !pass.is_backward()) {
            op = op.update(running(param, channels, lend));
        }
        if lend.dice.mostly(matches!(self.mask, Some(Mask::Flags))) {
            op = op.mask(mask(&self.x, self.mask_seed, lend));
        }
        if lend.dice.mostly(matches!(self.mask, Some(Mask::Lengths))) {
            op = op.lengths(lengths(&self.x, self.mask_seed, lend));
        }
        Ok(op)
    }

    fn call(
        &self,
        pass: Pass,
        context: &Context,
        left: &mut Leftovers,
        (memory, dice): (&mut Memory, &mut Dice),
    ) -> Result<()> {
        memory.forget();
        let other = self.other_layout(dice)?;
        let more = [self.other_layout(dice)?, self.other_layout(dice)?];
        let mut lend = memory.lender(dice);
        let op = self.required(pass, &other, (&mut left.saved, &mut left.record), &mut lend)?;
        let op = self.optional(op, &more, &mut lend)?;
        if lend.dice.one_in(16) {
            black_box(context.explain(&op)?.to_string());
        }
        let is_slow = self.x.len().max(other.len()) > MOST_VALUES
            || [&self.x, &other]
                .iter()
                .any(|it| (MOST_VALUES..UNOBTAINABLE).contains(&it.channels()));
        match pass {
            _ if is_slow || lend.has_phantoms => context.plan(&op).map(drop),
            Pass::Forward if lend.dice.mostly(self.is_split) => split::<Moments>(context, op),
            Pass::Backward if lend.dice.mostly(self.is_split) => split::<GradSums>(context, op),
            _ if lend.dice.one_in(2) => context.run(op),
            _ => {
                let own = context.plan(&op)?;
                let plan = left.plan.replace(own.clone()).filter(|_| lend.dice.slips());
                let plan = plan.unwrap_or(own);
                plan.run(op, lend.values::<u8>(DType::F64, plan.scratch_bytes()))
            }
        }
    }
}

fn grad<T>(output: T, dice: &mut Dice) -> Grad<T> {
    if dice.one_in(3) { Grad::Accumulate(output) } else { Grad::Write(output) }
}

fn running<'a>(param: DType, channels: usize, lend: &mut Lender<'a>) -> Running<'a> {
    let weight = lend.dice.real(0.1);
    let momenta = [Momentum::OfNew(weight), Momentum::OfOld(weight), Momentum::Cumulative];
    let mut running = Running::new(lend.output(param, channels), lend.output(param, channels))
        .momentum(lend.dice.pick(&momenta))
        .estimator(lend.dice.pick(&[Estimator::Biased, Estimator::Unbiased]));
    if lend.dice.one_in(4) {
        running = running.starting_from(lend.input(param, channels), lend.input(param, channels));
    }
    match lend.dice.slips() {
        true => running,
        false => running.batches(lend.filled(1, |dice, count| count.fill(dice.extreme() as u64))),
    }
}

fn mask<'a>(x: &Layout, seed: u64, lend: &mut Lender<'a>) -> &'a [u8] {
    lend.filled(x.values_per_channel(), |_, flags| {
        let mut dice = Dice::new(seed);
        let run = dice.pick(&[1, 7, 100, usize::MAX]).max(flags.len() >> 12);
        flags.chunks_mut(run).for_each(|flags| flags.fill(dice.pick(&[0, 0, 1, 0x80, 0xff])));
    })
}

fn lengths<'a>(x: &Layout, seed: u64, lend: &mut Lender<'a>) -> &'a [u64] {
    let mut dims = x.dims().to_vec();
    dims.remove(x.channel_axis());
    let line = dims[dims.len() - 1];
    lend.filled(dims[0], |_, lengths| {
        let mut dice = Dice::new(seed);
        let choices = [0, line, dice.below(line + 1), dice.size(line)];
        lengths.fill_with(|| dice.pick(&choices) as u64);
    })
}

fn split<R: Mergeable>(context: &Context, op: Op) -> Result<()> {
    let mut split = Split::<R>::new(op)?;
    context.run(split.first())?;
    let merged = split.own().to_vec();
    context.run(split.second(&merged))?;
    split.finish();
    Ok(())
}

fn fuzz_calls(default_cases: u64, contexts: &[Context]) {
    let mut memory = Memory::new();
    fuzz(default_cases, |dice| {
        let (mut left, mut layer, mut accepted) = (Leftovers::default(), Layer::new(dice), false);
        let mut context = &contexts[dice.below(contexts.len())];
        for pass in [Pass::Forward, dice.pick(&PASSES), Pass::Backward] {
            let outcome = layer.as_ref().map_err(Error::clone);
            let outcome =
                outcome.and_then(|it| it.call(pass, context, &mut left, (&mut memory, dice)));
            accepted = outcome.is_ok();
            if let (Err(error), Ok(_)) = (outcome, &layer) {
                assert!(!matches!(error, Error::Backend { .. }), "{pass}: {error}");
                assert!(memory.is_unchanged(), "{pass} wrote, and then failed: {error}");
            }
            black_box((
                left.saved.array::<f32>(SavedArray::InverseDeviation),
                left.saved.moments(),
            ));
            match (dice.below(16), &mut layer) {
                (0, _) => layer = Layer::new(dice),
                (1, Ok(layer)) => layer.x = layer.shape.layout(dice).unwrap_or(layer.x),
                (2, _) => context = &contexts[dice.below(contexts.len())],
                _ => {}
            }
        }
        accepted
    });
}

#[test]
fn native_calls() {
    let natives = Isa::available().map(|isa| Native::new().with_isa(isa).unwrap());
    let pools =
        |native: Native| [1, 7].map(|workers| native.clone().with_executor(InTurn(workers)));
    fuzz_calls(10_000, &Vec::from_iter(natives.flat_map(pools).map(only)));
}

#[test]
#[cfg(feature = "onednn")]
fn onednn_calls() {
    fuzz_calls(300, &[Context::builder().prefer("onednn").build().unwrap()]);
}

/// The layer allocates its outputs, so here a broadcast input asks for any amount of memory.
#[test]
fn layers() {
    let values = vec![1f32; MOST_VALUES];
    let step = |dice: &mut Dice| -> Result<()> {
        let shape = Shape::new(dice);
        let layout = shape.layout(dice)?;
        let channels = dice.size(layout.channels());
        let channels = if channels < UNOBTAINABLE { channels.min(1 << 12) } else { channels };
        let mut layer = BatchNorm::<f32>::new(channels)?;
        let mut data = || &values[..dice.size(layout.span()).min(MOST_VALUES)];
        let (x, dy, mut weights) = (data(), &values, data().to_vec());
        let transposed = WeightOrder::Transposed { groups: dice.size(1) };
        let order = dice.pick(&[WeightOrder::OutputsFirst, WeightOrder::OutputsLast, transposed]);
        let weights = Weights { values: &mut weights, dims: &shape.dims, order, bias: None };
        drop(layer.fold_into(weights));
        if !(MOST_VALUES..UNOBTAINABLE).contains(&layout.len()) {
            layer.infer(x, &layout)?;
            let trained = layer.train(x, &layout)?;
            layer.backward(x, dy, &trained)?;
        }
        Ok(())
    };
    fuzz(2000, |dice| step(dice).is_ok());
}
