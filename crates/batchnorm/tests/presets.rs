//! Each preset against what its framework computed. `fixtures/make.py` records that.

use batchnorm::{Activation, BatchNorm, Config, Momentum, Op, Preset, RunningStatistics, Saved};
use batchnorm::{Tensor, View};
use safetensors::SafeTensors;

/// Runs a training step and then inference. Returns the results that differ from the fixture's.
fn differences(fixture: &str, preset: Preset, config: Config) -> Vec<&'static str> {
    let path = format!("{}/tests/fixtures/{fixture}.safetensors", env!("CARGO_MANIFEST_DIR"));
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let find = |name| -> Option<Vec<f32>> {
        let words = file.tensor(name).ok()?.data().as_chunks().0;
        Some(words.iter().copied().map(f32::from_le_bytes).collect())
    };
    let load = |name| find(name).unwrap();

    let layout = preset.layout(file.tensor("x").unwrap().shape()).unwrap();
    let mut layer = BatchNorm::with_config(layout.channels(), config).unwrap();
    layer.scale = layer.scale.map(|_| load("scale"));
    layer.shift = Some(load("shift"));
    layer.running =
        Some(RunningStatistics { mean: load("mean"), variance: load("variance"), batches: 3 });
    let (x, dy, residual) = (load("x"), load("dy"), find("residual"));
    let [x, dy] = [&x, &dy].map(|values| View::new(values, &layout).unwrap());
    let residual = residual.as_ref().map(|values| View::new(values, &layout).unwrap());

    let [mut y, mut dx, mut inference] =
        [(); 3].map(|()| Tensor::<f32>::zeros_like(&layout).unwrap());
    let (mut saved, mut dscale, mut dshift) = (Saved::new(), load("shift"), load("shift"));
    let run = |op: Op| batchnorm::run(op).unwrap();
    run(layer.train_op(x, y.view_mut()).with(residual, Op::residual).save(&mut saved));
    let backward = layer.backward_op(x, dy, &saved).output(y.view()).with(residual, Op::residual);
    run(backward.dx(dx.view_mut()).dscale(&mut dscale).dshift(&mut dshift));
    run(layer.infer_op(x, inference.view_mut()).with(residual, Op::residual));

    let running = layer.running.unwrap();
    let mut results = vec![
        ("y", y.into_vec()),
        ("inference", inference.into_vec()),
        ("updated_mean", running.mean),
        ("updated_variance", running.variance),
    ];
    // ONNX defines no gradients, and MXNet's fixed scale has none.
    let gradients = [("dx", dx.into_vec()), ("dscale", dscale), ("dshift", dshift)];
    results.extend(gradients.into_iter().filter(|(name, _)| find(name).is_some()));
    let close = |(ours, theirs): (&f32, f32)| (ours - theirs).abs() <= 1e-5 * (1.0 + theirs.abs());
    results.retain(|(name, ours)| !ours.iter().zip(load(name)).all(close));
    results.into_iter().map(|(name, _)| name).collect()
}

const NONE: [&str; 0] = [];

#[test]
fn each_preset_matches_its_framework() {
    for (fixture, preset) in [
        ("pytorch", Preset::PYTORCH),
        ("paddle", Preset::PADDLE),
        ("mxnet", Preset::MXNET),
        ("keras", Preset::KERAS),
        ("onnx", Preset::ONNX),
    ] {
        assert_eq!(differences(fixture, preset, preset.into()), NONE, "{fixture}");
    }
}

#[test]
fn the_fixtures_tell_the_conventions_apart() {
    let found = differences("paddle", Preset::PYTORCH, Config::default());
    assert_eq!(found, ["inference", "updated_variance"]);
    let wider = Config { epsilon: 1e-3, ..Config::default() };
    assert!(differences("pytorch", Preset::PYTORCH, wider).contains(&"y"));
}

#[test]
fn the_cumulative_average_is_pytorchs() {
    let config = Config { momentum: Momentum::Cumulative, ..Config::default() };
    assert_eq!(differences("pytorch_cumulative", Preset::PYTORCH, config), NONE);
}

#[test]
fn the_epilogues_and_their_kinks_are_pytorchs() {
    for activation in Activation::ALL {
        let (fixture, activation) = match activation {
            Activation::Identity => continue,
            Activation::LeakyRelu { .. } => {
                (activation.name(), Activation::LeakyRelu { slope: 0.2 })
            }
            _ => (activation.name(), activation),
        };
        let config = Config { activation, ..Config::default() };
        assert_eq!(
            differences(&format!("pytorch_{fixture}"), Preset::PYTORCH, config),
            NONE,
            "{fixture}"
        );
    }
}

#[test]
fn the_fixtures_tell_the_two_gelus_apart() {
    let config = Config { activation: Activation::GeluTanh, ..Config::default() };
    let found = differences("pytorch_gelu", Preset::PYTORCH, config);
    assert!(found.contains(&"y") && found.contains(&"dx"), "{found:?}");
}
