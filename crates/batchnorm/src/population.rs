//! Recalibration: the exact statistics of a whole data set, in place of a moving average.

use batchnorm_core::{Element, Estimator, Invalid, Layout, Moments, Op, Param, Result, Split};
use batchnorm_core::{View, try_zeros};

use crate::checks::{check_channels, finite};
use crate::{BatchNorm, Context, RunningStatistics, Tensor};

const SAME_CHANNELS: &str = "a batch must have as many as the population";

/// The moments of every value seen so far, in f64. Each value weighs the same, whatever its batch,
/// and the spread between batches counts.
///
/// ```
/// use batchnorm::{BatchNorm, Layout, Population, Preset};
///
/// let mut layer = BatchNorm::with_config(1, Preset::ONNX)?;
/// let mut population = Population::new(1)?;
/// for batch in [&[1f32][..], &[2., 3., 4.]] {
///     layer.observe(&mut population, batch, &Layout::channels_first(&[batch.len(), 1])?)?;
/// }
/// layer.recalibrate(&population)?;
/// let running = layer.running.unwrap();
/// assert_eq!((running.mean[0], running.variance[0]), (2.5, 1.25));
/// # Ok::<(), batchnorm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Population {
    moments: Vec<Moments>,
    batches: u64,
}

impl Population {
    /// One that has seen nothing. It fails if there is no memory for this many channels.
    pub fn new(channels: usize) -> Result<Self> {
        Ok(Self { moments: try_zeros(channels)?, batches: 0 })
    }

    /// Each channel's moments so far.
    pub fn moments(&self) -> &[Moments] {
        &self.moments
    }

    /// Takes in a batch by its moments, from [`Op::moments`] or [`Saved::moments`](crate::Saved::moments).
    pub fn add(&mut self, batch: &[Moments]) -> Result<()> {
        check_channels(SAME_CHANNELS, self.moments.len(), batch.len())?;
        self.moments.iter_mut().zip(batch).for_each(|(all, &batch)| *all = all.merge(batch));
        self.batches += u64::from(batch.iter().any(|batch| batch.count > 0.0));
        Ok(())
    }

    /// Runs a host [`Op::forward`] on the [global context](Context::global), and takes in the batch
    /// that it measures.
    pub fn run(&mut self, op: Op) -> Result<()> {
        self.run_on(Context::global()?, op)
    }

    /// [`Self::run`] on another context.
    pub fn run_on(&mut self, context: &Context, op: Op) -> Result<()> {
        let mut split = Split::<Moments>::new(op)?;
        check_channels(SAME_CHANNELS, self.moments.len(), split.own().len())?;
        context.run(split.first())?;
        let mut batch = try_zeros(self.moments.len())?;
        batch.copy_from_slice(split.own());
        context.run(split.second(&batch))?;
        split.finish();
        self.add(&batch)
    }

    /// The mean and variance of all the values. It fails if there are too few for the estimator, or
    /// if a channel's are not finite in `P`.
    pub fn statistics<P: Param>(&self, estimator: Estimator) -> Result<RunningStatistics<P>> {
        let (fewest, expected) = match estimator {
            Estimator::Biased => (1.0, "1 or more"),
            Estimator::Unbiased => (2.0, "2 or more for an unbiased variance"),
        };
        let estimate = |(channel, all): (usize, &Moments)| -> Result<(P, P)> {
            if all.count < fewest {
                let (name, actual) = ("the number of values", all.count);
                return Err(Invalid::ChannelValue { name, channel, expected, actual }.into());
            }
            let variance = estimator.variance(all);
            Ok((finite("the mean", channel, all.mean)?, finite("the variance", channel, variance)?))
        };
        let (mean, variance) =
            self.moments.iter().enumerate().map(estimate).collect::<Result<_>>()?;
        Ok(RunningStatistics { mean, variance, batches: self.batches })
    }

    pub(crate) fn with_moments(&self, moments: Vec<Moments>) -> Self {
        Self { moments, batches: self.batches }
    }
}

impl<P: Param> BatchNorm<P> {
    /// Adds `x` to the population. Returns the `y` of training, for the layers that follow, and
    /// leaves the running statistics alone.
    pub fn observe<T: Element<Param = P>>(
        &self,
        population: &mut Population,
        x: &[T],
        layout: &Layout,
    ) -> Result<Tensor<T>> {
        let x = View::new(x, layout)?;
        // SAFETY: it is the output of the op.
        unsafe { Tensor::written_by(layout, |y| population.run(self.complete(Op::forward(x, y)))) }
    }

    /// Replaces the running statistics with the population's [statistics](Population::statistics),
    /// by the layer's estimator. On an error the layer is unchanged.
    pub fn recalibrate(&mut self, population: &Population) -> Result<()> {
        let what = "the population must have as many as the layer";
        check_channels(what, self.required_running()?.mean.len(), population.moments.len())?;
        self.running = Some(population.statistics(self.estimator)?);
        Ok(())
    }
}
