//! `batchnorm._native`: runs the facade on PyTorch's tensors, threads and streams. The Python
//! package beside it adds autograd, the modules and the conversions.

mod arguments;
mod backward;
mod context;
mod error;
mod forward;
mod place;
mod population;
mod runner;
mod sync;
mod tensor;
mod threads;

#[pyo3::pymodule]
mod _native {
    use batchnorm::{Activation, Derivative, SavedArray};
    use pyo3::prelude::*;
    use pyo3::types::IntoPyDict;

    #[pymodule_export]
    use crate::{
        context::Context,
        error::Opaque,
        population::Population,
        sync::{DeviceGroup, Group},
    };

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        let reads = |activation: Activation| match activation.derivative() {
            Derivative::One => None,
            Derivative::FromOutput => Some((activation.name(), "output")),
            Derivative::FromInput => Some((activation.name(), "input")),
        };
        let activations = Activation::ALL.into_iter().filter_map(reads);
        module.add("ACTIVATIONS", activations.into_py_dict(module.py())?)?;
        module.add("SAVED_ARRAYS", SavedArray::COUNT)?;
        crate::threads::load(module.py())
    }
}
