//! What native calls allocate, and how much scratch they ask for.

use allocation_counter::measure;
use batchnorm::backend::Arg;
use batchnorm::{Activation, BatchNorm, Buffer, BufferMut, Config, Context, DType, Device};
use batchnorm::{
    Executor, Format, Layout, Native, Op, Result, Saved, SavedMut, SavedRef, View, ViewMut,
};
use batchnorm_testkit::ordinary;

/// Plans for several workers and runs them all on this thread, whose allocations are counted.
#[derive(Debug)]
struct InTurn;

impl Executor for InTurn {
    fn workers(&self) -> usize {
        4
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..workers).for_each(work);
    }
}

fn context() -> Context {
    Context::builder().backend(Native::new().with_executor(InTurn)).only("native").build().unwrap()
}

/// The formats of `x` and of the other tensors. The last pair is repacked.
const FORMATS: [(Format, Format); 4] = [
    (Format::ChannelsFirst, Format::ChannelsFirst),
    (Format::ChannelsLast, Format::ChannelsLast),
    (Format::Blocked(16), Format::Blocked(16)),
    (Format::ChannelsFirst, Format::ChannelsLast),
];

/// The most bytes that a warm training step and inference hold at once. Their total would count the
/// times that work is shared out, which the machine's caches decide.
fn warm_bytes(x_layout: &Layout, layout: &Layout) -> Result<u64> {
    let config = Config { activation: Activation::Relu, ..Config::default() };
    let (context, mut layer) =
        (context(), BatchNorm::<f32>::with_config(layout.channels(), config)?);
    let (x, dy) = (ordinary::<f32>(Arg::X, x_layout, 0), ordinary::<f32>(Arg::Dy, layout, 0));
    let (mut y, mut dx, mut saved) = (dy.clone(), dy.clone(), Saved::new());
    let (x, dy) = (View::new(&x, x_layout)?, View::new(&dy, layout)?);
    let mut step = || {
        context.run(layer.train_op(x, ViewMut::new(&mut y, layout)?).save(&mut saved))?;
        let backward = layer.backward_op(x, dy, &saved).output(View::new(&y, layout)?);
        context.run(backward.dx(ViewMut::new(&mut dx, layout)?))?;
        context.run(layer.infer_op(x, ViewMut::new(&mut y, layout)?))
    };
    assert!(measure(|| step().unwrap()).bytes_total > 0, "a cold call plans, so it must be seen");
    Ok(measure(|| step().unwrap()).bytes_max)
}

#[test]
fn a_warm_call_allocates_nothing_that_grows_with_the_batch() -> Result<()> {
    for (x_format, format) in FORMATS {
        let bytes = |batch| {
            let dims = [batch, 24, 14, 14];
            warm_bytes(&Layout::dense(&dims, 1, x_format)?, &Layout::dense(&dims, 1, format)?)
        };
        // Sharing work among threads takes a few bytes for each, and mixed layouts take a box.
        assert!(bytes(128)? <= 8192, "{x_format:?} to {format:?}");
        assert!(bytes(512)? <= bytes(128)?, "{x_format:?} to {format:?}");
        assert!(x_format != format || bytes(1)? == 0, "a small call in {format:?} allocates");
    }
    Ok(())
}

/// The most that a first training step holds at once: its outputs, plans, scratch and `Saved`.
fn peak_bytes(layout: &Layout) -> u64 {
    let config = Config { activation: Activation::Relu, ..Config::default() };
    let x = vec![1f32; layout.span()];
    let step = || {
        let mut layer = BatchNorm::with_config(layout.channels(), config)?;
        let trained = layer.train(&x, layout)?;
        layer.backward(&x, &x, &trained).map(drop)
    };
    // A new thread has no scratch from an earlier call.
    let peak = || measure(|| step().unwrap()).bytes_max;
    std::thread::scope(|scope| scope.spawn(peak).join().unwrap())
}

#[test]
fn ten_times_the_data_takes_at_most_ten_times_the_memory() -> Result<()> {
    context().install()?;
    for format in [Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(16)] {
        let dims = [32, 64, 28 * 28];
        let usual = peak_bytes(&Layout::dense(&dims, 1, format)?);
        for axis in 0..dims.len() {
            let mut dims = dims;
            dims[axis] *= 10;
            let layout = Layout::dense(&dims, 1, format)?;
            let (peak, outputs) = (peak_bytes(&layout), 2 * size_of::<f32>() * layout.span());
            assert!(peak <= 10 * usual, "{layout:?}: {peak} bytes, from {usual}");
            let ratio = peak as f64 / outputs as f64;
            assert!((1.0..1.1).contains(&ratio), "{layout:?}: {ratio} times y and dx");
        }
    }
    Ok(())
}

/// The most scratch, and the largest workspace, of a training step's plans.
fn needs(context: &Context, x: &Layout, other: &Layout) -> Result<(usize, usize)> {
    let (address, saved) = (std::ptr::dangling_mut::<f32>().cast::<u8>(), 4 * x.channels());
    // SAFETY: the ops are only planned, so no call reads or writes any value.
    let read = |len| unsafe { Buffer::from_raw_parts(address, len, DType::F32, Device::Host) };
    // SAFETY: likewise.
    let write = |len| unsafe { BufferMut::from_raw_parts(address, len, DType::F32, Device::Host) };
    let (x, input) = (View::new(read(x.span()), x)?, View::new(read(other.span()), other)?);
    let output = || ViewMut::new(write(other.span()), other);
    let forward = Op::forward(x, output()?).save(SavedMut::lent(write(saved)));
    let forward = forward.activation(Activation::Relu);
    let record = forward.planned_record()?;
    let backward = Op::backward(x, input, SavedRef::new(read(saved), &record)).output(input);
    let (forward, backward) = (context.plan(&forward)?, context.plan(&backward.dx(output()?))?);
    Ok((forward.scratch_bytes().max(backward.scratch_bytes()), forward.attachment_bytes()))
}

#[test]
fn scratch_is_bounded_whatever_the_batch_and_the_mask_is_a_bit_a_value() -> Result<()> {
    let context = context();
    for (x_format, format) in FORMATS {
        for [channels, plane] in [[1, 1], [3, 50_176], [24, 49], [64, 3136], [1000, 1], [2048, 49]]
        {
            for batch in (0..=30).map(|power| 1 << power) {
                let dims = [batch, channels, plane];
                let (x, other) =
                    (Layout::dense(&dims, 1, x_format)?, Layout::dense(&dims, 1, format)?);
                let (scratch, mask) = needs(&context, &x, &other)?;
                // Up to 256 partial sums for each channel, and each worker's tiles and tables.
                assert!(scratch <= (8 << 10) * channels + (2 << 20), "{x:?}: {scratch} bytes");
                // A plane or a row that ends in a partial vector has bits for all of its lanes.
                let values_a_byte =
                    if plane.is_multiple_of(32) && channels.is_multiple_of(32) { 8 } else { 4 };
                assert!(mask <= x.span() / values_a_byte, "{x:?}: a mask of {mask} bytes");
            }
        }
    }
    Ok(())
}

#[test]
fn the_cache_levels_off() {
    let context = context();
    let x = vec![0f32; 2 * 8 * 10_000];
    let mut y = x.clone();
    let mut kept_by = |widths: std::ops::RangeInclusive<usize>| {
        let plan = |width| {
            let layout = Layout::channels_first(&[2, 8, width])?;
            context.plan(&Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?))
        };
        measure(|| widths.map(plan).for_each(|plan| drop(plan.unwrap()))).bytes_current
    };
    let (filling, full) = (kept_by(1..=2000), kept_by(2001..=10_000));
    assert!(full < filling / 20, "{filling} bytes filled the cache, and {full} more followed");
    let stats = context.cache_stats();
    assert_eq!((stats.len, stats.evictions as usize), (stats.capacity, 10_000 - stats.capacity));
}
