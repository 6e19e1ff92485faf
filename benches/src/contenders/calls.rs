//! What a contender that is written in Rust implements.

use anyhow::Result;
use itertools::Itertools;

use crate::job::{Arena, Buffers, Job};
use crate::rows::Pass;
use crate::timing::Turn;

/// Sets a job up, or declines it with `None`.
pub(crate) type Prepare = fn(&Job, Arena) -> Result<Option<Box<dyn Prepared>>>;

/// A job that is ready to run, in one way or several. The fastest counts.
pub(crate) trait Prepared {
    fn ways(&self) -> usize {
        1
    }

    /// Runs the whole job once, and leaves its outputs in the arena. Says in a few words what ran.
    fn once(&mut self, way: usize) -> Result<String>;

    /// Afterwards, gives the seconds of each burst of the job's timed calls.
    fn time(&mut self, way: usize, turn: Turn) -> Result<Vec<f64>>;
}

/// The calls of one layer, for a contender that is timed by the host's clock.
pub(super) trait Calls: Sized + 'static {
    /// Takes the layer's buffers, or declines it with `None`.
    fn new(buffers: Buffers) -> Result<Option<Self>>;

    /// Runs one pass to its end. A backward pass comes after its forward pass.
    fn run(&mut self, pass: Pass) -> Result<()>;

    /// What runs that pass, in a few words.
    fn implementation(&mut self, _: Pass) -> Result<String> {
        Ok(String::new())
    }

    /// Copies the outputs that the contender allocated itself to the layer's buffers.
    fn publish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The [`Prepare`] of such a contender.
pub(super) fn prepare<C: Calls>(job: &Job, arena: Arena) -> Result<Option<Box<dyn Prepared>>> {
    // SAFETY: the processes take turns, each has one job at a time, and its layers are apart.
    let layers = job.layers.iter().map(|layer| C::new(unsafe { arena.bind(layer) }?));
    let layers: Option<_> = layers.try_collect()?;
    Ok(layers.map(|layers| Box::new(Sequence::<C> { layers, job: job.clone() }) as _))
}

struct Sequence<C> {
    layers: Vec<C>,
    job: Job,
}

impl<C: Calls> Prepared for Sequence<C> {
    fn once(&mut self, _: usize) -> Result<String> {
        let Self { layers, job } = self;
        job.calls().try_for_each(|(layer, pass)| layers[layer].run(pass))?;
        layers.iter_mut().try_for_each(C::publish)?;
        let names = job.timed.iter().map(|&(layer, pass)| layers[layer].implementation(pass));
        names.process_results(|names| names.unique().join(", "))
    }

    fn time(&mut self, _: usize, turn: Turn) -> Result<Vec<f64>> {
        let Self { layers, job } = self;
        turn.time(|| job.timed.iter().try_for_each(|&(layer, pass)| layers[layer].run(pass)))
    }
}
