//! What the facade and the backend add to a small oneDNN call: `cargo xtask onednn overhead`.
//!
//! Through the facade, each call makes its views, is validated, finds its plan and its primitive, and
//! binds its buffers. Called directly, the primitive is bound once and only executed.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use batchnorm::{Activation, Arg, Context, Layout, OneDnn, Op, Pass, Saved, View, ViewMut};
use batchnorm_bench::timing::{Budget, median};
use batchnorm_onednn::direct::Primitive;
use batchnorm_testkit::ordinary;

/// The most that the facade may add, in microseconds.
const TARGET_US: f64 = 1.0;

/// The result is the difference of two small times, so they take many short turns.
const ROUNDS: usize = 41;
const TURN: Duration = Duration::from_millis(5);

fn main() -> Result<()> {
    // Waking more threads would add the same to both times, and much noise.
    let onednn = OneDnn::new().with_threads(NonZeroUsize::MIN);
    let context = Context::builder().backend(onednn.clone()).only("onednn").build()?;
    let layout = Layout::channels_last(&[16, 64])?;
    let [x, dy, mut y, mut dx, mean, variance, scale, shift, mut dscale, mut dshift] = {
        use Arg::*;
        [X, Dy, Y, Dx, Mean, Variance, Scale, Shift, DScale, DShift]
            .map(|arg| ordinary::<f32>(arg, &layout, 0))
    };
    let (mut saved, mut batch, mut mask) =
        (Saved::new(), [mean.clone(), variance.clone()], vec![0u8; x.len()]);

    println!(
        "f32 16x64 with ReLU, in µs\n{:10} {:>7} {:>7} {:>7}",
        "", "facade", "direct", "added"
    );
    let mut worst = 0f64;
    for pass in [Pass::Inference, Pass::Forward, Pass::Backward] {
        let [batch_mean, batch_variance] = batch.each_mut().map(|it| it.as_mut_ptr().cast_const());
        let [y_at, dx_at, dscale_at, dshift_at] =
            [&mut y, &mut dx, &mut dscale, &mut dshift].map(|it| it.as_mut_ptr().cast_const());
        let arguments: &[*const f32] = match pass {
            Pass::Inference => &[
                x.as_ptr(),
                mean.as_ptr(),
                variance.as_ptr(),
                scale.as_ptr(),
                shift.as_ptr(),
                y_at,
            ],
            Pass::Forward => {
                &[x.as_ptr(), batch_mean, batch_variance, scale.as_ptr(), shift.as_ptr(), y_at]
            }
            _ => &[
                x.as_ptr(),
                batch_mean,
                batch_variance,
                scale.as_ptr(),
                dy.as_ptr(),
                dx_at,
                dscale_at,
                dshift_at,
            ],
        };
        let mut facade = || {
            let x = View::new(&x, &layout)?;
            let op = match pass {
                Pass::Inference => {
                    Op::inference(x, ViewMut::new(&mut y, &layout)?, &mean, &variance)
                }
                Pass::Forward => Op::forward(x, ViewMut::new(&mut y, &layout)?).save(&mut saved),
                _ => Op::backward(x, View::new(&dy, &layout)?, &saved)
                    .output(View::new(&y, &layout)?)
                    .dx(ViewMut::new(&mut dx, &layout)?)
                    .dscale(&mut dscale)
                    .dshift(&mut dshift),
            };
            Ok(context.run(op.scale(&scale).shift(&shift).activation(Activation::Relu))?)
        };
        facade()?;

        let primitive = Primitive::new(&onednn.cached_primitives()[0], None)?;
        let (mut bindings, mut scratchpad) =
            (primitive.bindings()?, vec![0u8; primitive.scratchpad_bytes()]);
        let addresses = arguments.iter().map(|address| address.cast_mut().cast());
        bindings.bind(addresses.chain([mask.as_mut_ptr(), scratchpad.as_mut_ptr()]))?;
        // SAFETY: the buffers are those of the facade's call or as large, and are used in turns.
        let mut direct = || Ok(unsafe { primitive.execute(&mut bindings) }?);

        let (budget, mut turns) = (Budget::new(TURN), Vec::new());
        for _ in 0..ROUNDS {
            turns.push((
                budget.sample(&mut facade)?.warm_us(),
                budget.sample(&mut direct)?.warm_us(),
            ));
        }
        let (facade, direct) =
            (median(turns.iter().map(|it| it.0)), median(turns.iter().map(|it| it.1)));
        println!("{pass:10} {facade:7.2} {direct:7.2} {:7.2}", facade - direct);
        worst = worst.max(facade - direct);
    }
    ensure!(worst <= TARGET_US, "the facade adds more than {TARGET_US} µs");
    Ok(())
}
