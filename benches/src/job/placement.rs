//! A job's calls, and where their buffers are.

use std::collections::BTreeMap;
use std::iter::once;
use std::ops::Range;

use anyhow::Result;
use batchnorm::SavedArray;
use batchnorm_core::Arg;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::rows::{Pass, Row, Variation};

/// What every contender adds to the variance.
pub(crate) const EPSILON: f64 = 1e-5;

/// The bytes of a cache line, which every plain buffer is aligned to.
pub(crate) const LINE: usize = 64;
const PAGE: usize = 4096;

/// How much further into a page each tensor starts than the last. At equal offsets, a load is
/// mistaken for depending on an earlier store to another tensor. An odd number of lines visits
/// every offset, and this one keeps any six neighbours 512 bytes apart or more.
const STAGGER: usize = 11 * LINE;

/// Where glibc's large allocations start within a page.
const MALLOC_OFFSET: usize = 16;

/// On a GPU, calls go round copies of their buffers until they have moved this much: over twice any
/// L2 cache. The smallest rows stop at the most copies, and so stay in the cache.
const ROTATION_BYTES: usize = 256 << 20;
const MOST_COPIES: usize = 16;

/// A sequence of passes whose whole time counts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    /// A row's, or one such as `chain resnet50 channels_last f32`.
    pub(crate) name: String,
    /// Each has buffers of its own.
    pub(crate) layers: Vec<Layer>,
    /// The index of a layer and its pass, for each call that runs once before the timed ones.
    pub(crate) setup: Vec<(usize, Pass)>,
    pub(crate) timed: Vec<(usize, Pass)>,
    pub(crate) on_gpu: Option<Replica>,
}

/// A row with the bytes of each of its buffers, under the name of its [`Arg`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layer {
    pub(crate) row: Row,
    pub(super) places: BTreeMap<String, Range<usize>>,
    /// Where the next layer can start.
    pub(crate) end: usize,
}

/// A row in a GPU's memory. The job's layer has only a few of its samples, which the GPU repeats.
/// That leaves the statistics as they are, so each output must repeat too: the GPU checks that it
/// does, and the host checks those few samples.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Replica {
    pub(crate) layer: Layer,
    /// A power of two, by which the gradients of the parameters can be divided exactly.
    pub(crate) repeats: usize,
    /// How many copies of the layer follow each other. One timed call goes through them all.
    pub(crate) copies: usize,
}

impl Job {
    /// One call, again and again on the same buffers.
    pub(crate) fn row(row: &Row) -> Result<Self> {
        let calls = row.passes().map(|pass| (0, pass));
        let (timed, setup) = calls.partition(|&(_, pass)| row.with_forward || pass == row.pass);
        let layers = vec![Layer::new(row, 0, STAGGER)?];
        Ok(Self { name: row.to_string(), layers, setup, timed, on_gpu: None })
    }

    /// The same on a GPU.
    pub(crate) fn on_gpu(row: &Row) -> Result<Self> {
        let (mut few, mut repeats) = (row.clone(), 1);
        let can_repeat = row.layout_of(Arg::X)?.is_dense() && !row.is_masked();
        while can_repeat && few.shape[0].is_multiple_of(2) && few.values_per_channel() >= 1024 {
            (few.shape[0], repeats) = (few.shape[0] / 2, repeats * 2);
        }
        let copies = ROTATION_BYTES.div_ceil(row.traffic()).min(MOST_COPIES);
        let on_gpu = Some(Replica { layer: Layer::new(row, 0, 0)?, repeats, copies });
        Ok(Self { name: row.to_string(), on_gpu, ..Self::row(&few)? })
    }

    /// Forward through the layers of these backward rows, then back.
    pub(crate) fn chain(rows: &[Row]) -> Result<Self> {
        let mut layers = Vec::<Layer>::new();
        for row in rows {
            layers.push(Layer::new(row, layers.last().map_or(0, |last| last.end), STAGGER)?);
        }
        let each = |pass| (0..rows.len()).map(move |layer| (layer, pass));
        let timed = each(Pass::Forward).chain(each(Pass::Backward).rev()).collect();
        let name = format!("chain {} {} {}", rows[0].group, rows[0].layout, rows[0].dtype);
        Ok(Self { name, layers, setup: Vec::new(), timed, on_gpu: None })
    }

    /// The setup, then the timed calls.
    pub(crate) fn calls(&self) -> impl Iterator<Item = (usize, Pass)> {
        self.setup.iter().chain(&self.timed).copied()
    }
}

impl Layer {
    fn new(row: &Row, mut end: usize, stagger: usize) -> Result<Self> {
        use Arg::*;
        let mut places = BTreeMap::new();
        let mut claim = |arg: Arg, len: usize, boundary: usize, offset: usize| {
            let start = end.next_multiple_of(boundary) + offset;
            end = start + len * row.scalar_of(arg).size();
            places.insert(arg.to_string(), start..end);
        };
        let tensors = row.passes().flat_map(|pass| chain(row.reads(pass), row.writes(pass)));
        for (index, &arg) in tensors.unique().enumerate() {
            let offset = match row.variation {
                Some(Variation::VecAligned) => MALLOC_OFFSET,
                // An odd number of elements, and another for each tensor.
                Some(Variation::Unaligned) => index * stagger + (2 * index + 1) * row.dtype.size(),
                _ => index * stagger,
            };
            claim(arg, row.layout_of(arg)?.span(), PAGE, offset);
        }
        // The given statistics are apart from the running ones, so that no call changes the input
        // of another. The last two are room for the contenders that want it.
        let arrays = [Scale, Shift, Mean, Variance, RunningMean, RunningVariance, DScale, DShift];
        let masks = [(Mask, row.values_per_channel()), (Lengths, row.shape[0])];
        for (arg, len) in chain!(
            arrays.map(|arg| (arg, row.channels())),
            masks.into_iter().filter(|_| row.is_masked()),
            once((Saved, SavedArray::COUNT * row.channels())),
            once((Batches, 1)),
        ) {
            claim(arg, len, LINE, 0);
        }
        Ok(Self { row: row.clone(), places, end: end.next_multiple_of(PAGE) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rows::suite::{self, Sizes};

    #[test]
    fn a_chain_has_buffers_of_its_own_that_are_aligned_and_staggered() {
        let job = Job::chain(&suite::chains(&suite::read(None, Sizes::Cpu).unwrap())[0]).unwrap();
        let places = job.layers.iter().flat_map(|layer| layer.places.values());
        for (first, next) in places.sorted_by_key(|place| place.start).tuple_windows() {
            assert!(next.start % LINE == 0 && first.end <= next.start);
        }
        for layer in &job.layers {
            let tensors = Arg::TENSORS.iter().filter_map(|arg| layer.places.get(&arg.to_string()));
            assert!(tensors.map(|place| place.start % PAGE).all_unique());
        }
    }
}
