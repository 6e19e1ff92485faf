//! An inference layer as plain arithmetic, and merged into the weights before it.

use batchnorm_core::inverse_deviation;
use batchnorm_core::{Activation, Element, Invalid, Layout, Param, Result, ViewMut};

use crate::BatchNorm;
use crate::checks::{check_channels, finite};

/// An inference layer as `y = activation(scale × x + shift)`.
///
/// This form loses digits where a mean is far larger than its deviation. [`BatchNorm::infer`]
/// subtracts the mean first, and does not.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Affine<P> {
    /// The factor of each channel.
    pub scale: Vec<P>,
    /// The offset of each channel.
    pub shift: Vec<P>,
    /// The layer's activation.
    pub activation: Activation,
}

/// Where row-major weights have their output channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightOrder {
    /// `[out, in / groups, …]`: a convolution with any groups, or PyTorch's linear layer.
    OutputsFirst,
    /// `[…, in / groups, out]`: a Keras convolution, or a Keras or Paddle linear layer.
    OutputsLast,
    /// `[in, out / groups, …]`: a transposed convolution.
    Transposed {
        /// Its number of groups.
        groups: usize,
    },
}

/// The convolution or linear layer that comes before a batch norm.
#[derive(Debug)]
pub struct Weights<'a, T> {
    /// Its weights, which folding scales in place.
    pub values: &'a mut [T],
    /// Their shape.
    pub dims: &'a [usize],
    /// What the axes of that shape mean.
    pub order: WeightOrder,
    /// Its bias, if it has one.
    pub bias: Option<&'a [T]>,
}

/// What a convolution or linear layer needs besides its folded weights.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "the folded weights are right only with this bias"]
#[non_exhaustive]
pub struct Folded<T> {
    /// The bias that replaces its own.
    pub bias: Vec<T>,
    /// The batch norm's activation, which must still follow it.
    pub activation: Activation,
}

/// One channel of inference, in f64.
struct Line {
    factor: f64,
    mean: f64,
    shift: f64,
}

impl Line {
    fn at(&self, x: f64) -> f64 {
        (x - self.mean) * self.factor + self.shift
    }
}

impl<P: Param> BatchNorm<P> {
    /// The scale and shift that inference comes down to. The layer must have running statistics.
    ///
    /// ```
    /// let mut layer = batchnorm::BatchNorm::<f32>::new(1)?;
    /// let running = layer.running.as_mut().unwrap();
    /// (running.mean[0], running.variance[0], layer.epsilon) = (6., 4., 0.);
    /// let affine = layer.affine()?;
    /// assert_eq!((affine.scale[0], affine.shift[0]), (0.5, -3.));
    /// # Ok::<(), batchnorm::Error>(())
    /// ```
    pub fn affine(&self) -> Result<Affine<P>> {
        let round = |(channel, line): (usize, &Line)| -> Result<(P, P)> {
            let scale = finite("the folded scale", channel, line.factor)?;
            Ok((scale, finite("the folded shift", channel, line.at(0.0))?))
        };
        let (scale, shift) = self.lines()?.iter().enumerate().map(round).collect::<Result<_>>()?;
        Ok(Affine { scale, shift, activation: self.activation })
    }

    /// Merges inference into the layer before it, so that the batch norm can be left out. Each value
    /// is computed in f64 and rounded once. If one is not finite in `T`, or on any other error, the
    /// weights are unchanged.
    ///
    /// ```
    /// use batchnorm::{BatchNorm, WeightOrder, Weights};
    ///
    /// let mut layer = BatchNorm::<f32>::new(2)?;
    /// (layer.scale, layer.epsilon) = (Some(vec![2., 10.]), 0.);
    /// let (mut values, order) = ([1f32, 2., 3., 4.], WeightOrder::OutputsFirst);
    /// let linear = Weights { values: &mut values, dims: &[2, 2], order, bias: Some(&[1., 1.]) };
    /// assert_eq!(layer.fold_into(linear)?.bias, [2., 10.]);
    /// assert_eq!(values, [2., 4., 30., 40.]);
    /// # Ok::<(), batchnorm::Error>(())
    /// ```
    pub fn fold_into<T: Element>(&self, weights: Weights<T>) -> Result<Folded<T>> {
        let lines = self.lines()?;
        let runs = Runs::of(&weights)?;
        let what =
            "the weights must have an output for each of the layer's, so check their `WeightOrder`";
        check_channels(what, lines.len(), runs.groups * runs.channels_per_group)?;
        if let Some(bias) = weights.bias.filter(|bias| bias.len() != lines.len()) {
            let (expected, actual) = (lines.len(), bias.len());
            return Err(Invalid::Count { name: "the bias", expected, actual }.into());
        }
        let bias = |(channel, line): (usize, &Line)| {
            let old = weights.bias.map_or(0.0, |bias| bias[channel].to_f64());
            finite("the folded bias", channel, line.at(old))
        };
        let bias = lines.iter().enumerate().map(bias).collect::<Result<_>>()?;

        // The first sweep only checks, so that an error changes nothing and needs no copy.
        for writes in [false, true] {
            for (run, values) in weights.values.chunks_mut(runs.len.max(1)).enumerate() {
                let channel = runs.channel(run);
                for value in values {
                    let scaled = value.to_f64() * lines[channel].factor;
                    let folded = finite("a folded weight", channel, scaled)?;
                    *value = if writes { folded } else { *value };
                }
            }
        }
        Ok(Folded { bias, activation: self.activation })
    }

    fn lines(&self) -> Result<Vec<Line>> {
        let running = self.required_running()?;
        self.check_state()?;
        // The options are checked as those of a call, on an empty batch.
        let empty = Layout::channels_first(&[0, running.mean.len()])?;
        self.infer_in_place_op(ViewMut::new(&mut Vec::<P>::new(), &empty)?)?.problem()?;
        let or = |values: &Option<Vec<P>>, channel: usize, default| {
            values.as_ref().map_or(default, |values| values[channel].to_f64())
        };
        let line = |(channel, (mean, variance)): (usize, (&P, &P))| Line {
            factor: or(&self.scale, channel, 1.0)
                * inverse_deviation(variance.to_f64(), self.epsilon),
            mean: mean.to_f64(),
            shift: or(&self.shift, channel, 0.0),
        };
        Ok(running.mean.iter().zip(&running.variance).enumerate().map(line).collect())
    }
}

/// Weights as `groups × rows_per_group × channels_per_group` runs of `len` values, each of one channel.
struct Runs {
    groups: usize,
    rows_per_group: usize,
    channels_per_group: usize,
    len: usize,
}

impl Runs {
    fn of<T>(weights: &Weights<T>) -> Result<Self> {
        let dims = weights.dims;
        // A layout checks the rank, and that no product of dimensions overflows.
        let (expected, actual) = (Layout::contiguous(dims, 0)?.len(), weights.values.len());
        if expected != actual {
            return Err(Invalid::Count { name: "the weights", expected, actual }.into());
        }
        let (axis, groups) = match weights.order {
            WeightOrder::OutputsFirst => (0, 1),
            WeightOrder::OutputsLast => (dims.len() - 1, 1),
            WeightOrder::Transposed { groups } => (1, groups),
        };
        let rows: usize = dims[..axis].iter().product();
        if !(1..=rows.max(1)).contains(&groups) || !rows.is_multiple_of(groups) {
            let (expected, actual) = ("a divisor of the input channels", groups as f64);
            return Err(Invalid::Value { name: "groups", expected, actual }.into());
        }
        let len = dims[axis + 1..].iter().product();
        Ok(Self { groups, rows_per_group: rows / groups, channels_per_group: dims[axis], len })
    }

    fn channel(&self, run: usize) -> usize {
        let group = run / self.channels_per_group / self.rows_per_group;
        group * self.channels_per_group + run % self.channels_per_group
    }
}
