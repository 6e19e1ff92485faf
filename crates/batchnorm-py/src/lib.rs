//! `batchnorm._native`: runs the facade on PyTorch's tensors and threads. The Python package beside
//! it adds autograd, the modules and the conversions.

mod arguments;
mod context;
mod error;
mod libtorch;
mod population;
mod sync;
mod tensor;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{context::Context, error::Opaque, population::Population, sync::Group};

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::libtorch::load(module.py())
    }
}
