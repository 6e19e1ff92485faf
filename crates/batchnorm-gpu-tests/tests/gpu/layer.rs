//! One layer's forward and backward pass on data that a test chooses, audited against the reference.

use batchnorm::backend::{Arg, Backend};
use batchnorm::gpu::Gpu;
use batchnorm::{Activation, Context, Derivative, Element, ForwardRecord, Layout, Op};
use batchnorm::{SavedArray, SavedMut, SavedRef, View, ViewMut};
use batchnorm_testkit::{Audit, Tolerance, ordinary};

/// Which positions count.
#[derive(Clone, Debug)]
pub(crate) enum Valid {
    All,
    Mask(Vec<u8>),
    Lengths(Vec<u64>),
}

/// Tensors are in the layout's order.
#[derive(Clone, Debug)]
pub(crate) struct Layer<T: Element> {
    pub(crate) layout: Layout,
    pub(crate) x: Vec<T>,
    pub(crate) dy: Vec<T>,
    pub(crate) residual: Option<Vec<T>>,
    pub(crate) scale: Vec<T::Param>,
    pub(crate) shift: Vec<T::Param>,
    pub(crate) activation: Activation,
    pub(crate) valid: Valid,
}

/// What ran, and what it gave.
#[derive(Debug, PartialEq)]
pub(crate) struct Outcome {
    pub(crate) kernels: [String; 2],
    /// `y`, `dx` and `dresidual`.
    pub(crate) tensors: [Vec<u64>; 3],
}

impl<T: Element> Layer<T> {
    pub(crate) fn ordinary(layout: Layout, activation: Activation) -> Self {
        let [x, dy] = [Arg::X, Arg::Dy].map(|arg| ordinary(arg, &layout, 1));
        let [scale, shift] = [Arg::Scale, Arg::Shift].map(|arg| ordinary(arg, &layout, 1));
        Self { layout, x, dy, residual: None, scale, shift, activation, valid: Valid::All }
    }

    pub(crate) fn with_residual(self) -> Self {
        Self { residual: Some(ordinary(Arg::Residual, &self.layout, 1)), ..self }
    }

    /// The offset of a channel's value at a position, which counts the other axes row by row.
    pub(crate) fn offset(&self, channel: usize, mut position: usize) -> usize {
        let (dims, mut index) = (self.layout.dims(), vec![channel; self.layout.rank()]);
        for axis in (0..dims.len()).rev().filter(|&axis| axis != self.layout.channel_axis()) {
            (index[axis], position) = (position % dims[axis], position / dims[axis]);
        }
        self.layout.offset(&index).unwrap()
    }

    pub(crate) fn is_valid(&self, position: usize) -> bool {
        let (dims, count) = (self.layout.dims(), self.layout.values_per_channel());
        match &self.valid {
            Valid::All => true,
            Valid::Mask(mask) => mask[position] != 0,
            Valid::Lengths(lengths) => {
                ((position % dims[dims.len() - 1]) as u64) < lengths[position / (count / dims[0])]
            }
        }
    }

    /// Changes a channel of `x` or `dy`, given each position and its value.
    pub(crate) fn change(&mut self, arg: Arg, channel: usize, new: impl Fn(usize, f64) -> f64) {
        for position in 0..self.layout.values_per_channel() {
            let offset = self.offset(channel, position);
            let value = &mut if arg == Arg::X { &mut self.x } else { &mut self.dy }[offset];
            *value = T::from_f64(new(position, value.to_f64()));
        }
    }

    /// Trains with a workspace, and panics unless every result keeps the contract.
    pub(crate) fn train(&self, gpu: &'static Gpu, backend: impl Backend + 'static) -> Outcome {
        let (layout, channels) = (&self.layout, self.layout.channels());
        let context = Context::builder().backend(backend).only("cuda").build().unwrap();
        let [x, dy] = [&self.x, &self.dy].map(|it| gpu.upload(it).unwrap());
        let residual = self.residual.as_ref().map(|it| gpu.upload(it).unwrap());
        let [scale, shift] = [&self.scale, &self.shift].map(|it| gpu.upload(it).unwrap());
        let poison = vec![T::from_f64(f64::NAN); layout.span()];
        let [mut y, mut dx, mut dresidual] = [(); 3].map(|()| gpu.upload(&poison).unwrap());
        let [mut dscale, mut dshift, mut saved] =
            [1, 1, SavedArray::COUNT].map(|it| gpu.zeros::<T::Param>(it * channels).unwrap());
        let (mask, lengths) = match &self.valid {
            Valid::All => (None, None),
            Valid::Mask(mask) => (Some(gpu.upload(mask).unwrap()), None),
            Valid::Lengths(lengths) => (None, Some(gpu.upload(lengths).unwrap())),
        };
        let view = |buffer| View::new(buffer, layout).unwrap();
        macro_rules! with_options {
            ($op:expr) => {
                ($op.scale(&scale).shift(&shift).activation(self.activation))
                    .with(residual.as_ref().map(view), Op::residual)
                    .with(mask.as_ref(), Op::mask)
                    .with(lengths.as_ref(), Op::lengths)
            };
        }
        macro_rules! forward {
            ($saved:expr) => {
                with_options!(Op::forward(view(&x), ViewMut::new(&mut y, layout).unwrap()))
                    .save($saved)
            };
        }

        let plan = context.plan(&forward!(SavedMut::lent(&mut saved))).unwrap();
        let mut workspace = gpu.zeros::<u8>(plan.attachment_bytes()).unwrap();
        let mut record = ForwardRecord::default();
        let kept = SavedMut::lent(&mut saved).with_workspace(&mut workspace);
        context.run(forward!(kept).record(&mut record)).unwrap();
        let kept = SavedRef::new(&saved, &record).with_workspace(&workspace);
        let dresidual_view = ViewMut::new(&mut dresidual, layout).unwrap();
        let backward = with_options!(Op::backward(view(&x), view(&dy), kept))
            .output(view(&y))
            .dx(ViewMut::new(&mut dx, layout).unwrap())
            .with(residual.as_ref().map(|_| dresidual_view), Op::dresidual)
            .dscale(&mut dscale)
            .dshift(&mut dshift);
        let kernels = [plan.kernel(), context.plan(&backward).unwrap().kernel()];
        context.run(backward).unwrap();

        let tensors = [y, dx, dresidual].map(|it| it.to_vec().unwrap());
        self.audit(&tensors, &[saved, dscale, dshift].map(|it| it.to_vec().unwrap()), &kernels);
        let bits = |values: Vec<T>| values.into_iter().map(|it| it.to_f64().to_bits()).collect();
        Outcome { kernels, tensors: tensors.map(bits) }
    }

    /// The valid positions must be those of a call that has no others, and the rest zeros.
    fn audit(&self, tensors: &[Vec<T>; 3], arrays: &[Vec<T::Param>; 3], kernels: &[String; 2]) {
        let (channels, name) = (self.layout.channels(), format!("{:?} {kernels:?}", self.layout));
        let (valid, others): (Vec<_>, Vec<_>) =
            (0..self.layout.values_per_channel()).partition(|&it| self.is_valid(it));
        let gather = |positions: &[usize], values: &[T]| -> Vec<T> {
            let row = |&position| (0..channels).map(move |channel| self.offset(channel, position));
            positions.iter().flat_map(row).map(|offset| values[offset]).collect()
        };
        for tensor in &tensors[..2 + usize::from(self.residual.is_some())] {
            assert!(gather(&others, tensor).iter().all(|it| it.to_f64() == 0.0), "{name}");
        }

        let layout = Layout::channels_first(&[valid.len(), channels]).unwrap();
        let [x, dy] = [&self.x, &self.dy].map(|it| gather(&valid, it));
        let residual = self.residual.as_ref().map(|it| gather(&valid, it));
        let [y, dx, dresidual] = tensors.each_ref().map(|it| gather(&valid, it));
        let [saved, dscale, dshift] = arrays;
        let [mut one, mut other] = [x.clone(), x.clone()];
        let mut spare = arrays.clone();
        let [spare_saved, spare_dscale, spare_dshift] = &mut spare;
        let view = |values| View::new(values, &layout).unwrap();
        let forward = Op::forward(view(&x), ViewMut::new(&mut one, &layout).unwrap())
            .save(SavedMut::lent(spare_saved))
            .with(residual.as_ref().map(view), Op::residual);
        let forward = forward.scale(&self.scale).shift(&self.shift).activation(self.activation);
        let (record, forward) = (forward.planned_record().unwrap(), forward.problem().unwrap());
        let backward = Op::backward(view(&x), view(&dy), SavedRef::new(saved, &record))
            .with(residual.as_ref().map(view), Op::residual)
            .output(view(&y))
            .dx(ViewMut::new(&mut one, &layout).unwrap())
            .dresidual(ViewMut::new(&mut other, &layout).unwrap())
            .dscale(spare_dscale)
            .dshift(spare_dshift);
        let backward = backward.scale(&self.scale).shift(&self.shift).problem().unwrap();

        let mut forward = Audit::new(&forward).output(Arg::Y, &y).output(Arg::Saved, saved);
        let mut backward = (Audit::new(&backward).input(Arg::Dy, &dy).output(Arg::Dx, &dx))
            .output(Arg::DScale, dscale)
            .output(Arg::DShift, dshift);
        let recomputes = self.activation.derivative() == Derivative::FromInput;
        if self.activation.derivative() == Derivative::FromOutput {
            backward = backward.input(Arg::Y, &y);
        }
        if let Some(residual) = &residual {
            forward = forward.input(Arg::Residual, residual);
            backward = backward.output(Arg::DResidual, &dresidual);
            backward = if recomputes { backward.input(Arg::Residual, residual) } else { backward };
        }
        for audit in [forward, backward] {
            let audit = audit
                .input(Arg::X, &x)
                .input(Arg::Scale, &self.scale)
                .input(Arg::Shift, &self.shift);
            if let Err(miss) = audit.check(0..channels, Tolerance::CONTRACT) {
                panic!("{} {} {name}: {miss}", T::DTYPE, self.activation);
            }
        }
    }
}

/// Both dense layouts of a shape.
pub(crate) fn layouts(dims: &[usize]) -> [Layout; 2] {
    [Layout::channels_first(dims).unwrap(), Layout::channels_last(dims).unwrap()]
}
