//! Synchronised batch norm over a collective that Python provides.

use std::cell::Cell;

use batchnorm::{BufferMut, Collective, DType, ExchangeError, Op, SyncGroup};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::arguments::Data;
use crate::error::OrRaise;
use crate::runner::Runner;
use crate::tensor::Output;

thread_local! {
    /// What this thread's collective has raised. The facade carries only its message.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// The outcome of a call that exchanges. An exception of the collective keeps its type.
fn or_reraise<T>(result: batchnorm::Result<T>) -> PyResult<T> {
    RAISED.take().map_or_else(|| result.or_raise(), Err)
}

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
            self.all_gather.call1(py, (own, &received)).map(|_| received.to_vec())
        });
        let received = received.map_err(|cause| {
            RAISED.set(Some(cause));
            "the collective raised an exception"
        })?;
        if received.len() != all.len() {
            return Err("the collective resized its output".into());
        }
        all.copy_from_slice(&received);
        Ok(())
    }
}

/// Either kind of group.
#[derive(FromPyObject)]
pub(crate) enum Ranks<'py> {
    Host(Bound<'py, Group>),
    Device(Bound<'py, DeviceGroup>),
}

/// Ranks that have agreed on a channel count, and exchange in host memory.
#[pyclass(frozen, module = "batchnorm._native")]
pub(crate) struct Group(SyncGroup<Callback>);

#[pymethods]
impl Group {
    /// Connects, in one exchange.
    #[new]
    fn new(all_gather: Py<PyAny>, ranks: usize, channels: usize) -> PyResult<Self> {
        or_reraise(SyncGroup::connect(Callback { ranks, all_gather }, channels)).map(Self)
    }

    /// Tells the other ranks that this one cannot make its call.
    fn abandon(&self) -> PyResult<()> {
        self.exchange(SyncGroup::abandon)
    }
}

impl Group {
    pub(crate) fn exchange<T>(
        &self,
        call: impl FnOnce(&SyncGroup<Callback>) -> batchnorm::Result<T>,
    ) -> PyResult<T> {
        or_reraise(call(&self.0))
    }

    /// Runs this rank's shard of a pass, without the GIL.
    pub(crate) fn run(&self, py: Python, runner: &Runner, op: Op) -> PyResult<()> {
        self.exchange(|group| py.detach(|| group.run_on(&runner.context, op)))
    }
}

/// Ranks that exchange tensors on their devices. The host never sees them, so it checks nothing.
#[pyclass(frozen, module = "batchnorm._native")]
pub(crate) struct DeviceGroup {
    all_gather: Py<PyAny>,
    pub(crate) ranks: usize,
}

#[pymethods]
impl DeviceGroup {
    #[new]
    fn new(all_gather: Py<PyAny>, ranks: usize) -> Self {
        Self { all_gather, ranks }
    }
}

impl DeviceGroup {
    /// Every rank's `R` for each channel of `x`, after `measure` has written this rank's.
    pub(crate) fn gather<'py, R>(
        &self,
        x: &Data<'py>,
        measure: impl FnOnce(BufferMut) -> PyResult<()>,
    ) -> PyResult<Output<'py>> {
        let len = x.layout.channels() * size_of::<R>() / size_of::<f64>();
        let mut own = x.tensor.new_vector(len, DType::F64)?;
        let all = x.tensor.new_vector(len.saturating_mul(self.ranks), DType::F64)?;
        measure(own.buffer_mut())?;
        self.all_gather.call1(own.object.py(), (&own.object, &all.object))?;
        Ok(all)
    }
}
