//! Synchronised batch norm over a collective that Python provides.

use batchnorm::{Collective, ExchangeError, SyncGroup};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error::OrRaise;

/// Calls `all_gather(own, all)` on two bytearrays.
pub(crate) struct Callback {
    ranks: usize,
    all_gather: Py<PyAny>,
}

impl Collective for Callback {
    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        let all = bytemuck::cast_slice_mut::<_, u8>(all);
        let received = Python::attach(|py| {
            let received = PyByteArray::new(py, all);
            let own = PyByteArray::new(py, bytemuck::cast_slice(own));
            match self.all_gather.call1(py, (own, &received)) {
                Ok(_) => Ok(received.to_vec()),
                Err(cause) => Err(cause.to_string()),
            }
        })?;
        if received.len() != all.len() {
            return Err("the collective resized its output".into());
        }
        all.copy_from_slice(&received);
        Ok(())
    }
}

/// Ranks that have agreed on a channel count.
#[pyclass(frozen, module = "batchnorm._native")]
pub(crate) struct Group(pub(crate) SyncGroup<Callback>);

#[pymethods]
impl Group {
    /// Connects, in one exchange.
    #[new]
    fn new(all_gather: Py<PyAny>, ranks: usize, channels: usize) -> PyResult<Self> {
        SyncGroup::connect(Callback { ranks, all_gather }, channels).map(Self).or_raise()
    }

    /// Tells the other ranks that this one cannot make its call.
    fn abandon(&self) -> PyResult<()> {
        self.0.abandon().or_raise()
    }
}
