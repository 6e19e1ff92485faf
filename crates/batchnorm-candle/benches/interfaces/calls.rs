//! A case as each Rust interface runs it.

use anyhow::Result;
use batchnorm::{Arg, ArrayInput, ArrayOutput, BatchNorm, Config, Element};
use batchnorm::{Op, Population, Saved, SyncGroup, Tensor, View, ViewMut};
use batchnorm_bench::statistics::Alone;
use batchnorm_testkit::ordinary;
use candle_core::{DType, Device, ModuleT, Var, WithDType};
use candle_nn::{VarBuilder, VarMap};
use ndarray::Axis;

use crate::case::{BATCHES, Case, Pass, Variant};

pub(crate) type Call = Box<dyn FnMut() -> Result<()>>;

const CHANNELS: Axis = Axis(1);

/// The calls in the order of the columns. An interface that lacks the feature has none.
pub(crate) fn all<T: Element<Param = f32> + WithDType>(case: Case) -> Result<[Option<Call>; 5]> {
    let mut x = Tensor::<T>::zeros_like(&case.layout()?)?;
    x.copy_from_slice(&ordinary(Arg::X, &case.layout()?, 1));
    if case.pass == Pass::Autograd {
        return Ok([None, None, None, None, candle(case, &x)?]);
    }
    Ok([
        Some(op(case, &x)?),
        layer(case, &x)?,
        Some(array_op(case, &x)?),
        array_layer(case, &x)?,
        candle(case, &x)?,
    ])
}

fn new_layer(case: Case) -> Result<BatchNorm> {
    let config = Config { activation: case.activation(), ..Config::default() };
    Ok(BatchNorm::with_config(case.channels(), config)?)
}

/// All that a caller of [`Op`] keeps beside the tensors.
struct Ops {
    case: Case,
    layer: BatchNorm,
    saved: Saved,
    gradients: [Vec<f32>; 2],
    mask: Option<Vec<bool>>,
    group: SyncGroup<Alone>,
}

impl Ops {
    fn new(case: Case) -> Result<Self> {
        let positions = 0..case.layout()?.values_per_channel();
        Ok(Self {
            case,
            layer: new_layer(case)?,
            saved: Saved::new(),
            gradients: [(); 2].map(|()| vec![0.0; case.channels()]),
            mask: (case.variant == Variant::Masked).then(|| positions.map(|i| i % 5 < 4).collect()),
            group: SyncGroup::connect(Alone, case.channels())?,
        })
    }

    fn forward(&mut self, x: View, residual: Option<View>, mut y: ViewMut) -> Result<()> {
        let op = match self.case.pass {
            Pass::Training => self.layer.train_op(x, y.reborrow()).save(&mut self.saved),
            Pass::Recalibration => {
                let mut population = Population::new(self.case.channels())?;
                (0..BATCHES).try_for_each(|_| population.run(Op::forward(x, y.reborrow())))?;
                return Ok(self.layer.recalibrate(&population)?);
            }
            _ => self.layer.infer_op(x, y.reborrow()),
        };
        let op = op.with(residual, Op::residual).with(self.mask.as_deref(), Op::mask);
        run(self.case, &self.group, op)
    }

    fn backward(
        &mut self,
        [x, y, dy]: [View; 3],
        mut dx: ViewMut,
        mut dresidual: Option<ViewMut>,
    ) -> Result<()> {
        let op = match self.case.pass {
            Pass::Frozen => self.layer.frozen_backward_op(x, dy)?,
            _ => self.layer.backward_op(x, dy, &self.saved),
        };
        let [dscale, dshift] = &mut self.gradients;
        let op = op.output(y).dx(dx.reborrow()).dscale(dscale).dshift(dshift);
        let op = op.with(dresidual.as_mut().map(ViewMut::reborrow), Op::dresidual);
        run(self.case, &self.group, op.with(self.mask.as_deref(), Op::mask))
    }
}

fn run(case: Case, group: &SyncGroup<Alone>, op: Op) -> Result<()> {
    Ok(if case.variant == Variant::Synchronized { group.run(op) } else { batchnorm::run(op) }?)
}

fn op<T: Element>(case: Case, x: &Tensor<T>) -> Result<Call> {
    let [x, residual, dy, mut y, mut dx, mut dresidual] = [(); 6].map(|()| copy(x));
    let (mut ops, adds) = (Ops::new(case)?, case.variant == Variant::AddRelu);
    Ok(Box::new(move || {
        ops.forward(x.view(), adds.then(|| residual.view()), y.view_mut())?;
        if let Pass::Training | Pass::Frozen = case.pass {
            let dresidual = adds.then(|| dresidual.view_mut());
            ops.backward([x.view(), y.view(), dy.view()], dx.view_mut(), dresidual)?;
        }
        Ok(())
    }))
}

/// It wraps the arrays anew in each call.
fn array_op<T: Element>(case: Case, x: &Tensor<T>) -> Result<Call> {
    let [x, residual, dy, mut y, mut dx, mut dresidual] = [(); 6].map(|()| array(x));
    let (mut ops, adds) = (Ops::new(case)?, case.variant == Variant::AddRelu);
    Ok(Box::new(move || {
        let x = ArrayInput::new(x.view(), CHANNELS)?;
        let residual = adds.then(|| ArrayInput::new(residual.view(), CHANNELS)).transpose()?;
        let residual = residual.as_ref().map(ArrayInput::view);
        ops.forward(x.view(), residual, ArrayOutput::new(y.view_mut(), CHANNELS)?.view_mut())?;
        if let Pass::Training | Pass::Frozen = case.pass {
            let [y, dy] = [&y, &dy].map(|it| ArrayInput::new(it.view(), CHANNELS));
            let mut dx = ArrayOutput::new(dx.view_mut(), CHANNELS)?;
            let mut dresidual =
                adds.then(|| ArrayOutput::new(dresidual.view_mut(), CHANNELS)).transpose()?;
            let dresidual = dresidual.as_mut().map(ArrayOutput::view_mut);
            ops.backward([x.view(), y?.view(), dy?.view()], dx.view_mut(), dresidual)?;
        }
        Ok(())
    }))
}

fn layer<T: Element<Param = f32>>(case: Case, x: &Tensor<T>) -> Result<Option<Call>> {
    let ([x, dy], mut layer) = ([copy(x), copy(x)], new_layer(case)?);
    let group = SyncGroup::connect(Alone, case.channels())?;
    Ok(Some(match (case.pass, case.variant) {
        (Pass::Frozen | Pass::Autograd, _) | (_, Variant::AddRelu | Variant::Masked) => {
            return Ok(None);
        }
        (Pass::Inference, _) => Box::new(move || Ok(layer.infer(&x, x.layout()).map(drop)?)),
        (Pass::Training, Variant::Synchronized) => Box::new(move || {
            let trained = layer.train_synchronized(&group, &x, x.layout())?;
            Ok(layer.backward_synchronized(&group, &x, &dy, &trained).map(drop)?)
        }),
        (Pass::Training, _) => Box::new(move || {
            let trained = layer.train(&x, x.layout())?;
            Ok(layer.backward(&x, &dy, &trained).map(drop)?)
        }),
        (Pass::Recalibration, _) => Box::new(move || {
            let mut population = Population::new(case.channels())?;
            for _ in 0..BATCHES {
                layer.observe(&mut population, &x, x.layout())?;
            }
            Ok(layer.recalibrate(&population)?)
        }),
    }))
}

fn array_layer<T: Element<Param = f32>>(case: Case, x: &Tensor<T>) -> Result<Option<Call>> {
    let ([x, dy], mut layer) = ([array(x), array(x)], new_layer(case)?);
    Ok(match (case.pass, case.variant) {
        (_, Variant::AddRelu | Variant::Masked | Variant::Synchronized) => None,
        (Pass::Inference, _) => {
            Some(Box::new(move || Ok(layer.infer_array(&x, CHANNELS).map(drop)?)))
        }
        (Pass::Training, _) => Some(Box::new(move || {
            let trained = layer.train_array(&x, CHANNELS)?;
            Ok(layer.backward_array(&x, &dy, &trained).map(drop)?)
        })),
        _ => None,
    })
}

fn candle<T: Element + WithDType>(case: Case, x: &Tensor<T>) -> Result<Option<Call>> {
    let Case { dims: [n, c, h, w], pass, variant } = case;
    if pass == Pass::Recalibration || matches!(variant, Variant::Masked | Variant::Synchronized) {
        return Ok(None);
    }
    let builder = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    let layer = batchnorm_candle::batch_norm(c, 1e-5, builder)?.with_activation(case.activation());
    let input = || {
        let variable = |dims| Var::from_vec(copy(x).into_vec(), dims, &Device::Cpu);
        match variant {
            Variant::ChannelsLast => variable((n, h, w, c))?.permute((0, 3, 1, 2)),
            _ => variable((n, c, h, w)).map(Var::into_inner),
        }
    };
    let (x, residual, train) = (input()?, input()?, pass == Pass::Training);
    Ok(Some(Box::new(move || {
        let y = match variant {
            _ if pass == Pass::Autograd => x.flatten_all(),
            Variant::AddRelu => layer.forward_residual_t(&x, &residual, train),
            _ => layer.forward_t(&x, train),
        }?;
        Ok((pass != Pass::Inference).then(|| y.backward()).transpose().map(drop)?)
    })))
}

/// Unlike a clone, it asks for huge pages, so that every column's inputs have them.
fn copy<T: Element>(x: &Tensor<T>) -> Tensor<T> {
    let mut copy = Tensor::zeros_like(x.layout()).expect("there is memory");
    copy.copy_from_slice(x);
    copy
}

fn array<T: Element>(x: &Tensor<T>) -> ndarray::Array4<T> {
    copy(x).into_array().into_dimensionality().expect("it has four axes")
}
