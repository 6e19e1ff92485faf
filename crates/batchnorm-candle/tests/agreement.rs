//! The layer beside candle's own.

use std::collections::BTreeMap;
use std::f64::consts::FRAC_2_PI;
use std::sync::Arc;
use std::time::Duration;

use batchnorm::Layout;
use batchnorm::backend::Arg;
use batchnorm_candle::{Activation, BatchNorm, BatchNormConfig, batch_norm};
use batchnorm_testkit::ordinary;
use candle_core::{DType, Device, ModuleT, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};

const CHANNELS: usize = 5;

/// Values that every type holds exactly.
fn random(dims: &[usize], seed: u64, dtype: DType) -> Result<Tensor> {
    let layout = Layout::channels_first(&[dims.iter().product(), 1]).unwrap();
    let values = Tensor::from_vec(ordinary::<f32>(Arg::X, &layout, seed), dims, &Device::Cpu)?;
    ((values * 32.0)?.round()? / 32.0)?.to_dtype(dtype)
}

/// One call and its backward pass, for either layer.
#[derive(Clone, Copy, Debug)]
struct Case {
    dims: &'static [usize],
    /// Makes the input from a variable with these dimensions.
    view: fn(&Tensor) -> Result<Tensor>,
    config: BatchNormConfig,
    activation: Activation,
    has_residual: bool,
    train: bool,
}

const PLAIN: Case = Case {
    dims: &[4, CHANNELS, 6, 7],
    view: |x| Ok(x.clone()),
    config: BatchNormConfig { eps: 1e-3, remove_mean: true, affine: true, momentum: 0.3 },
    activation: Activation::Identity,
    has_residual: false,
    train: true,
};

type Layer = Box<dyn Fn(&Tensor, Option<&Tensor>) -> Result<Tensor>>;

impl Case {
    fn ours(self, builder: VarBuilder) -> Result<Layer> {
        let layer = batch_norm(CHANNELS, self.config, builder)?.with_activation(self.activation);
        Ok(Box::new(move |x, residual| match residual {
            Some(residual) => layer.forward_residual_t(x, residual, self.train),
            None => layer.forward_t(x, self.train),
        }))
    }

    fn stock(self, builder: VarBuilder) -> Result<Layer> {
        let layer = candle_nn::batch_norm(CHANNELS, self.config, builder)?;
        Ok(Box::new(move |x, residual| {
            let z = layer.forward_t(x, self.train)?;
            let z = residual.map_or(Ok(z.clone()), |residual| &z + residual)?;
            match self.activation {
                Activation::Identity => Ok(z),
                Activation::Relu => z.relu(),
                Activation::Relu6 => z.relu()? - (z - 6.0)?.relu()?,
                Activation::LeakyRelu { slope } => z.maximum(&(&z * slope)?),
                Activation::Silu => &z * candle_nn::ops::sigmoid(&z)?,
                Activation::Hardswish => (&z * ((&z + 3.0)?.relu()? - (&z - 3.0)?.relu()?)?)? / 6.0,
                Activation::Gelu => (&z * ((&z / 2f64.sqrt())?.erf()? + 1.0)?)? / 2.0,
                Activation::GeluTanh => {
                    let cubic = (&z + ((&z * z.sqr()?)? * 0.044715)?)?;
                    (&z * ((cubic * FRAC_2_PI.sqrt())?.tanh()? + 1.0)?)? / 2.0
                }
                Activation::Mish => &z * (z.exp()? + 1.0)?.log()?.tanh()?,
            }
        }))
    }

    /// The output, each variable after the call, and each gradient.
    fn results(
        self,
        make: fn(Self, VarBuilder) -> Result<Layer>,
        [data, variables]: [DType; 2],
    ) -> Result<BTreeMap<String, Vec<f64>>> {
        let map = VarMap::new();
        let layer = make(self, VarBuilder::from_varmap(&map, variables, &Device::Cpu).pp("bn"))?;
        let mut variables: BTreeMap<_, _> =
            map.data().lock().unwrap().clone().into_iter().collect();
        for (seed, variable) in (10..).zip(variables.values()) {
            variable.set(&(random(&[CHANNELS], seed, variable.dtype())?.abs()? + 0.5)?)?;
        }
        let mut input = |name: &str, seed| {
            let variable = Var::from_tensor(&random(self.dims, seed, data)?)?;
            variables.insert(name.to_owned(), variable.clone());
            (self.view)(&variable)
        };
        let (x, residual) = (input("x", 1)?, input("residual", 2)?);
        let y = layer(&x, self.has_residual.then_some(&residual))?;
        let gradients = (&y * random(y.dims(), 3, data)?)?.sum_all()?.backward()?;

        let mut results = vec![("y".to_owned(), y)];
        for (name, variable) in variables {
            let gradient = gradients.get(&variable).cloned();
            results.extend(gradient.map(|gradient| (format!("gradient of {name}"), gradient)));
            results.push((name, variable.into_inner()));
        }
        let flat = |tensor: Tensor| tensor.flatten_all()?.to_dtype(DType::F64)?.to_vec1();
        results.into_iter().map(|(name, tensor)| Ok((name, flat(tensor)?))).collect()
    }

    /// Compares ours in these types with candle's in f64.
    fn check(self, types: [DType; 2], tolerance: f64) -> Result<()> {
        let actual = self.results(Self::ours, types)?;
        let expected = self.results(Self::stock, [DType::F64; 2])?;
        assert!(actual.keys().eq(expected.keys()), "{self:?}: {:?}", actual.keys());
        for ((name, actual), expected) in actual.iter().zip(expected.values()) {
            let limit = tolerance * expected.iter().fold(1f64, |most, it| most.max(it.abs()));
            let agree = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit);
            assert!(agree && actual.len() == expected.len(), "{name} in {types:?}: {self:?}");
        }
        Ok(())
    }

    fn check_wide(self) -> Result<()> {
        for train in [true, false] {
            Self { train, ..self }.check([DType::F64; 2], 1e-12)?;
            Self { train, ..self }.check([DType::F32; 2], 1e-5)?;
        }
        Ok(())
    }
}

#[test]
fn every_rank_and_option_agrees() -> Result<()> {
    for dims in [&[9, CHANNELS][..], &[3, CHANNELS, 70], PLAIN.dims, &[2, CHANNELS, 3, 1, 4]] {
        for (affine, remove_mean) in [(true, true), (false, true), (true, false)] {
            let config = BatchNormConfig { affine, remove_mean, ..PLAIN.config };
            Case { dims, config, ..PLAIN }.check_wide()?;
        }
    }
    Ok(())
}

#[test]
fn strided_inputs_agree() -> Result<()> {
    Case { dims: &[4, 6, 7, CHANNELS], view: |x| x.permute((0, 3, 1, 2)), ..PLAIN }.check_wide()?;
    let view = |x: &Tensor| x.narrow(0, 1, 3)?.narrow(1, 2, CHANNELS)?.narrow(2, 1, 4);
    Case { dims: &[4, 8, 6], view, has_residual: true, ..PLAIN }.check_wide()?;
    let view = |x: &Tensor| x.broadcast_as((4, CHANNELS, 3));
    Case { dims: &[4, CHANNELS, 1], view, ..PLAIN }.check_wide()
}

#[test]
fn an_input_without_a_gradient_still_trains_the_parameters() -> Result<()> {
    Case { view: |x| Ok(x.detach()), ..PLAIN }.check([DType::F32; 2], 1e-5)
}

#[test]
fn fused_epilogues_agree_with_separate_ops() -> Result<()> {
    for activation in Activation::ALL.into_iter().chain([Activation::LeakyRelu { slope: 0.2 }]) {
        for has_residual in [false, true] {
            Case { activation, has_residual, ..PLAIN }.check_wide()?;
        }
        // candle's own ops run this. Its derivatives of the GELUs have constants of six digits.
        let config = BatchNormConfig { remove_mean: false, ..PLAIN.config };
        let tolerance = if activation.name().starts_with("gelu") { 1e-5 } else { 1e-12 };
        Case { activation, has_residual: true, config, ..PLAIN }
            .check([DType::F64; 2], tolerance)?;
    }
    Ok(())
}

#[test]
fn half_types_are_within_one_rounding() -> Result<()> {
    for (half, rounding) in [(DType::F16, 2f64.powi(-10)), (DType::BF16, 2f64.powi(-7))] {
        for (variables, train) in [(half, true), (half, false), (DType::F32, true)] {
            Case { train, ..PLAIN }.check([half, variables], rounding)?;
        }
    }
    Ok(())
}

fn untrained() -> Result<BatchNorm> {
    let filled = |value: f32| Tensor::full(value, CHANNELS, &Device::Cpu)?.contiguous();
    BatchNorm::new(CHANNELS, filled(0.)?, filled(4.)?, filled(3.)?, filled(0.)?, 0.0)
}

#[test]
fn a_convolution_absorbs_the_layer() -> Result<()> {
    let (layer, x) = (untrained()?, random(PLAIN.dims, 1, DType::F32)?);
    layer.forward_train(&x)?;
    let weight = random(&[CHANNELS, CHANNELS, 3, 3], 2, DType::F32)?;
    let conv = candle_nn::Conv2d::new(weight, None, Default::default());
    let (folded, apart) =
        (x.apply(&conv.absorb_bn(&layer)?)?, x.apply(&conv)?.apply_t(&layer, false)?);
    let [error, size] =
        [(folded - &apart)?, apart].map(|it| it.abs()?.max_all()?.to_scalar::<f32>());
    assert!(error? <= 1e-5 * size?);
    Ok(())
}

#[test]
fn backward_of_eval_uses_the_statistics_of_its_own_forward() -> Result<()> {
    let (layer, x) = (untrained()?, Var::from_tensor(&random(PLAIN.dims, 1, DType::F32)?)?);
    let y = layer.forward_t(&x, false)?;
    layer.forward_train(&x)?;
    let dx = y.backward()?.remove(&x).unwrap().flatten_all()?.to_vec1::<f32>()?;
    assert_eq!(dx, vec![1.5; x.elem_count()]);
    Ok(())
}

#[test]
fn backward_uses_the_parameters_of_its_own_forward() -> Result<()> {
    let x = Var::from_tensor(&random(PLAIN.dims, 1, DType::F32)?)?;
    let gradients = |train, between: &dyn Fn(&Var) -> Result<()>| -> Result<Vec<Vec<f32>>> {
        let map = VarMap::new();
        let builder = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        let layer = batch_norm(CHANNELS, 1e-5, builder)?.with_activation(Activation::Silu);
        let y = layer.forward_t(&x, train)?;
        map.all_vars().iter().try_for_each(between)?;
        let (gradients, (scale, shift)) = (y.backward()?, layer.weight_and_bias().unwrap());
        let flat = |it: &Tensor| gradients.get(it).unwrap().flatten_all()?.to_vec1();
        [&x, scale, shift].into_iter().map(flat).collect()
    };
    for train in [true, false] {
        let changed = gradients(train, &|it| it.set(&(it.as_tensor() + 2.0)?))?;
        assert_eq!(changed, gradients(train, &|_| Ok(()))?);
    }
    Ok(())
}

#[test]
fn bad_and_empty_inputs_leave_the_running_statistics_alone() -> Result<()> {
    let layer = untrained()?;
    for (dims, cause) in [
        (&[4, CHANNELS + 1][..], "must hold 6 values, got 5"),
        (&[CHANNELS], "dimensions, got 1"),
        (&[1, CHANNELS], "more than one value per channel"),
    ] {
        let error = layer.forward_train(&random(dims, 1, DType::F32)?).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let x = random(PLAIN.dims, 1, DType::F32)?;
    layer.forward_residual_t(&x, &x.narrow(0, 0, 1)?, true).unwrap_err();
    layer.forward_residual_t(&x, &x.to_dtype(DType::F64)?, true).unwrap_err();
    assert_eq!(layer.forward_train(&x.narrow(0, 4, 0)?)?.dims(), [0, CHANNELS, 6, 7]);
    assert_eq!(layer.running_var().to_vec1::<f32>()?, [4.; CHANNELS]);
    Ok(())
}

#[test]
fn a_bad_residual_is_refused_before_candles_own_layer_runs() -> Result<()> {
    let builder = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    let config = BatchNormConfig { remove_mean: false, ..PLAIN.config };
    let (layer, x) = (batch_norm(CHANNELS, config, builder)?, random(PLAIN.dims, 1, DType::F32)?);
    for residual in [x.narrow(0, 0, 1)?, x.to_dtype(DType::F64)?] {
        let error = layer.forward_residual_t(&x, &residual, true).unwrap_err();
        assert!(error.to_string().contains("the residual must be like x"), "{error}");
    }
    assert_eq!(layer.running_var().to_vec1::<f32>()?, [1.; CHANNELS]);
    Ok(())
}

/// candle's locks let no reader in while a writer waits, not even one that already holds the lock.
#[test]
fn another_thread_can_set_the_input() -> Result<()> {
    let (layer, values) = (untrained()?, random(&[2, CHANNELS], 1, DType::F32)?);
    let (x, (done, finished)) = (Var::from_tensor(&values)?, std::sync::mpsc::channel());
    let (input, is_running) = (x.clone(), Arc::new(()));
    let watch = Arc::downgrade(&is_running);
    std::thread::spawn(move || while watch.strong_count() > 0 && x.set(&values).is_ok() {});
    std::thread::spawn(move || {
        let step = |_| layer.forward_residual_t(&input, &input, false)?.backward().map(drop);
        done.send((0..2000).try_for_each(step))
    });
    finished.recv_timeout(Duration::from_secs(300)).expect("it has deadlocked")
}

/// candle reads its switch once, so this test starts itself again with the switch set.
#[test]
fn second_derivatives_agree() -> Result<()> {
    const SWITCH: &str = "CANDLE_GRAD_DO_NOT_DETACH";
    if std::env::var_os(SWITCH).is_none() {
        let mut again = std::process::Command::new(std::env::current_exe()?);
        let output = again.arg("second_derivatives_agree").env(SWITCH, "1").output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
        return Ok(());
    }
    let second = |make: fn(Case, VarBuilder) -> Result<Layer>| -> Result<Vec<f64>> {
        let layer = make(PLAIN, VarBuilder::from_varmap(&VarMap::new(), DType::F64, &Device::Cpu))?;
        let x = Var::from_tensor(&random(PLAIN.dims, 1, DType::F64)?)?;
        let dx = layer(&x, None)?.exp()?.backward()?.remove(&x).unwrap();
        dx.sqr()?.backward()?.remove(&x).unwrap().flatten_all()?.to_vec1()
    };
    let (ours, stock) = (second(Case::ours)?, second(Case::stock)?);
    assert!(ours.iter().zip(&stock).all(|(a, b)| (a - b).abs() <= 1e-9 * (1.0 + b.abs())));
    Ok(())
}
