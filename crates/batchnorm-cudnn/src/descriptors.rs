//! A form's descriptors, made once for a plan.

use std::ffi::c_int;
use std::ptr::null_mut;

use batchnorm_core::{DType, Format};

use crate::api::{self, Api};
use crate::form::{Epilogue, Form, Mode};
use crate::library::Failure;

impl Mode {
    pub(crate) fn raw(self) -> c_int {
        match self {
            Self::PerActivation => api::BATCHNORM_PER_ACTIVATION,
            Self::Spatial => api::BATCHNORM_SPATIAL,
            Self::Persistent => api::BATCHNORM_SPATIAL_PERSISTENT,
        }
    }

    /// The mode for inference, and for training with no workspace.
    pub(crate) fn plain(self) -> c_int {
        if self == Self::Persistent { Self::Spatial } else { self }.raw()
    }
}

impl Epilogue {
    pub(crate) fn raw(self) -> c_int {
        match self {
            Self::None => api::OPS_BN,
            Self::Relu => api::OPS_BN_ACTIVATION,
            Self::AddRelu => api::OPS_BN_ADD_ACTIVATION,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Descriptors {
    api: &'static Api,
    pub(crate) form: Form,
    /// Of every tensor.
    pub(crate) tensor: api::Tensor,
    /// Of every per-channel array.
    pub(crate) params: api::Tensor,
    /// Null with no epilogue.
    pub(crate) relu: api::Activation,
}

// SAFETY: descriptors are host data, which calls only read.
unsafe impl Send for Descriptors {}
// SAFETY: as for `Send`.
unsafe impl Sync for Descriptors {}

impl Descriptors {
    pub(crate) fn new(api: &'static Api, form: Form) -> Result<Self, Failure> {
        let data_type = match form.dtype {
            DType::F32 => api::DATA_FLOAT,
            DType::F64 => api::DATA_DOUBLE,
            DType::F16 => api::DATA_HALF,
            DType::BF16 => api::DATA_BFLOAT16,
        };
        let format = match form.format {
            Format::ChannelsLast => api::TENSOR_NHWC,
            _ => api::TENSOR_NCHW,
        };
        let [n, c, h, w] = form.dims;
        let mut it = Self { api, form, tensor: null_mut(), params: null_mut(), relu: null_mut() };
        // SAFETY: each descriptor is created before it is set.
        unsafe {
            api.check(api.cudnnCreateTensorDescriptor(&mut it.tensor))?;
            api.check(api.cudnnSetTensor4dDescriptor(it.tensor, format, data_type, n, c, h, w))?;
            api.check(api.cudnnCreateTensorDescriptor(&mut it.params))?;
            api.check(api.cudnnDeriveBNTensorDescriptor(it.params, it.tensor, form.mode.raw()))?;
            if form.epilogue != Epilogue::None {
                let relu = api::ACTIVATION_RELU;
                let keep_nan = api::PROPAGATE_NAN;
                api.check(api.cudnnCreateActivationDescriptor(&mut it.relu))?;
                api.check(api.cudnnSetActivationDescriptor(it.relu, relu, keep_nan, 0.0))?;
            }
        }
        Ok(it)
    }

    /// Of the residual and its gradient, or null.
    pub(crate) fn addend(&self) -> api::Tensor {
        if self.form.epilogue == Epilogue::AddRelu { self.tensor } else { null_mut() }
    }

    /// Of `y` in backward, or null.
    pub(crate) fn output(&self) -> api::Tensor {
        if self.form.epilogue == Epilogue::None { null_mut() } else { self.tensor }
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: they are ours, and queued work holds no reference to them.
        unsafe {
            for tensor in [self.tensor, self.params].into_iter().filter(|it| !it.is_null()) {
                self.api.cudnnDestroyTensorDescriptor(tensor);
            }
            if !self.relu.is_null() {
                self.api.cudnnDestroyActivationDescriptor(self.relu);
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
    fn read_back(descriptor: api::Tensor) -> (c_int, [usize; 4], [usize; 4]) {
        type To = *mut c_int;
        type Get = unsafe extern "C" fn(api::Tensor, c_int, To, To, To, To) -> api::Status;
        let (mut data_type, mut rank, mut dims, mut strides) = (-1, 0, [0; 4], [0; 4]);
        // SAFETY: that is its signature, and the arrays hold the four dimensions that are asked for.
        let status = unsafe {
            let get: Get = api::library().unwrap().function("cudnnGetTensorNdDescriptor").unwrap();
            get(descriptor, 4, &mut data_type, &mut rank, dims.as_mut_ptr(), strides.as_mut_ptr())
        };
        assert_eq!(status, api::SUCCESS);
        (data_type, dims.map(|it| it as usize), strides.map(|it| it as usize))
    }

    #[test]
    fn the_real_library_reads_each_layout_as_we_do() {
        let loaded = crate::library::api();
        let Ok(api) = loaded else {
            let reason = loaded.unwrap_err();
            assert!(batchnorm_core::setting("BATCHNORM_CUDA_PATH").is_none(), "{reason}");
            let _ = writeln!(std::io::stderr(), "skipped checking descriptors: cudnn {reason}");
            return;
        };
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
                    Descriptors::new(api, form(&layout, dtype, Activation::Identity).unwrap())
                        .unwrap();
                let (_, sizes, strides) = read_back(ours.tensor);
                assert_eq!(sizes.iter().product::<usize>(), layout.len());
                for (theirs, axis) in [(0, 0), (1, 1), (3, dims.len() - 1)] {
                    assert!(sizes[theirs] == 1 || strides[theirs] == layout.strides()[axis]);
                }
                let (param_type, sizes, _) = read_back(ours.params);
                assert_eq!(sizes, [1, dims[1], 1, 1]);
                assert_eq!(param_type == api::DATA_DOUBLE, dtype == DType::F64);
                assert_eq!(param_type == api::DATA_FLOAT, dtype != DType::F64);
                let with_relu = form(&layout, dtype, Activation::Relu);
                fused += with_relu.map(|form| Descriptors::new(api, form).unwrap()).iter().count();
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
