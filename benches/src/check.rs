//! Whether a contender computes what a row asks for.

use anyhow::{Context, Result};
use batchnorm::Arg;
use batchnorm_testkit::{Audit, Tolerance};
use fastrand::Rng;
use itertools::chain;

use crate::arena::Arena;
use crate::contenders::Role;
use crate::contenders::ours::Ours;
use crate::job::{Layer, Place};
use crate::row::Row;

/// Loose enough for a peer that sums in f32 and rounds between its steps. A missing term, a wrong
/// layout or the wrong statistics are far outside it.
const PEER: Tolerance = Tolerance { f32: 0.02, f64: 1e-6, f16: 0.02, bf16: 0.02 };

/// A sample has about this many values. The reference takes tens of nanoseconds for each, so more
/// would make checking most of a run's time.
const SAMPLE_VALUES: usize = 200_000;

/// The reference holds a whole channel, at about 100 bytes a value. A sample leaves out longer ones.
const LONGEST_SAMPLED_CHANNEL: usize = 8 << 20;

/// A value with every bit set is a NaN in each type.
const POISON: u8 = u8::MAX;

/// Which channels are compared with the reference. All are checked for having been written.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Coverage {
    /// The last, and random others.
    Sample,
    /// Every one. It takes several times as long as the timing.
    All,
}

/// What a check found.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Right,
    /// Every value was written, but the channels are too long to compare.
    Written,
    Wrong(String),
}

impl Coverage {
    fn channels(self, row: &Row) -> Vec<usize> {
        let (last, values) = (row.channels() - 1, row.values_per_channel());
        match self {
            Self::All => (0..=last).collect(),
            Self::Sample if values > LONGEST_SAMPLED_CHANNEL => Vec::new(),
            Self::Sample => {
                let mut rng = Rng::with_seed(row.traffic() as u64);
                chain(rng.choose_multiple(0..last, SAMPLE_VALUES / values), [last]).collect()
            }
        }
    }

    /// Holds a layer's outputs, which were [poisoned](poison) before its call, to the accuracy
    /// contract, or a peer's to a loose bound.
    pub(crate) fn check(self, layer: &Layer, arena: &Arena, role: Role) -> Result<Verdict> {
        let row = &layer.row;
        let is_poisoned = |bytes: &[u8], size| match size {
            2 => bytemuck::cast_slice(bytes).contains(&u16::MAX),
            4 => bytemuck::cast_slice(bytes).contains(&u32::MAX),
            _ => bytemuck::cast_slice(bytes).contains(&u64::MAX),
        };
        for (arg, place) in outputs(layer) {
            if is_poisoned(arena.read(place), row.dtype_of(arg).size()) {
                return Ok(Verdict::Wrong(format!("some of {arg} was not written")));
            }
        }
        let channels = self.channels(row);
        if channels.is_empty() {
            return Ok(Verdict::Written);
        }

        let problem = Ours::problem(layer, arena.memory())?;
        let mut audit = Audit::new(&problem);
        let gate = row.pass.is_backward().then_some(&Arg::Y);
        let parameters = &[Arg::Scale, Arg::Shift, Arg::Mean, Arg::Variance];
        for &arg in chain!(row.reads(row.pass), gate, parameters) {
            let place = layer.input(arg).with_context(|| format!("the layer lacks {arg}"))?;
            audit = audit.input(arg, arena.read(place));
        }
        for (arg, place) in outputs(layer).filter(|(arg, _)| Some(arg) != gate) {
            audit = audit.output(arg, arena.read(place));
        }
        let tolerance = if role == Role::Ours { Tolerance::CONTRACT } else { PEER };
        Ok(match audit.check(channels, tolerance) {
            Ok(()) => Verdict::Right,
            Err(discrepancy) => Verdict::Wrong(discrepancy.to_string()),
        })
    }
}

/// Fills a layer's outputs with NaN, so that what another contender left there cannot pass. Load
/// the job afterwards: an output may also be an input.
pub(crate) fn poison(layer: &Layer, arena: &mut Arena) {
    outputs(layer).for_each(|(_, place)| arena.write(place).fill(POISON));
}

/// What the row's call writes, and the forward call before it.
fn outputs(layer: &Layer) -> impl Iterator<Item = (Arg, Place)> {
    let sums = layer.row.pass.is_backward().then_some([Arg::DScale, Arg::DShift]);
    let args = chain([Arg::Y, Arg::Dx, Arg::DResidual], sums.into_iter().flatten());
    args.filter_map(|arg| Some((arg, layer.place(arg)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contenders::Sequence;
    use crate::job::Job;
    use crate::row::Epilogue;
    use crate::suite;

    #[test]
    fn a_wrong_or_missing_value_in_any_output_is_noticed() {
        let rows = suite::standard().into_iter().filter(|row| row.shape == [16, 64]);
        for row in rows.map(|row| Row { epilogue: Epilogue::AddRelu, ..row }) {
            let job = Job::row(&row).unwrap();
            let (layer, mut arena) = (&job.layers[0], Arena::new([&job].into_iter()).unwrap());
            let verdict = |arena: &Arena, role| Coverage::Sample.check(layer, arena, role).unwrap();
            poison(layer, &mut arena);
            arena.load(&job);
            let unwritten = Verdict::Wrong("some of y was not written".into());
            assert_eq!(verdict(&arena, Role::Ours), unwritten, "{row}");
            Sequence::<Ours>::new(&job, arena.memory()).unwrap();
            assert_eq!(verdict(&arena, Role::Ours), Verdict::Right, "{row}");

            let is_gate = |arg| arg == Arg::Y && row.pass.is_backward();
            for (arg, place) in outputs(layer).filter(|&(arg, _)| !is_gate(arg)) {
                // The top byte of the last value, which this makes large.
                let old = std::mem::replace(&mut arena.write(place)[place.bytes - 1], 0x70u8);
                let Verdict::Wrong(fault) = verdict(&arena, Role::Peer) else {
                    panic!("{row}: {arg}")
                };
                assert!(fault.starts_with(&format!("{arg} of channel 63")), "{row}: {fault}");
                arena.write(place)[place.bytes - 1] = old;
            }
        }
    }
}
