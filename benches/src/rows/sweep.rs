//! Random irregular problems, each beside a regular one: a search for cliffs.

use fastrand::Rng;

use super::row::{Epilogue, Order, Pair, Pass, Row, Variation};
use super::suite::DTYPES;

const MIN_BYTES: usize = 1 << 10;
const MAX_CHANNELS: usize = 4096;

/// A regular shape has this many channels, at most this batch, and a plane of whole vectors.
const REGULAR_CHANNELS: usize = 64;
const REGULAR_BATCH: usize = 32;
const REGULAR_PLANE: usize = 784;
const VECTOR: usize = 16;

/// Which problems to draw.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Options of --sweep")]
pub(crate) struct Sweep {
    /// The seed of the problems.
    #[arg(long, default_value_t = 0, requires = "sweep")]
    seed: u64,
    /// How many problems.
    #[arg(long, default_value_t = 100, requires = "sweep")]
    problems: usize,
    /// The size of the largest tensor. A problem has up to six tensors.
    #[arg(long, default_value = "1GB", requires = "sweep")]
    #[arg(value_parser = |text: &str| parse_size::parse_size(text))]
    max_bytes: u64,
}

impl Sweep {
    /// The problems, in sizes that rise evenly on a logarithmic scale.
    pub(crate) fn pairs(&self) -> Vec<Pair> {
        let mut rng = Rng::with_seed(self.seed);
        let range = (self.max_bytes as f64 / MIN_BYTES as f64).max(1.0);
        let pair = |index: usize| {
            let position = (index as f64 + rng.f64()) / self.problems as f64;
            let varied = irregular(&mut rng, (MIN_BYTES as f64 * range.powf(position)) as usize);
            Pair { plain: regular(&varied), varied }
        };
        (0..self.problems).map(pair).collect()
    }
}

/// A number from 1 to `max`, each octave as likely as another.
fn log_uniform(rng: &mut Rng, max: usize) -> usize {
    (((max + 1) as f64).powf(rng.f64()) as usize).clamp(1, max)
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn irregular(rng: &mut Rng, bytes: usize) -> Row {
    let dtype = pick(rng, &DTYPES);
    let len = bytes / dtype.size();
    let channels = log_uniform(rng, MAX_CHANNELS.min(len / 4));
    let mut shape = vec![0, channels];
    let mut left = len / channels;
    for _ in 2..rng.usize(2..=5) {
        let odd = (log_uniform(rng, left) - 1) | 1;
        shape.push(odd);
        left /= odd;
    }
    shape[0] = left;
    rng.shuffle(&mut shape[2..]);
    let epilogue = pick(rng, &[Epilogue::None, Epilogue::Relu, Epilogue::AddRelu]);
    let kind = (pick(rng, Order::plain(shape.len())), dtype, pick(rng, &Pass::USUAL));
    Row { epilogue, variation: Some(Variation::Unaligned), ..Row::new("irregular", &shape, kind) }
}

/// The same call on aligned buffers and a round shape of about the same size.
fn regular(row: &Row) -> Row {
    let values = (row.shape.iter().product::<usize>() / REGULAR_CHANNELS).max(2);
    let batch = (values / REGULAR_PLANE).clamp(1, REGULAR_BATCH);
    let plane = values / batch;
    let plane = if plane < VECTOR { plane } else { (plane + VECTOR / 2) / VECTOR * VECTOR };
    let shape = vec![batch, REGULAR_CHANNELS, plane];
    Row { group: "regular".into(), shape, variation: None, ..row.clone() }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn problems_span_the_ranges_and_match_their_regular_twins() {
        let sweep = Sweep { seed: 7, problems: 2000, max_bytes: 1 << 30 };
        let pairs = sweep.pairs();
        assert_eq!(pairs, sweep.pairs());
        for Pair { plain, varied } in &pairs {
            assert!(
                varied.values_per_channel() > 1 && varied.tensor_bytes() <= 1 << 30,
                "{varied}"
            );
            assert!(varied.shape[2..].iter().all(|dim| dim % 2 == 1), "{varied}");
            let ratio = plain.tensor_bytes() as f64 / varied.tensor_bytes() as f64;
            assert!(varied.tensor_bytes() < 1 << 18 || (ratio - 1.0).abs() < 0.02, "{varied}");
        }
        let range = |of: fn(&Row) -> usize| {
            pairs.iter().map(|pair| of(&pair.varied)).minmax().into_option().unwrap()
        };
        assert_eq!(range(|row| row.shape.len()), (2, 5));
        assert!(matches!(range(Row::channels), (1, 4000..=4096)));
        assert!(matches!(range(Row::tensor_bytes), (..=1024, 900_000_000..)));
    }
}
