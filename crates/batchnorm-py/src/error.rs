//! The exceptions.

use std::fmt::Display;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

pyo3::import_exception!(batchnorm, Error);
pyo3::import_exception!(batchnorm, Unsupported);

pyo3::create_exception!(
    batchnorm._native,
    Opaque,
    PyRuntimeError,
    "A tensor is not a plain array that batchnorm can read, though PyTorch's own operator may."
);

/// A `batchnorm.Error`.
pub(crate) fn error(message: impl Display) -> PyErr {
    Error::new_err(message.to_string())
}

/// Turns the facade's errors into exceptions.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for batchnorm::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|cause| match cause {
            batchnorm::Error::OutOfMemory { .. } => PyMemoryError::new_err(cause.to_string()),
            batchnorm::Error::Unsupported(_) => Unsupported::new_err(cause.to_string()),
            _ => error(cause),
        })
    }
}
