//! The statistics of a whole data set.

use batchnorm::{Estimator, Moments, Op};
use pyo3::prelude::*;

use crate::arguments::{Data, borrow_mask};
use crate::context::Context;
use crate::error::OrRaise;
use crate::sync::Group;
use crate::tensor::{Object, Tensor};

/// The moments of every value that a layer has seen.
#[pyclass(module = "batchnorm._native")]
pub(crate) struct Population(batchnorm::Population);

#[pymethods]
impl Population {
    #[new]
    fn new(channels: usize) -> PyResult<Self> {
        batchnorm::Population::new(channels).map(Self).or_raise()
    }

    /// Takes in a batch.
    fn add(&mut self, context: &Context, input: Object, mask: Option<Object>) -> PyResult<()> {
        let x = Data::borrow(&input, "input")?;
        let mask = mask.as_ref().map(borrow_mask).transpose()?;
        let mut batch = vec![Moments::default(); self.0.moments().len()];
        let op =
            Op::moments(x.view()?, &mut batch).with(mask.as_ref().map(Tensor::buffer), Op::mask);
        context.0.run(op, &x.tensor)?;
        self.0.add(&batch).or_raise()
    }

    /// Takes in the other ranks' values.
    fn join(&mut self, group: &Group) -> PyResult<()> {
        group.exchange(|ranks| ranks.join(&self.0)).map(|all| self.0 = all)
    }

    /// The means, the unbiased variances and the number of batches; `None` if it has seen nothing.
    #[expect(clippy::type_complexity, reason = "Python takes it as a tuple")]
    fn statistics(&self) -> PyResult<Option<(Vec<f64>, Vec<f64>, u64)>> {
        if self.0.moments().iter().all(|channel| channel.count == 0.0) {
            return Ok(None);
        }
        let all = self.0.statistics(Estimator::Unbiased).or_raise()?;
        Ok(Some((all.mean, all.variance, all.batches)))
    }
}
