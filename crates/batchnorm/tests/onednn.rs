//! Choosing between two real backends, and going from one to the other.

use std::sync::Mutex;

use batchnorm::backend::Arg;
use batchnorm::{Activation, Context, ContextBuilder, DType, Element, Error, Format, Layout};
use batchnorm::{OneDnn, Op, Preset, Reason, Running, Saved, SavedArray, SavedRef, View, ViewMut};
use batchnorm_testkit::ordinary;

/// Asks `ask` about a forward call on `T`s.
fn with_forward<T: Element, R>(dims: &[usize], ask: impl FnOnce(Op) -> R) -> R {
    let layout = Layout::channels_last(dims).unwrap();
    let (x, mut y) = (ordinary::<T>(Arg::X, &layout, 0), vec![T::default(); layout.span()]);
    ask(Op::forward(View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap()))
}

fn chosen<T: Element>(context: &Context) -> batchnorm::Result<&'static str> {
    with_forward::<T, _>(&[4, 16, 9], |op| Ok(context.plan(&op)?.backend()))
}

fn build(builder: ContextBuilder) -> Context {
    builder.build().unwrap()
}

fn only(name: &str) -> Context {
    build(Context::builder().only(name))
}

fn assert_close(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let close = (actual - expected).abs() <= 1e-4 * (1.0 + expected.abs());
        assert!(close, "{what}: {actual} at {index}, not {expected}");
    }
}

#[test]
fn native_comes_first_unless_onednn_is_preferred_or_named() {
    let default = build(Context::builder());
    let backends = default.backends();
    assert_eq!([backends[0].name, backends[1].name], ["native", "onednn"]);
    assert!(backends[1].version.as_ref().unwrap().starts_with("3."), "{backends:?}");
    assert_eq!(chosen::<f32>(&default), Ok("native"));

    let preferred = build(Context::builder().prefer("onednn"));
    assert_eq!(
        (chosen::<f32>(&preferred), chosen::<f64>(&preferred)),
        (Ok("onednn"), Ok("native"))
    );

    let refusal = Reason::DType(DType::F64).from_backend("onednn");
    let named = only("onednn");
    assert_eq!((chosen::<f32>(&named), chosen::<f64>(&named)), (Ok("onednn"), Err(refusal)));
}

#[test]
fn explain_gives_the_choice_and_every_refusal() {
    let context = build(Context::builder().prefer("onednn"));
    let single = with_forward::<f32, _>(&[4, 16, 9], |op| context.explain(&op)).unwrap();
    assert_eq!(Vec::from_iter(single.accepted.iter().map(|it| it.backend())), ["onednn", "native"]);
    assert!(single.accepted[0].kernel().contains("bnorm"), "{single}");
    let double =
        with_forward::<f64, _>(&[4, 16, 9], |op| context.explain(&op)).unwrap().to_string();
    assert!(double.contains("native runs it") && double.contains("onednn has no f64"), "{double}");
}

#[test]
fn each_plan_is_logged_once() {
    struct Lines(Mutex<Vec<String>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Debug);

    let context = build(Context::builder().prefer("onednn"));
    for _ in 0..3 {
        with_forward::<f32, _>(&[7, 16, 77], |op| context.run(op)).unwrap();
        with_forward::<f64, _>(&[7, 16, 77], |op| context.run(op)).unwrap();
    }
    // The other tests log too, with other shapes.
    let mut lines = LINES.0.lock().unwrap().clone();
    lines.retain(|line| line.contains("7x16x77"));
    let [single, double] = &lines[..] else { panic!("{lines:?}") };
    assert!(single.contains("onednn runs it") && double.contains("onednn has no f64"), "{lines:?}");
}

#[test]
fn a_context_caches_in_the_global_backend_or_in_the_one_that_it_is_given() {
    let own = OneDnn::new();
    with_forward::<f32, _>(&[64, 16, 11], |op| only("onednn").run(op)).unwrap();
    let context = build(Context::builder().backend(own.clone()).prefer("onednn"));
    with_forward::<f32, _>(&[64, 48, 13], |op| context.run(op)).unwrap();

    let holds = |onednn: &OneDnn, channels| {
        onednn.cached_primitives().iter().any(|key| key.to_string().contains(channels))
    };
    assert!(holds(OneDnn::global(), "x16x") && holds(&own, "x48x") && !holds(&own, "x16x"));
}

#[test]
fn backward_takes_what_either_backend_saved() -> Result<(), Error> {
    let (native, onednn) = (only("native"), only("onednn"));
    for format in [Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(16)] {
        let layout = Layout::dense(&[3, 48, 5, 7], 1, format)?;
        let [x, dy, scale] =
            [Arg::X, Arg::Dy, Arg::Scale].map(|arg| ordinary::<f32>(arg, &layout, 1));
        let (x, dy) = (View::new(&x, &layout)?, View::new(&dy, &layout)?);
        let train = |forward: &Context, backward: &Context| -> Result<_, Error> {
            let (mut y, mut saved) = (vec![0f32; layout.span()], Saved::new());
            let op = Op::forward(x, ViewMut::new(&mut y, &layout)?).scale(&scale);
            forward.run(op.activation(Activation::Relu).save(&mut saved))?;
            let (mut dx, mut dscale) = (y.clone(), scale.clone());
            let op = Op::backward(x, dy, &saved).scale(&scale).output(View::new(&y, &layout)?);
            backward.run(op.dx(ViewMut::new(&mut dx, &layout)?).dscale(&mut dscale))?;
            Ok([y, dx, dscale].concat())
        };
        let expected = train(&native, &native)?;
        assert_close(&train(&onednn, &onednn)?, &expected, "oneDNN alone");
        assert_close(&train(&onednn, &native)?, &expected, "oneDNN, then native");
        assert_close(&train(&native, &onednn)?, &expected, "native, then oneDNN");
    }
    Ok(())
}

#[test]
fn every_preset_gives_the_same_running_statistics_on_both() -> Result<(), Error> {
    let (layout, x) = (Layout::channels_first(&[4, 1])?, [1f32, 2., 3., 4.]);
    for preset in [Preset::PYTORCH, Preset::PADDLE, Preset::MXNET, Preset::KERAS, Preset::ONNX] {
        let [native, onednn] = ["native", "onednn"].map(|name| -> Result<_, Error> {
            let (mut y, mut mean, mut variance, mut batches) = ([0f32; 4], [0f32], [1f32], 0u64);
            let running =
                Running::new(&mut mean, &mut variance).preset(preset).batches(&mut batches);
            let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
            only(name).run(op.epsilon(preset.epsilon).update(running))?;
            Ok((mean, variance, batches))
        });
        assert_eq!(onednn?, native?, "{preset:?}");
    }
    Ok(())
}

#[test]
fn backward_takes_a_mean_with_an_inverse_deviation() -> Result<(), Error> {
    let layout = Layout::channels_last(&[3, 48, 5, 7])?;
    let [x, dy] = [Arg::X, Arg::Dy].map(|arg| ordinary::<f32>(arg, &layout, 2));
    let (x, dy) = (View::new(&x, &layout)?, View::new(&dy, &layout)?);
    let (mut y, mut saved) = (vec![0f32; layout.span()], Saved::new());
    only("native")
        .run(Op::forward(x, ViewMut::new(&mut y, &layout)?).epsilon(0.5).save(&mut saved))?;
    let dx = |name, saved: SavedRef| -> Result<_, Error> {
        let mut dx = y.clone();
        only(name).run(Op::backward(x, dy, saved).dx(ViewMut::new(&mut dx, &layout)?))?;
        Ok(dx)
    };
    let [mean, inverse] =
        [SavedArray::Mean, SavedArray::InverseDeviation].map(|it| saved.array::<f32>(it).unwrap());
    let actual = dx("onednn", SavedRef::from_inverse_deviation(mean, inverse, 0.5))?;
    assert_close(&actual, &dx("native", (&saved).into())?, "dx");
    Ok(())
}
