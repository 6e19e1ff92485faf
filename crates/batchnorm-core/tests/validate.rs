//! Each mistake in a call gets its own error, before anything is written.

use batchnorm_core::{
    Activation, Arg, Buffer, DType, Device, Dy, Error, Estimator, GradSums, Invalid,
};
use batchnorm_core::{Grad, SavedMut, SavedRef, View, ViewMut};
use batchnorm_core::{Layout, Moments, Momentum, Op, Plan, Result, Running, Saved, SavedArray};
use batchnorm_testkit::ReferenceBackend;

fn run(op: Op) -> Result<()> {
    Plan::new(&ReferenceBackend, &op.problem()?)?.run(op, &mut [0u8; 0])
}

const X: [f32; 6] = [1., 2., 3., 5., 8., 13.];
const ONES: &[f32] = &[1.; 3];

/// What a call on a 2 × 3 tensor can write.
#[derive(Clone, Debug, Default, PartialEq)]
struct Outputs {
    tensor: [f32; 6],
    mean: [f32; 3],
    variance: [f32; 3],
    statistics: [f32; 12],
    batches: u64,
}

/// The pieces that a mistaken call is put together from.
struct Parts<'a> {
    x: View<'a>,
    output: ViewMut<'a>,
    running: Running<'a>,
    statistics: &'a mut [f32],
    /// From a forward call with a scale and a ReLU.
    saved: &'a Saved,
}

impl Parts<'_> {
    fn forward(self, more: impl FnOnce(Op) -> Op) -> Result<()> {
        let op = Op::forward(self.x, self.output).update(self.running);
        run(more(op.save(SavedMut::lent(self.statistics))))
    }

    fn backward(self, more: impl for<'a> FnOnce(Op<'a>, View<'a>) -> Op<'a>) -> Result<()> {
        run(more(Op::backward(self.x, self.x, self.saved).dx(self.output), self.x))
    }

    fn with_residual(self, residual: Buffer, layout: Layout) -> Result<()> {
        run(Op::forward(self.x, self.output).residual(View::new(residual, &layout)?))
    }

    fn updating(self, more: impl FnOnce(Running) -> Running) -> Result<()> {
        run(Op::forward(self.x, self.output).update(more(self.running)))
    }
}

/// Three f32 values from `offset` bytes into `X`, labelled as a device's.
fn raw(offset: usize, device: Device) -> Buffer<'static> {
    static MEMORY: [f32; 6] = X;
    let address = MEMORY.as_ptr().cast::<u8>().wrapping_add(offset);
    // SAFETY: the bytes are initialised and constant, and validation refuses the buffer unread.
    unsafe { Buffer::from_raw_parts(address, 3, DType::F32, device) }
}

type Mistake = fn(Parts) -> Result<()>;

const MISTAKES: &[(&str, Mistake)] = &[
    ("epsilon must be zero or more, got -1", |it| it.forward(|op| op.epsilon(-1.0))),
    ("epsilon must be zero or more, got NaN", |it| it.forward(|op| op.epsilon(f64::NAN))),
    ("slope must be finite and zero or more, got -0.1", |it| {
        it.forward(|op| op.activation(Activation::LeakyRelu { slope: -0.1 }))
    }),
    ("slope must be finite", |it| {
        it.forward(|op| op.activation(Activation::LeakyRelu { slope: 1e39 }))
    }),
    ("momentum must be from 0 to 1, got 1.5", |it| {
        it.updating(|it| it.momentum(Momentum::OfNew(1.5)))
    }),
    ("momentum must be from 0 to 1, got NaN", |it| {
        it.updating(|it| it.momentum(Momentum::OfOld(f64::NAN)))
    }),
    ("scale must hold 3 values, got 6", |it| it.forward(|op| op.scale(&X))),
    ("shift must be f32, got f64", |it| it.forward(|op| op.shift(&[0f64; 3]))),
    ("scale must be aligned to 4 bytes", |it| it.forward(|op| op.scale(raw(1, Device::Host)))),
    ("scale must be on host, as x is, got cuda:1", |it| {
        it.forward(|op| op.scale(raw(0, Device::Cuda(1))))
    }),
    ("scale was given twice", |it| it.forward(|op| op.scale(ONES).scale(ONES))),
    ("running_variance must hold 3 values, got 0", |it| {
        it.updating(|it| it.starting_from(ONES, &ONES[..0]))
    }),
    ("batches must hold 1 value, got 2", |it| {
        run(Op::forward(it.x, it.output).update(it.running.batches(&mut [0u64; 2])))
    }),
    ("batches is missing: a cumulative average", |it| {
        let (mean, variance) = it.statistics[..6].split_at_mut(3);
        run(Op::forward(it.x, it.output)
            .update(Running::new(mean, variance).momentum(Momentum::Cumulative)))
    }),
    ("residual must be f32, got f64", |it| {
        it.with_residual((&[0f64; 6]).into(), Layout::channels_first(&[2, 3])?)
    }),
    ("residual must have the shape of x, [2, 3], got [2, 3, 1]", |it| {
        it.with_residual((&X).into(), Layout::channels_first(&[2, 3, 1])?)
    }),
    ("residual must have its channels on axis 1, as x has, got 0", |it| {
        it.with_residual((&X).into(), Layout::contiguous(&[2, 3], 0)?)
    }),
    ("saved must hold 12 values, got 3", |it| {
        run(Op::forward(it.x, it.output).save(SavedMut::lent(&mut it.statistics[..3])))
    }),
    ("saved must hold 12 values, got 3", |it| {
        run(Op::backward(it.x, it.x, SavedRef::new(ONES, it.saved.record())).dx(it.output))
    }),
    ("moments must hold 12 values, got 8", |it| {
        run(Op::apply(it.x, it.output, &[Moments::default(); 2]))
    }),
    ("grad_sums must hold 9 values, got 12", |it| {
        run(Op::grad_apply(it.x, it.x, &[Moments::default(); 3], &[GradSums::default(); 4])
            .dx(it.output))
    }),
    ("forward takes no dscale", |it| {
        run(Op::forward(it.x, it.output).dscale(&mut it.statistics[..3]))
    }),
    ("inference takes no saved", |it| {
        run(Op::inference(it.x, it.output, ONES, ONES).save(SavedMut::lent(it.statistics)))
    }),
    ("frozen_backward takes no running_mean", |it| {
        run(Op::frozen_backward(it.x, it.x, ONES, ONES).update(it.running))
    }),
    ("backward takes no saved", |it| {
        run(Op::backward(it.x, it.x, &Saved::new()).save(&mut Saved::new()))
    }),
    ("grad_sums takes no dx", |it| {
        run(Op::grad_sums(it.x, it.x, &[Moments::default(); 3], &mut [GradSums::default(); 3])
            .dx(it.output))
    }),
    ("dx was given twice", |it| {
        run(Op::frozen_backward(it.x, Dy::ReplaceWithDx(it.output), ONES, ONES)
            .dx(ViewMut::new(it.statistics, it.x.layout())?))
    }),
    ("saved is missing: no forward call has filled it", |it| {
        run(Op::backward(it.x, it.x, &Saved::new()).dx(it.output))
    }),
    ("y is missing: backward reads", |it| it.backward(|op, _| op.scale(ONES))),
    ("in the scale: forward had one, but backward has none", |it| {
        run(Op::backward(it.x, it.x, SavedRef::new(&[1f32; 12], it.saved.record())).output(it.x))
    }),
    ("forward cannot be given ranks", |it| it.forward(|op| op.ranks(2))),
    ("forward cannot be given a record to match", |it| {
        run(Op::forward(it.x, it.output).matching(it.saved.record()))
    }),
    ("backward cannot be given a record to fill", |it| {
        run(Op::backward(it.x, it.x, it.saved).record(&mut Default::default()))
    }),
    ("in epsilon: forward had 0.00001, but backward has 0.001", |it| {
        it.backward(|op, y| op.output(y).epsilon(1e-3))
    }),
    ("forward had relu, but backward has relu6", |it| {
        it.backward(|op, y| op.output(y).activation(Activation::Relu6))
    }),
    ("in the shape: forward had [2, 3], but backward has [1, 3, 2]", |it| {
        let layout = Layout::channels_first(&[1, 3, 2])?;
        let x = View::new(&X, &layout)?;
        run(Op::backward(x, x, it.saved).scale(ONES).output(x).dshift(&mut it.statistics[..3]))
    }),
    ("more than one value per channel, got shape [1, 3]", |it| {
        let layout = Layout::channels_first(&[1, 3])?;
        run(Op::forward(View::new(&X, &layout)?, ViewMut::new(it.statistics, &layout)?)
            .update(it.running))
    }),
    ("more than one value per channel", |it| {
        let moments = [Moments { count: 1.0, ..Moments::default() }; 3];
        run(Op::apply(it.x, it.output, &moments).update(it.running))
    }),
];

#[test]
fn each_mistake_is_named_and_nothing_is_written() -> Result<()> {
    let (layout, mut saved, mut y) = (Layout::channels_first(&[2, 3])?, Saved::new(), X);
    let x = View::new(&X, &layout)?;
    let forward = Op::forward(x, ViewMut::new(&mut y, &layout)?).activation(Activation::Relu);
    run(forward.scale(ONES).save(&mut saved))?;

    let attempt = |call: Mistake| {
        let mut outputs = Outputs::default();
        let Outputs { tensor, mean, variance, statistics, batches } = &mut outputs;
        let (output, running) =
            (ViewMut::new(tensor, &layout).unwrap(), Running::new(mean, variance).batches(batches));
        (
            call(Parts { x, output, running, statistics, saved: &saved }),
            outputs != Outputs::default(),
        )
    };
    assert_eq!(attempt(|it| it.forward(|op| op)), (Ok(()), true));
    let mut failures = Vec::new();
    for &(message, mistake) in MISTAKES {
        match attempt(mistake) {
            (Err(Error::Invalid(invalid)), false) if invalid.to_string().contains(message) => {}
            outcome => failures.push(format!("{message}: {outcome:?}")),
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

#[test]
fn a_refused_call_leaves_what_was_saved() -> Result<()> {
    let (layout, mut saved, mut y) = (Layout::channels_first(&[2, 3])?, Saved::new(), X);
    assert_eq!(saved.array::<f32>(SavedArray::Mean), None);
    let x = View::new(&X, &layout)?;
    run(Op::forward(x, ViewMut::new(&mut y, &layout)?).save(&mut saved))?;
    assert!(
        run(Op::forward(x, ViewMut::new(&mut y, &layout)?).save(&mut saved).scale(&X)).is_err()
    );
    assert_eq!(saved.array(SavedArray::Mean), Some(&[3f32, 5., 8.][..]));
    assert_eq!(saved.array::<f64>(SavedArray::Mean), None);
    Ok(())
}

#[test]
fn owned_statistics_cannot_be_saved_from_a_device() -> Result<()> {
    let (layout, mut y) = (Layout::channels_first(&[3, 1])?, X);
    let device = Device::Cuda(0);
    // SAFETY: `y` is not used otherwise, and validation refuses the call.
    let y = unsafe {
        batchnorm_core::BufferMut::from_raw_parts(y.as_mut_ptr().cast(), 3, DType::F32, device)
    };
    let op = Op::forward(View::new(raw(0, device), &layout)?, ViewMut::new(y, &layout)?);
    let expected = Invalid::Device { arg: Arg::Saved, expected: device, actual: Device::Host };
    assert_eq!(run(op.save(&mut Saved::new())), Err(expected.into()));
    Ok(())
}

#[test]
fn a_problem_shows_all_that_decides_its_plan_and_no_more() -> Result<()> {
    let (first, last) =
        (Layout::contiguous(&[1, 2, 3], 2)?, Layout::strided(&[1, 2, 3], &[6, 1, 2], 2)?);
    let (x, other) = (View::new(&X, &first)?, View::new(&X, &last)?);
    let mut outputs = Outputs::default();
    let dy = Dy::ReplaceWithDx(ViewMut::new(&mut outputs.tensor, &last)?);
    let op = Op::frozen_backward(x, dy, ONES, ONES).epsilon(1e-8).scale(ONES);
    let op = op.dscale(Grad::Accumulate((&mut outputs.mean).into()));
    let problem = op.problem()?;
    assert_eq!(
        problem.to_string(),
        "frozen_backward f32 1x2x3 axis=2 channels_last dy=channels_first dx=channels_first eps=1e-8 \
         +scale +dx +=dscale in_place"
    );
    // Without an activation, backward reads none of these.
    let op = op.activation(Activation::Identity);
    assert_eq!(op.shift(ONES).residual(other).output(other).problem()?, problem);

    let running =
        Running::new(&mut outputs.mean, &mut outputs.variance).estimator(Estimator::Biased);
    let op = Op::forward(x, ViewMut::new(&mut outputs.tensor, &first)?).update(running);
    let shown =
        op.activation(Activation::LeakyRelu { slope: 0.5 }).residual(x).problem()?.to_string();
    assert!(shown.ends_with("channels_last leaky_relu(0.5) eps=1e-5 +residual +update"), "{shown}");
    Ok(())
}
