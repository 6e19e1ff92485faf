//! What a contender is asked to time: calls, and where their buffers are.

use std::collections::{BTreeMap, HashMap};
use std::iter::repeat;

use anyhow::Result;
use batchnorm::{Arg, DType, SavedArray};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::row::{Pass, Row, Variation};

/// What every contender adds to the variance.
pub const EPSILON: f64 = 1e-5;

/// The bytes of a cache line, which every plain buffer is aligned to.
pub const LINE: usize = 64;
const PAGE: usize = 4096;

/// How much further into a page each buffer starts than the last. At equal offsets, a load is
/// mistaken for depending on an earlier store to another tensor. An odd number of lines visits
/// every offset, and this one keeps any six neighbours 512 bytes apart or more.
const STAGGER: usize = 11 * LINE;

/// Where glibc's large allocations start within a page.
const MALLOC_OFFSET: usize = 16;

/// On a GPU, calls go round copies of their buffers until they have moved this much: over twice any
/// L2 cache. The smallest rows stop at the most copies, and so stay in the cache.
const ROTATION_BYTES: usize = 256 << 20;
const MOST_COPIES: usize = 64;

/// The per-channel arrays of every layer. The given statistics are apart from the running ones, so
/// that no call changes the input of another.
pub(crate) const PER_CHANNEL: [Arg; 8] = [
    Arg::Scale,
    Arg::Shift,
    Arg::Mean,
    Arg::Variance,
    Arg::RunningMean,
    Arg::RunningVariance,
    Arg::DScale,
    Arg::DShift,
];

/// A sequence of calls whose whole time counts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The layers, each with buffers of its own. They share an element type.
    pub layers: Vec<Layer>,
    /// What runs once, untimed, before the steps: the forward pass of a backward row.
    pub setup: Vec<Step>,
    /// What is timed.
    pub steps: Vec<Step>,
    /// How many copies of the buffers take turns on a GPU.
    pub copies: usize,
    /// The bytes that it needs of each [`Pool`].
    #[serde(skip)]
    pub(crate) extent: [usize; 2],
}

/// One pass of one layer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step {
    /// An index into [`Job::layers`].
    pub layer: usize,
    /// The pass.
    pub pass: Pass,
}

/// A row with its buffers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// The shape, layout, type and epilogue.
    pub row: Row,
    /// Each buffer, under the name of its [`Arg`]. `saved` is room for contenders that want it.
    buffers: BTreeMap<String, Place>,
    /// For a call in place, the input that it overwrites and what that starts as a copy of.
    #[serde(skip)]
    pub(crate) original: Option<(Arg, Place)>,
}

/// A part of the [`Arena`](crate::arena::Arena).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pool {
    /// Random values that nothing overwrites.
    Inputs,
    /// Everything else.
    Outputs,
}

/// Where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub(crate) pool: Pool,
    pub(crate) offset: usize,
    /// Its size.
    pub bytes: usize,
}

impl Layer {
    /// The place of a tensor or per-channel array, if the layer has it.
    pub fn place(&self, arg: Arg) -> Option<Place> {
        self.buffers.get(&arg.to_string()).copied()
    }

    /// Where an input's values from before the call are.
    pub(crate) fn input(&self, arg: Arg) -> Option<Place> {
        self.original.filter(|&(input, _)| input == arg).map(|(_, place)| place).or(self.place(arg))
    }
}

impl Job {
    /// One call, again and again on the same buffers.
    pub fn row(row: &Row) -> Result<Self> {
        let step = |pass| Step { layer: 0, pass };
        let setup = row.pass.differentiates().into_iter().map(step).collect();
        Ok(Self { setup, steps: vec![step(row.pass)], ..Self::place(std::slice::from_ref(row))? })
    }

    /// Forward through the layers of these backward rows, then back.
    pub fn chain(rows: &[Row]) -> Result<Self> {
        let forward = (0..rows.len()).map(|layer| Step { layer, pass: Pass::Forward });
        let backward = (0..rows.len()).rev().map(|layer| Step { layer, pass: Pass::Backward });
        Ok(Self { steps: forward.chain(backward).collect(), ..Self::place(rows)? })
    }

    /// The element type of its tensors.
    pub fn dtype(&self) -> DType {
        self.layers[0].row.dtype
    }

    /// Its name: a row's, or one such as `chain resnet50 channels_last f32`.
    pub fn name(&self) -> String {
        let row = &self.layers[0].row;
        match self.steps.len() {
            1 => row.to_string(),
            _ => format!("chain {} {} {}", row.group, row.layout, row.dtype),
        }
    }

    fn place(rows: &[Row]) -> Result<Self> {
        let mut placer = Placer::default();
        let layers = rows.iter().map(|row| placer.layer(row)).try_collect()?;
        let traffic = rows.iter().map(Row::traffic).sum::<usize>();
        let copies = ROTATION_BYTES.div_ceil(traffic.max(1)).min(MOST_COPIES);
        Ok(Self { layers, setup: Vec::new(), steps: Vec::new(), copies, extent: placer.ends })
    }
}

/// Hands out places from the start of each pool.
#[derive(Default)]
struct Placer {
    ends: [usize; 2],
    placed: usize,
}

impl Placer {
    fn layer(&mut self, row: &Row) -> Result<Layer> {
        let mut buffers = HashMap::new();
        let passes = || row.pass.differentiates().into_iter().chain([row.pass]);
        let inputs = passes().flat_map(|pass| row.reads(pass)).unique().zip(repeat(Pool::Inputs));
        let outputs = passes().flat_map(|pass| row.writes(pass)).zip(repeat(Pool::Outputs));
        for (&arg, pool) in inputs.chain(outputs) {
            let staggered = self.placed * STAGGER % PAGE;
            let within_page = match row.variation {
                Some(Variation::VecAligned) => MALLOC_OFFSET,
                // An odd number of elements, and another for each tensor.
                Some(Variation::Unaligned) => staggered + (2 * self.placed + 1) * row.dtype.size(),
                _ => staggered,
            };
            let bytes = row.layout_of(arg)?.span() * row.dtype.size();
            let offset = self.ends[pool as usize].next_multiple_of(PAGE) + within_page;
            buffers.insert(arg, self.claim(Place { pool, offset, bytes }));
            self.placed += 1;
        }
        for (arg, arrays) in
            PER_CHANNEL.into_iter().zip(repeat(1)).chain([(Arg::Saved, SavedArray::COUNT)])
        {
            let (pool, bytes) = (Pool::Outputs, arrays * row.channels() * row.dtype.param().size());
            buffers
                .insert(arg, self.claim(Place { pool, offset: self.ends[pool as usize], bytes }));
        }
        let mut original = None;
        if row.variation == Some(Variation::InPlace) {
            let (input, output) =
                if row.pass.is_backward() { (Arg::Dy, Arg::Dx) } else { (Arg::X, Arg::Y) };
            original = buffers.insert(input, buffers[&output]).map(|place| (input, place));
        }
        let buffers = buffers.into_iter().map(|(arg, place)| (arg.to_string(), place)).collect();
        Ok(Layer { row: row.clone(), buffers, original })
    }

    fn claim(&mut self, place: Place) -> Place {
        self.ends[place.pool as usize] = (place.offset + place.bytes).next_multiple_of(LINE);
        place
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite;

    #[test]
    fn a_chain_has_buffers_of_its_own_that_are_aligned_and_staggered() {
        let job = Job::chain(&suite::chains(&suite::standard())[0]).unwrap();
        let places = job.layers.iter().flat_map(|layer| layer.buffers.values());
        let sorted = places.sorted_by_key(|place| (place.pool as usize, place.offset));
        for (first, next) in sorted.tuple_windows() {
            assert_eq!(next.offset % LINE, 0);
            assert!(first.pool != next.pool || first.offset + first.bytes <= next.offset);
        }
        for layer in &job.layers {
            let tensors = Arg::TENSORS.iter().filter_map(|&arg| layer.place(arg));
            assert!(tensors.map(|place| place.offset % PAGE).all_unique());
        }
    }
}
