//! What cuDNN documents its batch norm to compute, in f64.

use std::ffi::c_void;

use batchnorm_core::{DType, Element, with_element};
use cudarc::cudnn::sys::cudnnTensorFormat_t as Format;
use cudarc::driver::sys::CUresult;

use super::state::State;

/// What a tensor descriptor holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Shape {
    pub(super) dtype: DType,
    pub(super) format: Format,
    pub(super) dims: [usize; 4],
}

impl Shape {
    pub(super) fn len(&self) -> usize {
        self.dims.iter().product()
    }

    fn channel(&self, index: usize) -> usize {
        let [_, c, h, w] = self.dims;
        if self.format == Format::CUDNN_TENSOR_NHWC { index % c } else { index / (h * w) % c }
    }

    /// Each channel's mean of `term`.
    fn means(&self, term: impl Fn(usize, usize) -> f64) -> Vec<f64> {
        let mut sums = vec![0.0; self.dims[1]];
        (0..self.len()).for_each(|i| sums[self.channel(i)] += term(i, self.channel(i)));
        sums.iter().map(|sum| sum / (self.len() / self.dims[1]) as f64).collect()
    }

    fn map(&self, value: impl Fn(usize, usize) -> f64) -> Vec<f64> {
        (0..self.len()).map(|i| value(i, self.channel(i))).collect()
    }

    pub(super) fn at(&self, address: *const c_void) -> Array {
        Array { address: address as u64, dtype: self.dtype, len: self.len() }
    }
}

/// Values in device memory, or a null pointer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Array {
    pub(super) address: u64,
    pub(super) dtype: DType,
    pub(super) len: usize,
}

type Outcome<T = ()> = Result<T, CUresult>;

impl Array {
    pub(super) fn is_null(&self) -> bool {
        self.address == 0
    }

    pub(super) unsafe fn read(&self, state: &State) -> Outcome<Vec<f64>> {
        let start = state.memory(self.address, self.len * self.dtype.size())?;
        Ok(with_element!(self.dtype, T => {
            (0..self.len).map(|i| (*start.cast::<T>().add(i)).to_f64()).collect()
        }))
    }

    /// Writes `new × values + old × what is there`, unless it is null.
    unsafe fn mix(&self, state: &State, values: &[f64], [new, old]: [f64; 2]) -> Outcome {
        if self.is_null() {
            return Ok(());
        }
        let olds = self.read(state)?;
        self.write(
            state,
            &(0..self.len).map(|i| new * values[i] + old * olds[i]).collect::<Vec<_>>(),
        )
    }

    /// [`Self::mix`] by alpha and beta, where a beta of zero means that nothing is read.
    pub(super) unsafe fn blend(&self, state: &State, values: &[f64], factors: [f64; 2]) -> Outcome {
        match factors {
            [alpha, 0.0] => {
                self.write(state, &values.iter().map(|it| alpha * it).collect::<Vec<_>>())
            }
            _ => self.mix(state, values, factors),
        }
    }

    unsafe fn write(&self, state: &State, values: &[f64]) -> Outcome {
        if !self.is_null() {
            let start = state.memory(self.address, self.len * self.dtype.size())?;
            with_element!(self.dtype, T => for (i, &value) in values.iter().enumerate() {
                *start.cast::<T>().add(i) = T::from_f64(value);
            });
        }
        Ok(())
    }
}

/// The fused ReLU, which does not pass NaN on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fused {
    Nothing,
    /// Backward recomputes it from the shift.
    Relu,
    /// Backward reads it from the reserve, which has a byte for each element.
    AddRelu {
        addend: Array,
        reserve: u64,
    },
}

/// The arguments that all the batch-norm calls have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    pub(super) shape: Shape,
    pub(super) x: Array,
    pub(super) scale: Array,
    pub(super) shift: Array,
    pub(super) epsilon: f64,
    pub(super) fused: Fused,
}

/// Where forward training puts its statistics.
#[derive(Clone, Copy, Debug)]
pub(super) struct Statistics {
    pub(super) factor: f64,
    pub(super) running: [Array; 2],
    pub(super) saved: [Array; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Gradients {
    pub(super) dy: Array,
    pub(super) dx: Array,
    pub(super) dscale: Array,
    pub(super) dshift: Array,
    pub(super) data_factors: [f64; 2],
    pub(super) param_factors: [f64; 2],
}

impl Norm {
    unsafe fn normalised(&self, state: &State, mean: &[f64], inverse: &[f64]) -> Outcome<Vec<f64>> {
        let x = self.x.read(state)?;
        Ok(self.shape.map(|i, c| (x[i] - mean[c]) * inverse[c]))
    }

    unsafe fn affine(&self, state: &State, normalised: &[f64]) -> Outcome<Vec<f64>> {
        let (scale, shift) = (self.scale.read(state)?, self.shift.read(state)?);
        Ok(self.shape.map(|i, c| normalised[i] * scale[c] + shift[c]))
    }

    /// `y` from a mean and a biased variance, and the inverse deviation.
    pub(super) unsafe fn output(
        &self,
        state: &State,
        mean: &[f64],
        variance: &[f64],
    ) -> Outcome<[Vec<f64>; 2]> {
        let inverse: Vec<_> =
            variance.iter().map(|it| (it + self.epsilon).sqrt().recip()).collect();
        let mut y = self.affine(state, &self.normalised(state, mean, &inverse)?)?;
        if let Fused::AddRelu { addend, reserve } = self.fused {
            let (addend, open) = (addend.read(state)?, state.memory(reserve, y.len())?);
            for (i, y) in y.iter_mut().enumerate() {
                *y += addend[i];
                *open.add(i) = u8::from(*y > 0.0);
            }
        }
        if !matches!(self.fused, Fused::Nothing) {
            y.iter_mut().for_each(|y| *y = y.max(0.0));
        }
        Ok([y, inverse])
    }

    pub(super) unsafe fn train(&self, state: &State, to: &Statistics) -> Outcome<Vec<f64>> {
        let x = self.x.read(state)?;
        let mean = self.shape.means(|i, _| x[i]);
        let variance = self.shape.means(|i, c| (x[i] - mean[c]).powi(2));
        let [y, inverse] = self.output(state, &mean, &variance)?;
        let count = (x.len() / mean.len()) as f64;
        let unbiased: Vec<_> = variance.iter().map(|it| it * count / (count - 1.0)).collect();
        to.running[0].mix(state, &mean, [to.factor, 1.0 - to.factor])?;
        to.running[1].mix(state, &unbiased, [to.factor, 1.0 - to.factor])?;
        to.saved[0].write(state, &mean)?;
        to.saved[1].write(state, &inverse)?;
        Ok(y)
    }

    pub(super) unsafe fn backward(
        &self,
        state: &State,
        saved: [Array; 2],
        to: &Gradients,
    ) -> Outcome {
        let (inverse, scale) = (saved[1].read(state)?, self.scale.read(state)?);
        let normalised = self.normalised(state, &saved[0].read(state)?, &inverse)?;
        let mut g = to.dy.read(state)?;
        match self.fused {
            Fused::Nothing => {}
            Fused::Relu => {
                let z = self.affine(state, &normalised)?;
                g = self.shape.map(|i, _| if z[i] > 0.0 { g[i] } else { 0.0 });
            }
            Fused::AddRelu { addend, reserve } => {
                let open = state.memory(reserve, g.len())?;
                g = self.shape.map(|i, _| if *open.add(i) == 1 { g[i] } else { 0.0 });
                addend.write(state, &g)?;
            }
        }
        let (level, tilt) =
            (self.shape.means(|i, _| g[i]), self.shape.means(|i, _| g[i] * normalised[i]));
        let dx = self
            .shape
            .map(|i, c| scale[c] * inverse[c] * (g[i] - level[c] - normalised[i] * tilt[c]));
        to.dx.blend(state, &dx, to.data_factors)?;
        let [alpha, beta] = to.param_factors;
        let summed = [alpha * (g.len() / scale.len()) as f64, beta];
        to.dscale.blend(state, &tilt, summed)?;
        to.dshift.blend(state, &level, summed)
    }
}
