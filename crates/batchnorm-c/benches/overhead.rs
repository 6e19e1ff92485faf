//! What a warm call costs through the C interface, and through the Rust one with its layout already
//! made. The tensor is tiny, so that the difference shows.

use std::hint::black_box;
use std::ptr::{null, null_mut};
use std::time::Instant;

use batchnorm::{Activation, ForwardRecord, Layout, Op, Result, Running, SavedMut, SavedRef};
use batchnorm::{View, ViewMut};
use batchnorm_c::*;

const DIMS: [usize; 4] = [2, 16, 2, 2];
const CHANNELS: usize = DIMS[1];
const LEN: usize = DIMS[0] * DIMS[1] * DIMS[2] * DIMS[3];

type Pass = unsafe extern "C" fn(*const Context, *const Args) -> Status;

/// x, y, dy, dx; the scale, the shift, the running mean and variance, dscale, dshift; and saved. Each
/// side has its own, at the same place in a page, since alignment changes the kernels' time.
#[repr(align(4096))]
struct Arrays([[f32; LEN]; 4], [[f32; CHANNELS]; 6], [f32; 4 * CHANNELS]);

fn arrays() -> Box<Arrays> {
    fn ramp<const N: usize>() -> [f32; N] {
        std::array::from_fn(|index| (index % 7 + 1) as f32)
    }
    Box::new(Arrays([ramp(); 4], [ramp(); 6], ramp()))
}

fn tensor(values: &mut [f32], shape: &[i64], strides: &[i64]) -> DLTensor {
    DLTensor {
        data: values.as_mut_ptr().cast(),
        device: DLDevice { device_type: 1, device_id: 0 },
        ndim: shape.len() as i32,
        dtype: DLDataType { code: 2, bits: 32, lanes: 1 },
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    }
}

/// Microseconds for one of 200 calls.
fn time(mut call: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..200).for_each(|_| call());
    start.elapsed().as_secs_f64() * 1e6 / 200.
}

fn main() -> Result<()> {
    let (layout, rust_context) =
        (Layout::channels_first(&DIMS)?, batchnorm::Context::builder().build()?);
    let Arrays([x, y, dy, dx], [scale, shift, mean, variance, dscale, dshift], saved) =
        &mut *arrays();
    let mut record = ForwardRecord::default();
    let mut from_rust = |pass| {
        let x = View::new(&*x, &layout)?;
        let op = match pass {
            "inference" => Op::inference(x, ViewMut::new(&mut *y, &layout)?, &*mean, &*variance),
            "forward" => Op::forward(x, ViewMut::new(&mut *y, &layout)?)
                .update(Running::new(&mut *mean, &mut *variance))
                .save(SavedMut::lent(&mut *saved))
                .record(&mut record),
            _ => Op::backward(x, View::new(&*dy, &layout)?, SavedRef::new(&*saved, &record))
                .output(View::new(&*y, &layout)?)
                .dx(ViewMut::new(&mut *dx, &layout)?)
                .dscale(&mut *dscale)
                .dshift(&mut *dshift),
        };
        rust_context.run(op.scale(&*scale).shift(&*shift).activation(Activation::Relu))
    };

    let Arrays(large, small, saved) = &mut *arrays();
    let signed = |values: &[usize]| values.iter().map(|&value| value as i64).collect::<Vec<_>>();
    let (shape, strides) = (signed(&DIMS), signed(layout.strides()));
    let large = large.each_mut().map(|values| tensor(values, &shape, &strides));
    let small = small.each_mut().map(|values| tensor(values, &shape[1..2], &[1]));
    let [x, y, dy, dx] = large.each_ref().map(std::ptr::from_ref);
    let [scale, shift, running_mean, running_variance, dscale, dshift] =
        small.each_ref().map(std::ptr::from_ref);
    let args = Args { x, y, dy, dx, activation: c"relu".as_ptr(), ..batchnorm_default_args() };
    let args = Args { scale, shift, running_mean, running_variance, dscale, dshift, ..args };
    let saved = Memory { bytes: size_of_val(saved), data: saved.as_mut_ptr().cast() };
    let (mut record, mut context) = (Record::default(), null_mut());
    let training = Args { record: &mut record, saved, ..args };
    // SAFETY: the pointers are null or valid.
    assert_eq!(unsafe { batchnorm_context_create(null(), null(), &mut context) }, Status::Ok);

    let passes: [(_, Pass, _); 3] = [
        ("inference", batchnorm_inference, args),
        ("forward", batchnorm_forward, training),
        ("backward", batchnorm_backward, training),
    ];
    println!("{:<10}{:>8}{:>8}{:>8}", "µs", "Rust", "C", "more");
    for (name, pass, args) in passes {
        let rounds = [(); 501].map(|()| {
            // SAFETY: likewise.
            let from_c = || assert_eq!(unsafe { black_box(pass)(context, &args) }, Status::Ok);
            [time(|| from_rust(name).unwrap()), time(from_c)]
        });
        let [rust, c] = [0, 1].map(|side| {
            *rounds.map(|round| round[side]).select_nth_unstable_by(250, f64::total_cmp).1
        });
        println!("{name:<10}{rust:>8.2}{c:>8.2}{:>8.2}", c - rust);
    }
    Ok(())
}
