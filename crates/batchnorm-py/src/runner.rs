//! Runs an op where its tensors are.

use std::ptr::with_exposed_provenance_mut;

use batchnorm::memory::Scalar;
use batchnorm::{Device, Op, Stream};
use pyo3::prelude::*;

use crate::error::{OrRaise, error};
use crate::tensor::Tensor;

pub(crate) struct Runner {
    pub(crate) context: batchnorm::Context,
    /// Gives the handle of PyTorch's current stream on a GPU, unless PyTorch has no CUDA.
    pub(crate) current_stream: Option<Py<PyAny>>,
}

impl Runner {
    /// Runs an op whose input is `x`, without the GIL. On a GPU, it is only queued.
    pub(crate) fn run(&self, op: Op, x: &Tensor) -> PyResult<()> {
        let py = x.object.py();
        let Device::Cuda(ordinal) = x.device else {
            return py.detach(|| self.context.run(op)).or_raise();
        };
        let current = self.current_stream.as_ref().ok_or_else(|| error("PyTorch has no CUDA"))?;
        let handle = with_exposed_provenance_mut(current.call1(py, (ordinal,))?.extract(py)?);
        // SAFETY: PyTorch never destroys its streams, and gives freed memory only to later work on
        // the stream that it was allocated on. For other streams, `record_stream` is up to the user.
        let op = op.stream(unsafe { Stream::from_raw(handle) });
        let plan = self.plan(py, &op)?;
        // Being PyTorch's, it counts in its statistics, and goes into the pool of a CUDA graph.
        let mut scratch = x.new_vector(plan.scratch_bytes(), Scalar::U8)?;
        let scratch = scratch.buffer_mut();
        py.detach(|| plan.run(op, scratch)).or_raise()
    }

    /// Plans an op, without the GIL: a new plan on a GPU may compile for seconds.
    pub(crate) fn plan(&self, py: Python, op: &Op) -> PyResult<batchnorm::Plan> {
        py.detach(|| self.context.plan(op)).or_raise()
    }
}
