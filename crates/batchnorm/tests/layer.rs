//! The layer that owns its parameters.

use batchnorm::backend::Arg;
use batchnorm::{Activation, BatchNorm, Config, Dy, Element, Error, Grad, Invalid, Layout};
use batchnorm::{Population, Result, SavedArray, Tensor, View, ViewMut, bf16, f16};
use batchnorm_testkit::{Audit, Tolerance, ordinary};

fn learnt<T: Element>(layout: &Layout) -> BatchNorm<T::Param> {
    let config = Config { activation: Activation::Relu, ..Config::default() };
    let mut layer = BatchNorm::with_config(layout.channels(), config).unwrap();
    layer.scale = Some(ordinary(Arg::Scale, layout, 0));
    layer.shift = Some(ordinary(Arg::Shift, layout, 0));
    layer
}

/// Holds `train`, `backward` and `infer` to the reference.
fn step<T: Element>(layout: &Layout) -> Result<()> {
    let mut layer = learnt::<T>(layout);
    let x = ordinary::<T>(Arg::X, layout, 0);
    let trained = layer.train(&x, layout)?;
    let dy = ordinary::<T>(Arg::Dy, trained.y.layout(), 0);
    let gradients = layer.backward(&x, &dy, &trained)?;
    let inferred = layer.infer(&x, layout)?;
    assert!(trained.y.layout().is_dense());
    assert_eq!(trained.y.layout() == layout, layout.is_dense());

    // The same calls as ops, for their problems.
    let (view, mut spare) = (View::new(&x, layout)?, Tensor::<T>::zeros_like(layout)?);
    let mut spares = [layer.scale.clone().unwrap(), layer.shift.clone().unwrap()];
    let [dscale, dshift] = &mut spares;
    let forward = layer.clone().train_op(view, spare.view_mut()).problem()?;
    let inference = layer.infer_op(view, spare.view_mut()).problem()?;
    let backward = layer.backward_op(view, View::new(&dy, trained.y.layout())?, &trained.saved);
    let backward = backward.output(trained.y.view()).dx(spare.view_mut());
    let backward = backward.dscale(dscale).dshift(dshift).problem()?;

    let running = layer.running.as_ref().unwrap();
    let audit = |problem| {
        (Audit::new(problem).input(Arg::X, &x).input(Arg::Dy, &dy).input(Arg::Y, &trained.y))
            .input(Arg::Scale, layer.scale.as_ref().unwrap())
            .input(Arg::Shift, layer.shift.as_ref().unwrap())
            .input(Arg::Mean, &running.mean)
            .input(Arg::Variance, &running.variance)
    };
    for audit in [
        audit(&forward).output(Arg::Y, &trained.y),
        audit(&inference).output(Arg::Y, &inferred),
        (audit(&backward).output(Arg::Dx, &gradients.dx))
            .output(Arg::DScale, gradients.dscale.as_ref().unwrap())
            .output(Arg::DShift, gradients.dshift.as_ref().unwrap()),
    ] {
        audit.check(0..layout.channels(), Tolerance::CONTRACT).unwrap();
    }
    Ok(())
}

#[test]
fn it_trains_and_infers_in_each_type_and_layout() -> Result<()> {
    let dims = [3, 11, 4, 5];
    for layout in [
        Layout::channels_first(&dims)?,
        Layout::channels_last(&dims)?,
        Layout::blocked(&dims, 8)?,
        Layout::contiguous(&dims, 3)?,
        Layout::channels_last(&dims)?.slice(2, 0..4, 2)?.1,
        Layout::strided(&dims, &[0, 20, 5, 1], 1)?,
    ] {
        step::<f32>(&layout)?;
        step::<f64>(&layout)?;
        step::<f16>(&layout)?;
        step::<bf16>(&layout)?;
    }
    Ok(())
}

const X: [f64; 4] = [1., 2., 3., 4.];

fn column(len: usize) -> Layout {
    Layout::channels_first(&[len, 1]).unwrap()
}

#[test]
fn only_training_on_some_values_moves_the_running_statistics() -> Result<()> {
    let mut layer = BatchNorm::new(1)?;
    let trained = layer.train(&X, &column(4))?;
    assert_eq!(trained.saved.array(SavedArray::Variance), Some(&[1.25][..]));
    let after = layer.clone();
    let running = after.running.as_ref().unwrap();
    assert_eq!((running.mean[0], running.batches), (0.25, 1));

    layer.infer(&X, &column(4))?;
    layer.backward(&X, &X, &trained)?;
    let empty = layer.train(&X, &column(0))?;
    assert_eq!(layer.backward(&X, &X, &empty)?.dscale, Some(vec![0.]));
    assert!(matches!(layer.train(&X, &column(1)), Err(Error::Invalid(Invalid::OneValue { .. }))));
    assert_eq!(layer, after);
    Ok(())
}

#[test]
fn a_bare_layer_infers_from_the_batch() -> Result<()> {
    let config =
        Config { has_scale: false, has_shift: false, has_running: false, ..Config::default() };
    let mut layer = BatchNorm::with_config(1, config)?;
    let layout = column(4);
    let trained = layer.train(&X, &layout)?;
    assert_eq!(layer.infer(&X, &layout)?, trained.y);
    let gradients = layer.backward(&X, &X, &trained)?;
    assert_eq!((gradients.dscale, gradients.dshift), (None, None));

    let (mut x, view) = (X, View::new(&X, &layout)?);
    for op in [
        layer.infer_in_place_op(ViewMut::new(&mut x, &layout)?),
        layer.frozen_backward_op(view, view),
    ] {
        assert!(matches!(op, Err(Error::Invalid(Invalid::Missing { arg: Arg::RunningMean, .. }))));
    }
    Ok(())
}

#[test]
fn a_frozen_layer_runs_in_place_and_accumulates() -> Result<()> {
    let mut layer = BatchNorm::with_config(1, Config { epsilon: 0.0, ..Config::default() })?;
    layer.scale = Some(vec![3f32]);
    layer.running.as_mut().unwrap().variance = vec![4.];
    let (layout, mut x) = (column(2), [1f32, 2.]);
    let (mut dscale, mut dshift) = ([0f32], [0f32]);
    for _ in 0..3 {
        let mut dy = [1f32; 2];
        let replaced = Dy::ReplaceWithDx(ViewMut::new(&mut dy, &layout)?);
        let op = layer.frozen_backward_op(View::new(&x, &layout)?, replaced)?;
        batchnorm::run(op.dscale(Grad::Accumulate((&mut dscale).into())).dshift(&mut dshift))?;
        assert_eq!(dy, [1.5; 2]);
    }
    assert_eq!((dscale, dshift), ([4.5], [2.]));
    batchnorm::run(layer.infer_in_place_op(ViewMut::new(&mut x, &layout)?)?)?;
    assert_eq!(x, [1.5, 3.]);
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let (layout, x) = (Layout::channels_first(&[10, 8])?, [0f32; 80]);
    let message = |error: Error| error.to_string();
    let mut layer = BatchNorm::new(8)?;
    let trained = layer.train(&x, &layout)?;
    let short = layer.backward(&x, &x[1..], &trained).unwrap_err();
    assert_eq!(message(short), "dy must hold 80 values, got 79");
    let narrow = BatchNorm::new(7)?.infer(&x, &layout).unwrap_err();
    let expected =
        "scale must hold 8 values, got 7: x has shape [10, 8], with its channels on axis 1";
    assert_eq!(message(narrow), expected);
    let in_memory_order = Layout::channels_last(&[2, 4, 2, 3])?;
    let confused = BatchNorm::new(3)?.train(&x, &in_memory_order).unwrap_err();
    assert!(message(confused).contains("Dims go in N, C, H, W order whatever the layout"));
    let one_sample = Layout::channels_first(&[3, 4, 4])?;
    let unbatched = BatchNorm::new(3)?.infer(&x, &one_sample).unwrap_err();
    assert!(message(unbatched).contains("If the batch axis is missing, put a 1 before"));

    layer.running.as_mut().unwrap().variance.clear();
    let empty = layer.train(&x, &layout).unwrap_err();
    assert!(message(empty).starts_with("running_variance must hold 8 values, got 0"));

    let vast = Layout::strided(&[usize::MAX >> 8, 8], &[0, 1], 1)?;
    assert!(matches!(layer.infer(&x, &vast), Err(Error::OutOfMemory { .. })));
    Ok(())
}

#[test]
fn an_absurd_channel_count_is_an_error() {
    for channels in [usize::MAX >> 8, usize::MAX] {
        assert!(matches!(BatchNorm::<f32>::new(channels), Err(Error::OutOfMemory { .. })));
        assert!(matches!(Population::new(channels), Err(Error::OutOfMemory { .. })));
    }
}

/// PyTorch gives 500 for `y` and for `dx`.
#[test]
fn a_variance_that_epsilon_outweighs_may_be_negative() -> Result<()> {
    let (layout, mut dx) = (Layout::channels_first(&[1, 1])?, [0f32]);
    let mut layer = BatchNorm::<f32>::new(1)?;
    layer.running.as_mut().unwrap().variance[0] = -6e-6;
    let ones = View::new(&[1f32], &layout)?;
    batchnorm::run(layer.frozen_backward_op(ones, ones)?.dx(ViewMut::new(&mut dx, &layout)?))?;
    let (mut weight, order) = ([1f32], batchnorm::WeightOrder::OutputsFirst);
    let folded = layer.fold_into(batchnorm::Weights {
        values: &mut weight,
        dims: &[1, 1],
        order,
        bias: None,
    })?;
    assert_eq!(folded.bias, [0.]);
    for value in [layer.infer(&[1f32], &layout)?[0], dx[0], layer.affine()?.scale[0], weight[0]] {
        assert!((value - 500.).abs() < 1e-3, "{value}");
    }

    layer.running.as_mut().unwrap().variance[0] = -1.;
    assert!(layer.infer(&[1f32], &layout)?[0].is_nan());
    Ok(())
}
