//! The exported functions give the Rust library's results, and refuse bad arguments without writing.
//! `cargo xtask test` also builds the examples against the installed library.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use batchnorm::{Activation, Estimator, Grad, Layout, Momentum, Op, Running, Saved, View, ViewMut};
use batchnorm_c::*;

const CPU: DLDevice = DLDevice { device_type: 1, device_id: 0 };
const F32: DLDataType = DLDataType { code: 2, bits: 32, lanes: 1 };
const SHAPE: &[i64] = &[4, 5, 3];

/// Values that differ from each other, and the tensor that describes them.
struct Array {
    values: Vec<Cell<f32>>,
    tensor: DLTensor,
}

impl Array {
    fn new(shape: &'static [i64], seed: usize) -> Self {
        let len = shape.iter().product::<i64>() as usize;
        let value = |index: usize| ((index * index + seed * 31) % 97) as f32 / 16. - 3.;
        let values: Vec<_> = (0..len).map(|index| Cell::new(value(index))).collect();
        let (data, ndim) = (values.as_ptr().cast_mut().cast(), shape.len() as i32);
        let (shape, strides) = (shape.as_ptr(), null());
        Self {
            values,
            tensor: DLTensor {
                data,
                device: CPU,
                ndim,
                dtype: F32,
                shape,
                strides,
                byte_offset: 0,
            },
        }
    }

    fn get(&self) -> Vec<f32> {
        self.values.iter().map(Cell::get).collect()
    }

    fn memory(&self) -> Memory {
        Memory { data: self.tensor.data, bytes: size_of_val(&*self.values) }
    }
}

/// All that a training step can have, with 3 channels on the last axis.
struct Step {
    /// x, y, residual, dy, dx and dresidual.
    large: [Array; 6],
    /// scale, shift, mean, variance, dscale and dshift.
    small: [Array; 6],
    saved: Array,
    record: Cell<Record>,
    context: *mut Context,
}

type Pass = unsafe extern "C" fn(*const Context, *const Args) -> Status;

impl Step {
    fn new() -> Self {
        Self::on(null())
    }

    fn on(pool: *const ThreadPool) -> Self {
        let mut context = null_mut();
        // SAFETY: the pointers are null or valid, as they are in all of this file.
        assert_eq!(unsafe { batchnorm_context_create(null(), pool, &mut context) }, Status::Ok);
        let large = std::array::from_fn(|seed| Array::new(SHAPE, seed));
        let small: [Array; 6] = std::array::from_fn(|seed| Array::new(&[3], seed + 1));
        small[3].values.iter().for_each(|variance| variance.set(variance.get().abs()));
        Self { large, small, saved: Array::new(&[12], 0), record: Cell::default(), context }
    }

    fn args(&self) -> Args {
        let [x, y, residual, dy, dx, dresidual] =
            self.large.each_ref().map(|it| &raw const it.tensor);
        let [scale, shift, running_mean, running_variance, dscale, dshift] =
            self.small.each_ref().map(|it| &raw const it.tensor);
        let (record, saved) = (self.record.as_ptr(), self.saved.memory());
        let large = Args { x, y, residual, dy, dx, dresidual, ..batchnorm_default_args() };
        let small = Args { scale, shift, running_mean, running_variance, dscale, dshift, ..large };
        Args { channel_axis: -1, activation: c"relu".as_ptr(), record, saved, ..small }
    }

    fn call(&self, pass: Pass, args: Args) -> Status {
        // SAFETY: as in `on`.
        unsafe { pass(self.context, &args) }
    }

    #[track_caller]
    fn run(&self, pass: Pass, args: Args) {
        assert_eq!(self.call(pass, args), Status::Ok, "{}", last_error());
    }

    fn state(&self) -> (Vec<Vec<f32>>, Record) {
        let arrays = self.large.iter().chain(&self.small).chain([&self.saved]);
        (arrays.map(Array::get).collect(), self.record.get())
    }

    #[track_caller]
    fn refuses(&self, pass: Pass, args: Args, status: Status, cause: &str) {
        let before = self.state();
        assert_eq!(self.call(pass, args), status, "{cause}: {}", last_error());
        assert!(last_error().contains(cause), "`{}` lacks `{cause}`", last_error());
        assert_eq!(self.state(), before, "{cause}");
    }

    fn sizes(&self, pass: u32, args: Args) -> Sizes {
        let mut sizes = Sizes::default();
        // SAFETY: as in `on`.
        let status = unsafe { batchnorm_query_sizes(self.context, pass, &args, &mut sizes) };
        assert_eq!(status, Status::Ok, "{}", last_error());
        sizes
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        // SAFETY: nothing else has it.
        unsafe { batchnorm_context_destroy(self.context) }
    }
}

fn last_error() -> String {
    // SAFETY: it is always a string.
    unsafe { CStr::from_ptr(batchnorm_last_error()) }.to_str().unwrap().to_owned()
}

#[test]
fn every_option_reaches_the_op() -> batchnorm::Result<()> {
    let step = Step::new();
    let [x, mut y, residual, dy, mut dx, mut dresidual] = step.large.each_ref().map(Array::get);
    let [scale, shift, mut mean, mut variance, mut dscale, mut dshift] =
        step.small.each_ref().map(Array::get);
    let (layout, mut saved, lengths) =
        (Layout::contiguous(&[4, 5, 3], 2)?, Saved::new(), [5u64, 2, 0, 4]);
    let view = |values| View::new(values, &layout);
    let running = Running::new(&mut mean, &mut variance).momentum(Momentum::OfOld(0.75));
    let op = Op::forward(view(&x)?, ViewMut::new(&mut y, &layout)?).scale(&scale).shift(&shift);
    let op = op.residual(view(&residual)?).lengths(&lengths).epsilon(0.5).save(&mut saved);
    let op = op.activation(Activation::LeakyRelu { slope: 0.25 });
    batchnorm::run(op.update(running.estimator(Estimator::Biased)))?;
    let op = Op::backward(view(&x)?, view(&dy)?, &saved).output(view(&y)?).lengths(&lengths);
    let op = op.dx(Grad::Accumulate(ViewMut::new(&mut dx, &layout)?));
    let op = op.dresidual(ViewMut::new(&mut dresidual, &layout)?).dscale(&mut dscale);
    batchnorm::run(op.dshift(Grad::Accumulate((&mut dshift).into())))?;

    let batches = Cell::new(6u64);
    let integers = |data: *const u64, shape: &'static [i64]| {
        let (data, dtype) = (data.cast_mut().cast(), DLDataType { code: 0, bits: 64, lanes: 1 });
        DLTensor {
            data,
            dtype,
            ndim: shape.len() as i32,
            shape: shape.as_ptr(),
            ..step.saved.tensor
        }
    };
    let (lengths, counter) = (integers(lengths.as_ptr(), &[4]), integers(batches.as_ptr(), &[]));
    let mut args = Args { lengths: &lengths, batches: &counter, epsilon: 0.5, ..step.args() };
    (args.activation, args.slope) = (c"leaky_relu".as_ptr(), 0.25);
    (args.momentum, args.momentum_kind) = (0.75, BATCHNORM_MOMENTUM_OF_OLD);
    (args.biased_running_variance, args.accumulate_dx, args.accumulate_dshift) = (true, true, true);
    step.run(batchnorm_forward, args);
    step.run(batchnorm_backward, args);
    assert_eq!(step.large.each_ref().map(Array::get), [x, y, residual, dy, dx, dresidual]);
    assert_eq!(
        step.small.each_ref().map(Array::get),
        [scale, shift, mean, variance, dscale, dshift]
    );
    assert_eq!(batches.get(), 7);
    Ok(())
}

#[test]
fn inference_and_its_gradient_run_in_place_too() {
    let (step, in_place) = (Step::new(), Step::new());
    let args = Args { residual: null(), dresidual: null(), activation: null(), ..step.args() };
    step.run(batchnorm_inference, args);
    step.run(batchnorm_frozen_backward, args);
    let [x, y, _, dy, dx, _] = step.large.each_ref().map(Array::get);
    let [scale, shift, mean, variance, ..] = step.small.each_ref().map(Array::get);
    for (index, channel) in (0..x.len()).zip((0..3).cycle()) {
        let factor = scale[channel] / (variance[channel] + 1e-5).sqrt();
        assert!((y[index] - (x[index] - mean[channel]) * factor - shift[channel]).abs() < 1e-4);
        assert!((dx[index] - dy[index] * factor).abs() < 1e-4);
    }

    let args = Args { residual: null(), dresidual: null(), activation: null(), ..in_place.args() };
    in_place.run(batchnorm_inference, Args { y: args.x, ..args });
    in_place.run(batchnorm_frozen_backward, Args { dx: args.dy, ..args });
    assert_eq!([in_place.large[0].get(), in_place.large[3].get()], [y, dx]);
}

#[test]
fn gradients_that_need_x_are_refused_once_y_has_replaced_it() {
    let (step, cause) = (Step::new(), "y must not be x");
    let args = Args { y: step.args().x, ..step.args() };
    step.run(batchnorm_inference, args);
    step.refuses(batchnorm_frozen_backward, args, Status::Invalid, cause);
    let args = Args { dscale: null(), ..args };
    step.run(batchnorm_frozen_backward, args);

    let smooth = Args { activation: c"silu".as_ptr(), ..args };
    step.run(batchnorm_inference, smooth);
    step.refuses(batchnorm_frozen_backward, smooth, Status::Invalid, cause);
    step.run(batchnorm_forward, step.args());
    step.refuses(batchnorm_backward, args, Status::Invalid, cause);
}

/// As in a framework that lays out all of a graph's memory before it runs any of it.
#[test]
fn backward_can_be_measured_before_forward_has_run() {
    let passes: [(Pass, _); 2] = [
        (batchnorm_forward, BATCHNORM_PASS_BACKWARD),
        (batchnorm_inference, BATCHNORM_PASS_FROZEN_BACKWARD),
    ];
    for (forward, backward) in passes {
        let step = Step::new();
        let (state, args) = (step.state(), step.args());
        let early =
            step.sizes(backward, Args { record: null_mut(), saved: Memory::default(), ..args });
        assert_eq!(step.state(), state);
        step.run(forward, args);
        assert_eq!(early.scratch, step.sizes(backward, args).scratch);
        assert!(early.scratch > 0);
    }
}

#[test]
fn backward_can_start_from_a_mean_and_an_inverse_deviation() {
    let step = Step::new();
    step.run(batchnorm_forward, Args { record: null_mut(), ..step.args() });
    let array = |byte_offset| DLTensor {
        data: step.saved.tensor.data,
        byte_offset,
        ..step.small[0].tensor
    };
    let (batch_mean, batch_inverse_deviation): (*const _, *const _) = (&array(0), &array(36));
    step.run(
        batchnorm_backward_from_statistics,
        Args { batch_mean, batch_inverse_deviation, ..step.args() },
    );

    let recorded = Step::new();
    recorded.run(batchnorm_forward, recorded.args());
    recorded.run(batchnorm_backward, recorded.args());
    let pairs = step.large[4].get().into_iter().zip(recorded.large[4].get());
    pairs.for_each(|(actual, expected)| assert!((actual - expected).abs() < 1e-5));
}

/// As when a framework writes a layer's output beside its input, in place of concatenating them.
#[test]
fn tensors_may_lie_in_each_others_gaps() {
    let (step, both) = (Step::new(), Array::new(&[4, 5, 6], 0));
    let (shape, strides) = (SHAPE.as_ptr(), [30, 6, 1].as_ptr());
    let [x, y] = [0, 12].map(|byte_offset| DLTensor { shape, strides, byte_offset, ..both.tensor });
    let half =
        |first| both.get().chunks(3).skip(first).step_by(2).flatten().copied().collect::<Vec<_>>();
    step.large[0].values.iter().zip(half(0)).for_each(|(x, value)| x.set(value));
    step.run(batchnorm_inference, step.args());
    step.run(batchnorm_inference, Args { x: &x, y: &y, ..step.args() });
    assert_eq!([half(0), half(1)], [step.large[0].get(), step.large[1].get()]);
}

#[test]
fn an_empty_batch_needs_no_data() {
    let step = Step::new();
    let empty: *const _ =
        &DLTensor { data: null_mut(), shape: [0, 5, 3].as_ptr(), ..step.large[0].tensor };
    let args = Args { x: empty, y: empty, dy: empty, dx: empty, ..step.args() };
    let args = Args { residual: null(), dresidual: null(), ..args };
    step.run(batchnorm_forward, args);
    step.run(batchnorm_backward, args);
    assert_eq!(step.small[5].get(), [0.; 3]);
}

#[test]
fn the_sizes_are_enough_and_less_is_refused() {
    let step = Step::new();
    let sizes =
        step.sizes(BATCHNORM_PASS_FORWARD, Args { saved: Memory::default(), ..step.args() });
    assert_eq!(sizes.saved, 48);
    let (mut scratch, mut workspace) = (vec![0u8; sizes.scratch], vec![0u8; sizes.workspace]);
    let lend = |bytes: &mut Vec<u8>| Memory { data: bytes.as_mut_ptr().cast(), bytes: bytes.len() };
    let args = Args { scratch: lend(&mut scratch), workspace: lend(&mut workspace), ..step.args() };
    let short = |memory: Memory| Memory { bytes: memory.bytes - 1, ..memory };
    for (args, cause) in [
        (Args { scratch: short(args.scratch), ..args }, "scratch must hold"),
        (Args { saved: short(args.saved), ..args }, "saved must hold 48 bytes, got 47"),
        (
            Args { saved: Memory { data: null_mut(), bytes: 48 }, ..args },
            "of saved must not be NULL",
        ),
    ] {
        step.refuses(batchnorm_forward, args, Status::Invalid, cause);
    }
    step.run(batchnorm_forward, args);
    let mut scratch = vec![0u8; step.sizes(BATCHNORM_PASS_BACKWARD, args).scratch];
    step.run(batchnorm_backward, Args { scratch: lend(&mut scratch), ..args });
}

#[test]
fn a_bad_tensor_is_named_and_nothing_is_written() {
    let step = Step::new();
    let (args, y, scale) = (step.args(), step.large[1].tensor, step.small[0].tensor);
    let dtype = |code, bits, lanes| DLTensor { dtype: DLDataType { code, bits, lanes }, ..y };
    for (y, cause) in [
        (DLTensor { data: null_mut(), byte_offset: 64, ..y }, "the data of y must not be NULL"),
        (DLTensor { shape: null(), ..y }, "the shape of y must not be NULL"),
        (DLTensor { ndim: -1, ..y }, "y must have at most 8 dimensions"),
        (DLTensor { ndim: 1, ..y }, "y: a tensor needs 2"),
        (DLTensor { shape: [4, -5, 3].as_ptr(), ..y }, "y must not have a negative dimension"),
        (DLTensor { shape: [4, 3, 5].as_ptr(), ..y }, "y must have the shape of x"),
        (DLTensor { shape: [i64::MAX; 3].as_ptr(), ..y }, "y: shape"),
        (DLTensor { strides: [15, -3, 1].as_ptr(), ..y }, "y must not have a negative stride"),
        (DLTensor { strides: [15, 0, 1].as_ptr(), ..y }, "y: an output must not overlap itself"),
        (DLTensor { shape: [4, 5, 1].as_ptr(), byte_offset: 1, ..y }, "y must be aligned"),
        (DLTensor { device: DLDevice { device_type: 2, device_id: 1 }, ..y }, "got cuda:1"),
        (dtype(2, 16, 1), "y must be f32, got f16"),
        (dtype(1, 8, 1), "y: a tensor holds floating-point values"),
        (dtype(2, 32, 4), "y has a type that no argument takes"),
        (dtype(200, 32, 1), "y has a type that no argument takes"),
        (step.large[0].tensor, "y must not overlap x"),
        (step.large[2].tensor, "residual must not overlap y"),
    ] {
        step.refuses(batchnorm_forward, Args { y: &y, ..args }, Status::Invalid, cause);
    }
    for (scale, cause) in [
        (DLTensor { shape: &2, ..scale }, "scale must hold 3 values"),
        (DLTensor { shape: null(), ..scale }, "the shape of scale must not be NULL"),
        (DLTensor { data: null_mut(), ..scale }, "the data of scale must not be NULL"),
        (DLTensor { dtype: DLDataType { bits: 16, ..F32 }, ..scale }, "scale must be f32"),
        (DLTensor { device: DLDevice { device_type: 2, ..CPU }, ..scale }, "got cuda:0"),
        (DLTensor { strides: &2, ..scale }, "scale must be contiguous"),
        (DLTensor { data: y.data, byte_offset: 8, ..scale }, "scale must not overlap y"),
    ] {
        step.refuses(batchnorm_forward, Args { scale: &scale, ..args }, Status::Invalid, cause);
    }
    let x = DLTensor { device: DLDevice { device_type: 99, device_id: 0 }, ..y };
    step.refuses(
        batchnorm_forward,
        Args { x: &x, ..args },
        Status::Unsupported,
        "x must be on the CPU",
    );
}

#[test]
fn a_bad_option_is_named_and_nothing_is_written() {
    let step = Step::new();
    let args = step.args();
    step.refuses(batchnorm_backward, args, Status::Invalid, "record");
    step.run(batchnorm_forward, args);
    let bytes =
        DLTensor { dtype: DLDataType { code: 1, bits: 8, lanes: 1 }, ..step.large[0].tensor };
    let (forward, backward): (Pass, Pass) = (batchnorm_forward, batchnorm_backward);
    for (pass, args, cause) in [
        (forward, Args { x: null(), ..args }, "x must not be NULL"),
        (forward, Args { x: &bytes, ..args }, "x must hold floating-point values"),
        (forward, Args { y: null(), ..args }, "y must not be NULL"),
        (forward, Args { running_mean: null(), ..args }, "running_mean must not be NULL"),
        (forward, Args { channel_axis: 3, ..args }, "axis 3 does not exist"),
        (forward, Args { channel_axis: -4, ..args }, "axis -4 does not exist"),
        (forward, Args { epsilon: -1., ..args }, "epsilon must be"),
        (forward, Args { momentum_kind: 9, ..args }, "momentum_kind must be"),
        (forward, Args { activation: c"ReLU".as_ptr(), ..args }, "got `ReLU`"),
        (batchnorm_inference, Args { running_variance: null(), ..args }, "running_variance must"),
        (backward, Args { dy: null(), ..args }, "dy must not be NULL"),
        (backward, Args { record: null_mut(), ..args }, "record must not be NULL"),
        (backward, Args { y: null(), ..args }, "y is missing"),
        (backward, Args { scale: null(), ..args }, "the scale"),
        (backward, Args { scale: args.shift, ..args }, "the scale's values"),
        (backward, Args { dx: args.dy, accumulate_dx: true, ..args }, "dx must not overlap dy"),
        (batchnorm_frozen_backward, args, "the pass"),
        (batchnorm_backward_from_statistics, args, "batch_mean must not be NULL"),
    ] {
        step.refuses(pass, args, Status::Invalid, cause);
    }
}

#[test]
fn each_function_refuses_null() {
    let (step, mut context) = (Step::new(), null_mut());
    let refused = |status, cause| {
        assert_eq!(status, Status::Invalid);
        assert!(last_error().contains(cause), "{}", last_error());
    };
    let no_functions = ThreadPool { state: null_mut(), workers: None, run: None };
    // SAFETY: as in `Step::on`.
    unsafe {
        refused(batchnorm_forward(null(), &step.args()), "context must");
        refused(batchnorm_forward(step.context, null()), "args must");
        refused(batchnorm_query_sizes(step.context, 0, &step.args(), null_mut()), "sizes must");
        refused(
            batchnorm_query_sizes(step.context, 9, &step.args(), &mut Sizes::default()),
            "pass must",
        );
        refused(batchnorm_context_create(null(), null(), null_mut()), "context must");
        refused(batchnorm_context_create(null(), &no_functions, &mut context), "pool.workers must");
        refused(batchnorm_context_create(c"fast".as_ptr(), null(), &mut context), "got `fast`");
        batchnorm_context_destroy(context);
    }
    assert!(context.is_null());
}

#[test]
fn a_large_call_runs_on_the_hosts_threads() {
    extern "C" fn workers(_: *mut c_void) -> usize {
        3
    }
    unsafe extern "C" fn run(state: *mut c_void, workers: usize, work: Work, job: *const c_void) {
        // SAFETY: the state is the counter below, and the job is that of `work`.
        unsafe {
            (*state.cast::<AtomicUsize>()).fetch_max(workers, Relaxed);
            (0..workers).rev().for_each(|worker| work(job, worker));
        }
    }
    let most = AtomicUsize::new(0);
    let pool = ThreadPool { state: most.as_ptr().cast(), workers: Some(workers), run: Some(run) };
    let [lent, own] = [Step::on(&pool), Step::new()].map(|step| {
        let [x, y] = [0, 1].map(|seed| Array::new(&[8, 16, 4096], seed));
        step.run(
            batchnorm_forward,
            Args { x: &x.tensor, y: &y.tensor, ..batchnorm_default_args() },
        );
        y.get()
    });
    assert!(lent == own);
    assert_eq!(most.into_inner(), 3);
}
