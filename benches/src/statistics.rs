//! What synchronisation, masks and recalibration cost, each beside the plain call.

use std::io::Write;

use anyhow::Result;
use batchnorm::{
    Arg, BatchNorm, Collective, Element, ExchangeError, Layout, Op, Population, Saved,
};
use batchnorm::{SyncGroup, Tensor, View, ViewMut};
use batchnorm_core::with_element;
use batchnorm_testkit::{Audit, Tolerance, ordinary};
use itertools::Itertools;
use tabwriter::TabWriter;

use crate::row::{Epilogue, Pass, Row};
use crate::suite::CHAIN_GROUP;
use crate::timing::{Budget, geometric_mean};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Plain,
    /// On one rank, so that no network is timed.
    Synchronised,
    Lengths,
    Mask,
    /// Forward alone, beside the plain forward.
    Recalibrating,
}

const STEPS: [Way; 4] = [Way::Plain, Way::Synchronised, Way::Lengths, Way::Mask];
const FORWARDS: [Way; 2] = [Way::Plain, Way::Recalibrating];

/// Times the sequences of `rows` and the commonest layers of ResNet-50, and prints a table.
pub fn run(mut rows: Vec<Row>, budget: Budget, rounds: usize) -> Result<()> {
    rows.retain(|row| row.group == "sequence" || row.group == CHAIN_GROUP && row.count >= 5);
    rows.retain(|row| row.pass == Pass::Backward);
    anyhow::ensure!(!rows.is_empty(), "no backward row of a sequence or a common layer is left");
    let (mut out, mut all) = (TabWriter::new(std::io::stdout()), Vec::new());
    writeln!(
        out,
        "Forward and backward together, over the plain time. Recalibrating: forward alone."
    )?;
    writeln!(out, "\nRow\tplain µs\tsynchronised\tlengths\tmask\trecalibrating")?;
    let cells = |ratios: [f64; 4]| ratios.iter().map(|ratio| format!("{ratio:.2}×")).join("\t");
    for row in &rows {
        let (plain_us, ratios) =
            with_element!(row.dtype, T => Layer::<T>::new(row)?.time(budget, rounds)?);
        writeln!(out, "{row}\t{plain_us:.0}\t{}", cells(ratios))?;
        all.push(ratios);
    }
    let column = |index: usize| all.iter().map(move |ratios| ratios[index]);
    let means = std::array::from_fn(|index| geometric_mean(column(index)).unwrap_or(f64::NAN));
    writeln!(out, "Geometric mean\t\t{}", cells(means))?;
    writeln!(
        out,
        "Worst\t\t{}",
        cells(std::array::from_fn(|index| column(index).fold(0.0, f64::max)))
    )?;
    Ok(out.flush()?)
}

/// A group of one rank.
#[derive(Debug)]
pub struct Alone;

impl Collective for Alone {
    fn ranks(&self) -> usize {
        1
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        all.copy_from_slice(own);
        Ok(())
    }
}

/// A layer with all its buffers.
struct Layer<T: Element> {
    layer: BatchNorm<T::Param>,
    layout: Layout,
    x: Vec<T>,
    dy: Vec<T>,
    y: Tensor<T>,
    dx: Tensor<T>,
    /// The residual and its gradient.
    residual: Option<(Vec<T>, Tensor<T>)>,
    dparameters: [Vec<T::Param>; 2],
    saved: Saved,
    lengths: Vec<u64>,
    mask: Vec<bool>,
    group: SyncGroup<Alone>,
    population: Population,
}

impl<T: Element> Layer<T> {
    fn new(row: &Row) -> Result<Self> {
        let (layout, channels) = (row.layout_of(Arg::X)?, row.channels());
        let mut layer = BatchNorm::new(channels)?;
        layer.activation = row.epilogue.activation();
        // Each sample fills from half to all of the last axis. The mask marks the same padding.
        let (samples, limit) = (row.shape[0], row.shape[row.shape.len() - 1]);
        let mut random = fastrand::Rng::with_seed(1);
        let lengths = (0..samples).map(|_| random.usize(limit.div_ceil(2)..=limit)).collect_vec();
        let per_sample = row.values_per_channel() / samples;
        let is_valid = |index: usize| index % limit < lengths[index / per_sample];
        let (input, output) = (|arg| ordinary(arg, &layout, 1), Tensor::zeros_like(&layout)?);
        let has_residual = row.epilogue == Epilogue::AddRelu;
        Ok(Self {
            layer,
            layout,
            x: input(Arg::X),
            dy: input(Arg::Dy),
            residual: has_residual.then(|| (input(Arg::Residual), output.clone())),
            y: output.clone(),
            dx: output,
            dparameters: [(); 2].map(|()| vec![T::Param::default(); channels]),
            saved: Saved::new(),
            mask: (0..row.values_per_channel()).map(is_valid).collect(),
            lengths: lengths.iter().map(|&length| length as u64).collect(),
            group: SyncGroup::connect(Alone, channels)?,
            population: Population::new(channels)?,
        })
    }

    /// The time of a plain step, and each other way's over its plain one.
    fn time(&mut self, budget: Budget, rounds: usize) -> Result<(f64, [f64; 4])> {
        for way in STEPS.into_iter().chain([Way::Recalibrating]) {
            self.y.fill(T::default());
            self.forward(way)?;
            self.check_y(way)?;
        }
        let step =
            |index: usize| self.forward(STEPS[index]).and_then(|()| self.backward(STEPS[index]));
        let [plain, synchronised, lengths, mask] = budget.in_turns(rounds, step)?;
        let [forward, recalibrating] =
            budget.in_turns(rounds, |index| self.forward(FORWARDS[index]))?;
        Ok((plain, [synchronised / plain, lengths / plain, mask / plain, recalibrating / forward]))
    }

    fn forward(&mut self, way: Way) -> Result<()> {
        let residual =
            self.residual.as_ref().map(|it| View::new(&it.0, &self.layout)).transpose()?;
        let op = self.layer.train_op(View::new(&self.x, &self.layout)?, self.y.view_mut());
        let op = op.save(&mut self.saved).with(residual, Op::residual);
        Ok(match way {
            Way::Plain => batchnorm::run(op),
            Way::Synchronised => self.group.run(op),
            Way::Lengths => batchnorm::run(op.lengths(&self.lengths)),
            Way::Mask => batchnorm::run(op.mask(&self.mask)),
            Way::Recalibrating => self.population.run(op),
        }?)
    }

    fn backward(&mut self, way: Way) -> Result<()> {
        let (x, dy) = (View::new(&self.x, &self.layout)?, View::new(&self.dy, &self.layout)?);
        let [dscale, dshift] = &mut self.dparameters;
        let op = self.layer.backward_op(x, dy, &self.saved).output(self.y.view());
        let op = op.with(self.residual.as_mut().map(|it| it.1.view_mut()), Op::dresidual);
        let op = op.dx(self.dx.view_mut()).dscale(dscale).dshift(dshift);
        Ok(match way {
            Way::Synchronised => self.group.run(op),
            Way::Lengths => batchnorm::run(op.lengths(&self.lengths)),
            Way::Mask => batchnorm::run(op.mask(&self.mask)),
            Way::Plain | Way::Recalibrating => batchnorm::run(op),
        }?)
    }

    /// Holds the valid values of the first channel to the reference.
    fn check_y(&self, way: Way) -> Result<()> {
        let mut dims = self.layout.dims().to_vec();
        dims[1] = 1;
        let indices = dims.iter().map(|&dim| 0..dim).multi_cartesian_product().zip(&self.mask);
        let indices =
            indices.filter(|&(_, &valid)| valid || !matches!(way, Way::Lengths | Way::Mask));
        let offsets = indices.filter_map(|(index, _)| self.layout.offset(&index)).collect_vec();
        let column = |tensor: &[T]| offsets.iter().map(|&offset| tensor[offset]).collect_vec();
        let (x, y) = (column(&self.x), column(&self.y));
        let residual =
            self.residual.as_ref().map_or(vec![T::default(); x.len()], |it| column(&it.0));

        let (layout, mut unused) = (Layout::channels_first(&[x.len(), 1])?, y.clone());
        let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut unused, &layout)?);
        let problem = op
            .residual(View::new(&residual, &layout)?)
            .activation(self.layer.activation)
            .problem()?;
        let audit = Audit::new(&problem).input(Arg::X, &x).input(Arg::Residual, &residual);
        Ok(audit.output(Arg::Y, &y).check([0], Tolerance::CONTRACT)?)
    }
}
