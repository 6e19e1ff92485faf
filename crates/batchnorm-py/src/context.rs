//! The passes, as Python calls them.

use std::ptr::NonNull;

use batchnorm::{Buffer, BufferMut, DType, Device, Layout, Native, Op, View, ViewMut};
use pyo3::prelude::*;

use crate::arguments::{Inputs, Options, Spare};
use crate::backward::{Backward, Kept};
use crate::error::OrRaise;
use crate::forward::{Forward, Record};
use crate::runner::Runner;
use crate::tensor::{Object, Output};
use crate::threads::TorchThreads;

/// The backends and their plans, on PyTorch's threads and streams.
#[pyclass(frozen, module = "batchnorm._native")]
pub(crate) struct Context(pub(crate) Runner);

#[pymethods]
impl Context {
    /// Uses the named backend alone, or else the default ones.
    #[new]
    fn new(backend: Option<String>, current_stream: Option<Py<PyAny>>) -> PyResult<Self> {
        let native = Native::from_env().or_raise()?.with_executor(TorchThreads);
        let builder = batchnorm::Context::builder().backend(native);
        let context = backend.into_iter().fold(builder, |it, name| it.only(name)).build();
        Ok(Self(Runner { context: context.or_raise()?, current_stream }))
    }

    /// Returns the output, and keeps nothing for backward.
    #[pyo3(signature = (inputs, options, spare = Spare::default()))]
    fn forward<'py>(
        &self,
        inputs: Inputs<'py>,
        options: Options<'py>,
        spare: Spare,
    ) -> PyResult<Object<'py>> {
        let mut forward = Forward::new(&inputs, &options, spare)?;
        forward.run(&self.0)?;
        forward.finish()
    }

    /// Returns the output, and the statistics, workspace and record that backward takes.
    #[expect(clippy::type_complexity, reason = "Python takes it as a tuple")]
    fn forward_saving<'py>(
        &self,
        inputs: Inputs<'py>,
        options: Options<'py>,
        with_workspace: bool,
    ) -> PyResult<(Object<'py>, Option<Object<'py>>, Option<Object<'py>>, Option<Record>)> {
        let mut forward = Forward::new(&inputs, &options, Spare::default())?;
        let saved = match &options.group {
            Some(ranks) => forward.run_synchronized(&self.0, ranks)?,
            None if options.training => forward.run_saving(&self.0, with_workspace)?,
            None => {
                return forward
                    .run(&self.0)
                    .and_then(|()| Ok((forward.finish()?, None, None, None)));
            }
        };
        let (statistics, workspace) = (saved.statistics, saved.workspace);
        let [statistics, workspace] = [statistics, workspace].map(|it| it.map(Output::into_object));
        Ok((forward.finish()?, statistics, workspace, Some(saved.record)))
    }

    /// Returns the gradient of each of the inputs that is `wanted`.
    #[pyo3(signature = (dy, inputs, options, kept, wanted, spare = Spare::default()))]
    fn backward<'py>(
        &self,
        dy: Object<'py>,
        inputs: Inputs<'py>,
        options: Options<'py>,
        kept: Kept<'py>,
        wanted: [bool; 4],
        spare: Spare,
    ) -> PyResult<[Option<Object<'py>>; 4]> {
        let backward = Backward::new(&dy, &inputs, &options, kept)?;
        let gradients = backward.run(&self.0, options.group.as_ref(), wanted, spare)?;
        Ok(gradients.map(|it| it.map(Output::into_object)))
    }

    /// The name of the backend that runs this forward call.
    fn backend<'py>(&self, inputs: Inputs<'py>, options: Options<'py>) -> PyResult<&'static str> {
        let mut forward = Forward::new(&inputs, &options, Spare::default())?;
        Ok(self.0.plan(inputs.0.py(), &forward.op()?.0)?.backend())
    }

    /// Why no backend can run on this GPU, if none can.
    fn refusal_of_gpu(&self, py: Python, ordinal: usize) -> PyResult<Option<String>> {
        let (layout, device) = (Layout::channels_first(&[0, 1]).or_raise()?, Device::Cuda(ordinal));
        let nowhere = NonNull::<u64>::dangling().as_ptr().cast::<u8>();
        // SAFETY: both are empty.
        let (x, y) = unsafe {
            let x = Buffer::from_raw_parts(nowhere, 0, DType::F32, device);
            (x, BufferMut::from_raw_parts(nowhere, 0, DType::F32, device))
        };
        let op =
            Op::forward(View::new(x, &layout).or_raise()?, ViewMut::new(y, &layout).or_raise()?);
        Ok(py.detach(|| self.0.context.plan(&op)).err().map(|cause| cause.to_string()))
    }
}
