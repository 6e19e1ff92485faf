//! A training step, with all that it gives kept for comparison.

use batchnorm_core::{Activation, Arg, Buffer, Element, Layout, Op, Plan, Result, Running, Saved};
use batchnorm_core::{View, ViewMut};
use batchnorm_cpu::Native;
use batchnorm_testkit::ordinary;

#[derive(Clone)]
pub(crate) struct Inputs<T: Element> {
    /// That of `x` and `dx`.
    pub(crate) layout: Layout,
    /// That of the other tensors.
    pub(crate) other: Layout,
    pub(crate) activation: Activation,
    pub(crate) epsilon: f64,
    pub(crate) x: Vec<T>,
    pub(crate) residual: Option<Vec<T>>,
    pub(crate) dy: Vec<T>,
    pub(crate) scale: Vec<T::Param>,
    pub(crate) shift: Vec<T::Param>,
}

#[derive(Clone, Copy)]
pub(crate) enum Masking<'a> {
    None,
    Mask(&'a [bool]),
    Lengths(&'a [u64]),
}

pub(crate) struct Outputs<T: Element> {
    /// `y`, `dx` and, if there is a residual, its gradient.
    pub(crate) tensors: [Vec<T>; 3],
    /// `dscale`, `dshift`, the running mean and the running variance.
    pub(crate) channels: [Vec<T::Param>; 4],
    pub(crate) batches: u64,
}

pub(crate) fn run(native: &Native, op: Op) -> Result<()> {
    let plan = Plan::new(native, &op.problem()?)?;
    plan.run(op, &mut vec![0xffu8; plan.scratch_bytes()])
}

impl<T: Element> Inputs<T> {
    /// With a residual unless the activation is the identity.
    pub(crate) fn new(layout: Layout, other: Layout, activation: Activation) -> Self {
        Self {
            layout,
            other,
            activation,
            epsilon: 1e-5,
            x: ordinary(Arg::X, &layout, 1),
            residual: (activation != Activation::Identity)
                .then(|| ordinary(Arg::Residual, &other, 1)),
            dy: ordinary(Arg::Dy, &other, 1),
            scale: ordinary(Arg::Scale, &layout, 1),
            shift: ordinary(Arg::Shift, &layout, 1),
        }
    }

    fn complete<'a>(&'a self, op: Op<'a>, masking: Masking<'a>) -> Result<Op<'a>> {
        let residual = self.residual.as_ref().map(|it| View::new(it, &self.other)).transpose()?;
        let op = op
            .scale(&self.scale)
            .shift(&self.shift)
            .activation(self.activation)
            .epsilon(self.epsilon);
        let op = op.with(residual, Op::residual);
        Ok(match masking {
            Masking::None => op,
            Masking::Mask(mask) => op.mask(mask),
            Masking::Lengths(lengths) => op.lengths(Buffer::from(lengths)),
        })
    }

    pub(crate) fn train(&self, native: &Native, masking: Masking) -> Result<Outputs<T>> {
        let Self { layout, other, .. } = self;
        let mut out = Outputs {
            tensors: [other, layout, other].map(|it| vec![T::from_f64(f64::NAN); it.span()]),
            channels: [(); 4].map(|()| vec![T::Param::from_f64(1.0); layout.channels()]),
            batches: 0,
        };
        let ([y, dx, dresidual], [dscale, dshift, mean, variance]) =
            (&mut out.tensors, &mut out.channels);
        let (x, mut saved) = (View::new(&self.x, layout)?, Saved::new());
        let running = Running::new(mean, variance).batches(&mut out.batches);
        let forward =
            Op::forward(x, ViewMut::new(&mut *y, other)?).save(&mut saved).update(running);
        run(native, self.complete(forward, masking)?)?;
        let backward = Op::backward(x, View::new(&self.dy, other)?, &saved)
            .output(View::new(&*y, other)?)
            .dx(ViewMut::new(dx, layout)?)
            .with(self.residual.is_some().then_some(ViewMut::new(dresidual, other)?), Op::dresidual)
            .dscale(dscale)
            .dshift(dshift);
        run(native, self.complete(backward, masking)?)?;
        Ok(out)
    }
}

impl<T: Element> Outputs<T> {
    pub(crate) fn bits(&self) -> Vec<&[u8]> {
        let tensors = self.tensors.iter().map(|values| bytemuck::cast_slice(values));
        tensors.chain(self.channels.iter().map(|values| bytemuck::cast_slice(values))).collect()
    }
}
