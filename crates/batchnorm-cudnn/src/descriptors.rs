//! A form's descriptors, made once for a plan.

use std::ptr::null_mut;

use batchnorm_core::{DType, Format};
use cudarc::cudnn::sys::{self, cudnnBatchNormMode_t as RawMode, cudnnDataType_t as DataType};

use crate::form::{Epilogue, Form, Mode};
use crate::library::{Failure, check};

impl Mode {
    pub(crate) fn raw(self) -> RawMode {
        match self {
            Self::PerActivation => RawMode::CUDNN_BATCHNORM_PER_ACTIVATION,
            Self::Spatial => RawMode::CUDNN_BATCHNORM_SPATIAL,
            Self::Persistent => RawMode::CUDNN_BATCHNORM_SPATIAL_PERSISTENT,
        }
    }

    /// The mode for inference, and for training with no workspace.
    pub(crate) fn plain(self) -> RawMode {
        if self == Self::Persistent { Self::Spatial } else { self }.raw()
    }
}

impl Epilogue {
    pub(crate) fn raw(self) -> sys::cudnnBatchNormOps_t {
        use sys::cudnnBatchNormOps_t::*;
        match self {
            Self::None => CUDNN_BATCHNORM_OPS_BN,
            Self::Relu => CUDNN_BATCHNORM_OPS_BN_ACTIVATION,
            Self::AddRelu => CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Descriptors {
    pub(crate) form: Form,
    /// Of every tensor.
    pub(crate) tensor: sys::cudnnTensorDescriptor_t,
    /// Of every per-channel array.
    pub(crate) params: sys::cudnnTensorDescriptor_t,
    /// Null with no epilogue.
    pub(crate) relu: sys::cudnnActivationDescriptor_t,
}

// SAFETY: descriptors are host data, which calls only read.
unsafe impl Send for Descriptors {}
// SAFETY: as for `Send`.
unsafe impl Sync for Descriptors {}

impl Descriptors {
    /// cuDNN must be loaded.
    pub(crate) fn new(form: Form) -> Result<Self, Failure> {
        let data_type = match form.dtype {
            DType::F32 => DataType::CUDNN_DATA_FLOAT,
            DType::F64 => DataType::CUDNN_DATA_DOUBLE,
            DType::F16 => DataType::CUDNN_DATA_HALF,
            DType::BF16 => DataType::CUDNN_DATA_BFLOAT16,
        };
        let format = match form.format {
            Format::ChannelsLast => sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC,
            _ => sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW,
        };
        let [n, c, h, w] = form.dims;
        let mut it = Self { form, tensor: null_mut(), params: null_mut(), relu: null_mut() };
        // SAFETY: each descriptor is created before it is set.
        unsafe {
            check(sys::cudnnCreateTensorDescriptor(&mut it.tensor))?;
            check(sys::cudnnSetTensor4dDescriptor(it.tensor, format, data_type, n, c, h, w))?;
            check(sys::cudnnCreateTensorDescriptor(&mut it.params))?;
            check(sys::cudnnDeriveBNTensorDescriptor(it.params, it.tensor, form.mode.raw()))?;
            if form.epilogue != Epilogue::None {
                let relu = sys::cudnnActivationMode_t::CUDNN_ACTIVATION_RELU;
                let keep_nan = sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN;
                check(sys::cudnnCreateActivationDescriptor(&mut it.relu))?;
                check(sys::cudnnSetActivationDescriptor(it.relu, relu, keep_nan, 0.0))?;
            }
        }
        Ok(it)
    }

    /// Of the residual and its gradient, or null.
    pub(crate) fn addend(&self) -> sys::cudnnTensorDescriptor_t {
        if self.form.epilogue == Epilogue::AddRelu { self.tensor } else { null_mut() }
    }

    /// Of `y` in backward, or null.
    pub(crate) fn output(&self) -> sys::cudnnTensorDescriptor_t {
        if self.form.epilogue == Epilogue::None { null_mut() } else { self.tensor }
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: they are ours, and queued work holds no reference to them.
        unsafe {
            for tensor in [self.tensor, self.params].into_iter().filter(|it| !it.is_null()) {
                sys::cudnnDestroyTensorDescriptor(tensor);
            }
            if !self.relu.is_null() {
                sys::cudnnDestroyActivationDescriptor(self.relu);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use batchnorm_core::{Activation, Buffer, BufferMut, Device, Layout, Op, View, ViewMut};

    use super::*;

    /// The form of a forward call. Planning touches no memory, so the call has none.
    fn form(layout: &Layout, dtype: DType, activation: Activation) -> Option<Form> {
        let (address, device) = (std::ptr::without_provenance_mut(256), Device::Cuda(0));
        // SAFETY: the op is never run.
        let (x, y, params) = unsafe {
            (
                Buffer::from_raw_parts(address, layout.span(), dtype, device),
                BufferMut::from_raw_parts(address, layout.span(), dtype, device),
                Buffer::from_raw_parts(address, layout.channels(), dtype.param(), device),
            )
        };
        let op = Op::forward(View::new(x, layout).unwrap(), ViewMut::new(y, layout).unwrap());
        Form::of(&op.scale(params).shift(params).activation(activation).problem().unwrap(), 90).ok()
    }

    /// The element type, dimensions and strides that cuDNN holds.
    fn read_back(descriptor: sys::cudnnTensorDescriptor_t) -> (DataType, [usize; 4], [usize; 4]) {
        let (mut data_type, mut rank) = (DataType::CUDNN_DATA_INT8, 0);
        let (mut dims, mut strides) = ([0; 4], [0; 4]);
        // SAFETY: the arrays hold the four dimensions that are asked for.
        let status = unsafe {
            let (dims, strides) = (dims.as_mut_ptr(), strides.as_mut_ptr());
            sys::cudnnGetTensorNdDescriptor(descriptor, 4, &mut data_type, &mut rank, dims, strides)
        };
        check(status).unwrap();
        (data_type, dims.map(|it| it as usize), strides.map(|it| it as usize))
    }

    #[test]
    fn the_real_library_reads_each_layout_as_we_do() {
        if let Err(reason) = crate::library::version() {
            assert!(batchnorm_core::setting("BATCHNORM_CUDA_PATH").is_none(), "{reason}");
            let _ = writeln!(std::io::stderr(), "skipped checking descriptors: cudnn {reason}");
            return;
        }
        let shapes: [&[usize]; 6] = [
            &[5, 4],
            &[5, 4, 7],
            &[5, 1, 7, 3],
            &[5, 4, 7, 3],
            &[2, 4, 3, 5, 7],
            &[127, 4, 2048, 2048],
        ];
        let mut fused = 0;
        for (dims, dtype) in shapes.into_iter().flat_map(|dims| DType::ALL.map(|it| (dims, it))) {
            for layout in [Layout::channels_first(dims), Layout::channels_last(dims)] {
                let layout = layout.unwrap();
                let ours =
                    Descriptors::new(form(&layout, dtype, Activation::Identity).unwrap()).unwrap();
                let (_, sizes, strides) = read_back(ours.tensor);
                assert_eq!(sizes.iter().product::<usize>(), layout.len());
                for (theirs, axis) in [(0, 0), (1, 1), (3, dims.len() - 1)] {
                    assert!(sizes[theirs] == 1 || strides[theirs] == layout.strides()[axis]);
                }
                let (param_type, sizes, _) = read_back(ours.params);
                assert_eq!(sizes, [1, dims[1], 1, 1]);
                assert_eq!(param_type == DataType::CUDNN_DATA_DOUBLE, dtype == DType::F64);
                assert_eq!(param_type == DataType::CUDNN_DATA_FLOAT, dtype != DType::F64);
                let with_relu = form(&layout, dtype, Activation::Relu);
                fused += with_relu.map(|form| Descriptors::new(form).unwrap()).iter().count();
            }
        }
        assert_eq!(fused, 4);
    }

    #[test]
    fn sizes_past_cudnns_limits_are_refused() {
        for (largest, axis) in
            [([131_070, 2, 1], 0), ([880_801, 1, 2], 0), ([1, 1, (1 << 31) - 1024], 2)]
        {
            let takes = |dims: &[usize]| {
                form(&Layout::channels_first(dims).unwrap(), DType::F16, Activation::Identity)
                    .is_some()
            };
            let mut larger = largest;
            larger[axis] += 1;
            assert!(takes(&largest) && !takes(&larger), "{largest:?}");
        }
    }
}
