//! Backward gives the gradients of the forward call that it follows, or an error.

use batchnorm::backend::Arg;
use batchnorm::memory::Scalar;
use batchnorm::{Activation, BatchNorm, Buffer, BufferMut, DType, Device, Error, ForwardRecord};
use batchnorm::{GradSums, Invalid, Layout, Moments, Op, Result, Saved, SavedArray, SavedMut};
use batchnorm::{SavedRef, View, ViewMut, run};

const X: &[f32] = &[1., 2., 3., 8.];
const DY: &[f32] = &[1., 2., 4., -3.];
const SCALE: &[f32] = &[2.];
const SHIFT: &[f32] = &[0.5];
const MASK: &[bool] = &[true, true, true, false];

/// `dx` for `X`, `DY`, `SCALE` and `SHIFT` with an epsilon of 1.75, which makes the deviation 3. With
/// a ReLU, `y` is positive for the last two values alone.
const PLAIN_DX: [f32; 4] = [-0.972_222_2, 0.083_333_33, 1.805_555_6, -0.916_666_7];
const RELU_DX: [f32; 4] = [-0.884_259_3, -0.597_222_2, 2.356_481_5, -0.875];

fn layout() -> &'static Layout {
    Box::leak(Box::new(Layout::channels_first(&[2, 1, 2]).unwrap()))
}

fn view(values: &[f32]) -> View<'_> {
    View::new(values, layout()).unwrap()
}

fn output(values: &mut [f32]) -> ViewMut<'_> {
    ViewMut::new(values, layout()).unwrap()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: [f32; 4]) {
    assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-5), "{actual:?}");
}

type Options = fn(Op) -> Op;

/// What a forward call left, in lent memory and in a `Saved`.
#[derive(Default)]
struct Kept {
    y: [f32; 4],
    statistics: [f32; SavedArray::COUNT],
    record: ForwardRecord,
    saved: Saved,
}

impl Kept {
    fn by(options: Options) -> Self {
        let (mut kept, mut same_y) = (Self::default(), [0.; 4]);
        let Self { y, statistics, record, saved } = &mut kept;
        let forward = |y| options(Op::forward(view(X), output(y)).epsilon(1.75));
        run(forward(&mut same_y).save(saved)).unwrap();
        run(forward(y).save(SavedMut::lent(statistics)).record(record)).unwrap();
        kept
    }

    fn lent(&self) -> SavedRef<'_> {
        SavedRef::new(&self.statistics, &self.record)
    }

    fn dx(&self, saved: SavedRef, options: Options) -> Result<[f32; 4]> {
        let mut dx = [7.; 4];
        let op = Op::backward(view(X), view(DY), saved).output(view(&self.y)).dx(output(&mut dx));
        let outcome = run(options(op));
        assert!(outcome.is_ok() || dx == [7.; 4], "it wrote, and then failed");
        outcome.map(|()| dx)
    }
}

fn difference<T>(outcome: Result<T>) -> &'static str {
    match outcome {
        Err(Error::Invalid(Invalid::Saved { what, .. })) => what,
        Err(error) => panic!("{error}"),
        Ok(_) => "nothing",
    }
}

#[test]
fn backward_takes_the_options_from_forward() -> Result<()> {
    let kept = Kept::by(|op| op.scale(SCALE).shift(SHIFT).activation(Activation::Relu));
    assert_close(&kept.dx(kept.lent(), |op| op.scale(SCALE))?, RELU_DX);
    assert_close(&kept.dx((&kept.saved).into(), |op| op)?, RELU_DX);
    let carried = ForwardRecord::from_words(kept.record.to_words());
    assert_close(
        &kept.dx(SavedRef::new(&kept.statistics, &carried), |op| op.scale(SCALE))?,
        RELU_DX,
    );
    Ok(())
}

#[test]
fn a_saved_brings_the_shift_that_an_activation_needs() -> Result<()> {
    let kept = Kept::by(|op| op.scale(SCALE).shift(SHIFT).activation(Activation::Gelu));
    let told = kept.dx(kept.lent(), |op| op.scale(SCALE).shift(SHIFT))?;
    assert_eq!(kept.dx((&kept.saved).into(), |op| op)?, told);
    Ok(())
}

#[test]
fn each_difference_from_forward_is_named() {
    let silu: Options = |op| op.shift(SHIFT).residual(view(DY)).activation(Activation::Silu);
    let leaky: Options = |op| op.activation(Activation::LeakyRelu { slope: 0.25 });
    let slips: [(Options, Options, &str); 16] = [
        (|op| op, |op| op.scale(SCALE), "the scale"),
        (|op| op.scale(SCALE), |op| op.scale(SHIFT), "the scale's values"),
        (|op| op, |op| op.epsilon(1e-5), "epsilon"),
        (|op| op, |op| op.activation(Activation::Relu), "the activation"),
        (leaky, |op| op.activation(Activation::LeakyRelu { slope: 0.5 }), "the activation"),
        (silu, |op| op.shift(SHIFT), "the residual"),
        (silu, |op| op.shift(SCALE).residual(view(DY)), "the shift's values"),
        (|op| op.mask(MASK), |op| op, "the mask (or lengths)"),
        (|op| op, |op| op.lengths(&[2u64, 1]), "the mask (or lengths)"),
        (|op| op.mask(MASK), |op| op.mask(&[true; 4]), "the count of valid values in a channel"),
        (|op| op.mask(MASK), |op| op.lengths(&[1u64, 1]), "the count of valid values in a channel"),
        (|op| op.mask(MASK), |op| op.mask(&[false, true, true, true]), "the valid positions"),
        (|op| op.lengths(&[2u64, 1]), |op| op.lengths(&[1u64, 2]), "the valid positions"),
        (|op| op.mask(MASK), |op| op.lengths(&[1u64, 2]), "the valid positions"),
        (
            |op| op.lengths(&[2u64, 1]),
            |op| op.mask(&[false, true, true, true]),
            "the valid positions",
        ),
        (|op| op.mask(MASK), |op| op.lengths(&[2u64, 1]), "nothing"),
    ];
    for (forward, backward, what) in slips {
        let kept = Kept::by(forward);
        assert_eq!(difference(kept.dx(kept.lent(), backward)), what);
        assert_eq!(difference(kept.dx((&kept.saved).into(), backward)), what);
    }
    let kept = Kept::by(|op| op.scale(SCALE).shift(SHIFT).activation(Activation::Silu));
    assert_eq!(difference(kept.dx(kept.lent(), |op| op.shift(SHIFT))), "the scale");
    assert_eq!(difference(kept.dx(kept.lent(), |op| op.scale(SCALE))), "the shift");
}

#[test]
fn masks_and_lengths_match_exactly_when_they_leave_the_same_positions() -> Result<()> {
    let (layout, zeros, mut y) = (Layout::channels_first(&[2, 1, 2, 2])?, [0f32; 8], [0f32; 8]);
    let x = View::new(&zeros, &layout)?;
    // Any byte but zero is true.
    let mask = |bits: u8, byte| std::array::from_fn::<u8, 8, _>(|at| (bits >> at & 1) * byte);
    let line = [0b0000, 0b0101, 0b1111];
    let lengths =
        (0..9).map(|it| (line[it / 3] | line[it % 3] << 4, [it as u64 / 3, it as u64 % 3]));
    for bits in 0..=u8::MAX {
        let flags = mask(bits, 1);
        let forward = Op::forward(x, ViewMut::new(&mut y, &layout)?).mask(&flags);
        let record = forward.planned_record()?;
        let backward = || Op::backward(x, x, SavedRef::new(X, &record));
        for (other, lengths) in lengths.clone() {
            assert_eq!(backward().lengths(&lengths).problem().is_ok(), other == bits);
        }
        for other in [bits, bits.rotate_left(1), bits.rotate_left(4)] {
            assert_eq!(backward().mask(&mask(other, 255)).problem().is_ok(), other == bits);
        }
    }
    Ok(())
}

#[test]
fn lent_statistics_need_a_forward_call_that_saved_them() -> Result<()> {
    let mut kept = Kept::default();
    run(Op::forward(view(X), output(&mut kept.y)).epsilon(1.75).record(&mut kept.record))?;
    let outcome = kept.dx(kept.lent(), |op| op);
    assert!(matches!(outcome, Err(Error::Invalid(Invalid::Missing { arg: Arg::Saved, .. }))));

    // The record still serves a call that has its statistics from elsewhere.
    let given = SavedRef::from_variance(&[3.5f32], &[7.25f32], 1.75);
    let mut dx = [0.; 4];
    run(Op::backward(view(X), view(DY), given).matching(&kept.record).dx(output(&mut dx)))?;
    assert_close(&dx, PLAIN_DX.map(|dx| dx / SCALE[0]));
    Ok(())
}

#[test]
fn an_output_without_a_record_needs_its_activation() -> Result<()> {
    let (mean, one, mut y, mut dx) = (&[3.5f32], &[1f32], [0.; 4], [7.; 4]);
    run(Op::inference(view(X), output(&mut y), mean, one).activation(Activation::Relu))?;
    let (x, dy, y) = (view(X), view(DY), view(&y));
    let (moments, sums, mut own) =
        ([Moments::default()], [GradSums::default()], [GradSums::default()]);
    let frozen = || Op::frozen_backward(x, dy, mean, one).epsilon(0.);
    for op in [
        frozen(),
        Op::grad_sums(x, dy, &moments, &mut own),
        Op::grad_apply(x, dy, &moments, &sums),
        Op::backward(x, dy, SavedRef::from_variance(mean, one, 0.)),
        Op::backward(x, dy, SavedRef::from_inverse_deviation(mean, one, 0.)),
    ] {
        let pass = op.pass();
        assert_eq!(run(op.output(y)), Err(Invalid::NoActivation { pass }.into()));
    }
    run(frozen().output(y).activation(Activation::Relu).dx(output(&mut dx)))?;
    assert_eq!(dx, [0., 0., 0., -3.]);
    run(frozen().activation(Activation::Identity).output(y).dx(output(&mut dx)))?;
    assert_eq!(dx, DY);
    Ok(())
}

#[test]
fn changed_parameters_can_be_allowed() -> Result<()> {
    let kept = Kept::by(|op| op.scale(SHIFT));
    let record = kept.record.allow_changed_parameters();
    let saved = SavedRef::new(&kept.statistics, &record);
    assert_close(&kept.dx(saved, |op| op.scale(SCALE))?, PLAIN_DX);
    assert_eq!(difference(kept.dx(saved, |op| op)), "the scale");
    Ok(())
}

#[test]
fn a_record_that_no_forward_call_filled_is_refused() {
    let kept = Kept::by(|op| op);
    for record in [ForwardRecord::default(), ForwardRecord::from_words([u64::MAX; 16])] {
        let outcome = kept.dx(SavedRef::new(&kept.statistics, &record), |op| op);
        assert_eq!(outcome, Err(Invalid::NoRecord.into()));
    }
}

#[test]
fn a_call_on_a_gpu_is_checked_without_reading_its_memory() -> Result<()> {
    let (nowhere, gpu) = (std::ptr::dangling_mut::<f64>().cast::<u8>(), Device::Cuda(0));
    // SAFETY: the ops are only validated.
    let read = |len| unsafe { Buffer::from_raw_parts(nowhere, len, DType::F32, gpu) };
    // SAFETY: likewise.
    let write = |len| unsafe { BufferMut::from_raw_parts(nowhere, len, DType::F32, gpu) };
    let x = View::new(read(4), layout())?;
    let forward = Op::forward(x, ViewMut::new(write(4), layout())?).scale(read(1));
    let record =
        forward.activation(Activation::Relu).save(SavedMut::lent(write(4))).planned_record()?;
    let backward = || Op::backward(x, x, SavedRef::new(read(4), &record)).output(x);
    assert_eq!(backward().scale(read(1)).problem()?.activation(), Activation::Relu);
    assert_eq!(difference(backward().problem()), "the scale");

    // SAFETY: likewise.
    let [mask, lengths] = [(4, Scalar::U8), (2, Scalar::U64)]
        .map(|(len, scalar)| unsafe { Buffer::from_raw_parts(nowhere, len, scalar, gpu) });
    let record = Op::forward(x, ViewMut::new(write(4), layout())?).mask(mask).planned_record()?;
    let backward = || Op::backward(x, x, SavedRef::new(read(4), &record));
    backward().mask(mask).problem()?;
    assert_eq!(difference(backward().lengths(lengths).problem()), "the form of the mask");
    Ok(())
}

#[test]
fn frozen_backward_can_be_held_to_a_record() -> Result<()> {
    let (mut y, mut dx, mut record) = ([0.; 4], [0.; 4], ForwardRecord::default());
    let inference = Op::inference(view(X), output(&mut y), &[2f32], &[3f32]).epsilon(1.0);
    run(inference.activation(Activation::Relu).record(&mut record))?;
    let mut frozen = |variance| {
        let op = Op::frozen_backward(view(X), view(DY), &[2f32], variance).matching(&record);
        run(op.output(view(&y)).dx(output(&mut dx)))
    };
    assert_eq!(difference(frozen(&[4f32])), "the given statistics");
    frozen(&[3f32])?;
    assert_eq!(dx, [0., 0., 2., -1.5]);
    let whole = Op::backward(view(X), view(DY), SavedRef::new(X, &record)).output(view(&y));
    assert_eq!(difference(whole.problem()), "the pass");
    Ok(())
}

#[test]
fn a_mean_with_a_variance_or_an_inverse_deviation_will_do() -> Result<()> {
    let kept = Kept::by(|op| op.scale(SCALE).shift(SHIFT).activation(Activation::Relu));
    for saved in [
        SavedRef::from_variance(&[3.5f32], &[7.25f32], 1.75),
        SavedRef::from_inverse_deviation(&[3.5f32], &[1f32 / 3.], 1.75),
    ] {
        assert_close(
            &kept.dx(saved, |op| op.scale(SCALE).activation(Activation::Identity))?,
            PLAIN_DX,
        );
        assert_close(&kept.dx(saved, |op| op.scale(SCALE).activation(Activation::Relu))?, RELU_DX);
    }
    let wide = kept.dx(SavedRef::from_variance(&[3.5f32], X, 1.75), |op| op);
    assert!(matches!(wide, Err(Error::Invalid(Invalid::PerChannel { arg: Arg::Variance, .. }))));
    Ok(())
}

#[test]
fn the_steps_merge_the_records_of_several_ranks() -> Result<()> {
    let shards = [(&X[..1], &DY[..1]), (&X[1..], &DY[1..])];
    let layouts = [Layout::channels_first(&[1, 1])?, Layout::channels_first(&[3, 1])?];
    let views = |rank: usize| -> Result<_> {
        Ok((View::new(shards[rank].0, &layouts[rank])?, View::new(shards[rank].1, &layouts[rank])?))
    };
    let (mut moments, mut sums) = ([Moments::default(); 2], [GradSums::default(); 2]);
    let (mut records, mut dx) = ([ForwardRecord::default(); 2], [0f32; 4]);
    for rank in 0..2 {
        run(Op::moments(views(rank)?.0, &mut moments[rank..=rank]))?;
    }
    for rank in 0..2 {
        let ((x, dy), mut y) = (views(rank)?, [0f32; 3]);
        let apply = Op::apply(x, ViewMut::new(&mut y, &layouts[rank])?, &moments).ranks(2);
        run(apply.scale(SCALE).epsilon(1.75).record(&mut records[rank]))?;
        let op = Op::grad_sums(x, dy, &moments, &mut sums[rank..=rank]).ranks(2);
        run(op.matching(&records[rank]).scale(SCALE))?;
    }
    for rank in 0..2 {
        let (x, dy) = views(rank)?;
        let op = || Op::grad_apply(x, dy, &moments, &sums).ranks(2).matching(&records[rank]);
        assert_eq!(difference(op().problem()), "the scale");
        run(op().scale(SCALE).dx(ViewMut::new(&mut dx[rank..], &layouts[rank])?))?;
    }
    assert_close(&dx, PLAIN_DX);
    Ok(())
}

#[test]
fn the_layer_uses_the_parameters_that_its_forward_used() -> Result<()> {
    let mut layer = BatchNorm::new(1)?;
    (layer.scale, layer.shift) = (Some(SCALE.to_vec()), Some(SHIFT.to_vec()));
    (layer.epsilon, layer.activation) = (1.75, Activation::Relu);
    let trained = layer.train(X, layout())?;
    let mut kept = Kept::default();
    let forward = layer.train_op(view(X), output(&mut kept.y));
    run(forward.save(SavedMut::lent(&mut kept.statistics)).record(&mut kept.record))?;

    (layer.scale, layer.shift) = (Some(vec![100.]), None);
    (layer.epsilon, layer.activation) = (1.0, Activation::Silu);
    let gradients = layer.backward(X, DY, &trained)?;
    assert_close(&gradients.dx, RELU_DX);
    assert_eq!(gradients.dshift, Some(vec![1.]));
    let lent = layer.backward_op(view(X), view(DY), kept.lent()).output(view(&kept.y));
    assert_eq!(difference(lent.problem()), "the scale's values");
    Ok(())
}
