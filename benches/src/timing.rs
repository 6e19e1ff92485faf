//! Timing a call within a budget, and the averages of times and ratios.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use statrs::statistics::{Data, Median, Statistics};

/// How long to go on calling. `python/torch_peer.py` follows the same rules.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Budget {
    /// No batch starts after this many seconds, except a second one.
    pub seconds: f64,
    /// A first call that takes this long stands alone: warm caches would make no difference to it.
    slow_call_seconds: f64,
    /// Calls are batched until they take this long, so that reading the clock does not count.
    batch_seconds: f64,
}

impl Budget {
    /// A budget of about this much time.
    pub fn new(time: Duration) -> Self {
        Self { seconds: time.as_secs_f64(), slow_call_seconds: 0.05, batch_seconds: 1e-4 }
    }

    /// Calls `call` in timed batches until the budget is spent.
    pub fn sample(self, mut call: impl FnMut() -> Result<()>) -> Result<Samples> {
        self.sample_batches(|calls| {
            let start = Instant::now();
            (0..calls).try_for_each(|_| call())?;
            Ok(start.elapsed().as_secs_f64())
        })
    }

    /// [`Self::sample`] by another clock: `time` gives the seconds of so many calls.
    pub fn sample_batches(self, mut time: impl FnMut(usize) -> Result<f64>) -> Result<Samples> {
        let (mut batches, mut calls, mut spent) = (Vec::new(), 1, 0.0);
        while spent < self.seconds || (batches.len() < 2 && spent < self.slow_call_seconds) {
            let seconds = time(calls)?;
            batches.push(Batch { calls, seconds });
            spent += seconds;
            calls *= if seconds < self.batch_seconds { 2 } else { 1 };
        }
        Ok(Samples(batches))
    }

    /// The time of `call(0)` to `call(N - 1)` in this process, in microseconds: the median of
    /// `rounds` turns each, taken alternately.
    pub fn in_turns<const N: usize>(
        self,
        rounds: usize,
        mut call: impl FnMut(usize) -> Result<()>,
    ) -> Result<[f64; N]> {
        let mut times = [const { Vec::new() }; N];
        for index in (0..N).cycle().take(rounds * N) {
            times[index].push(self.sample(|| call(index))?.warm_us());
        }
        Ok(times.map(median))
    }
}

/// Calls that were timed together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Batch {
    /// How many.
    pub calls: usize,
    /// Their time together.
    pub seconds: f64,
}

/// The batches of one turn, in order. There is at least one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Samples(pub Vec<Batch>);

impl Samples {
    /// The median time of a call, in microseconds. The batches that start in the first third of the
    /// turn only warm up caches and threads, though the later half always counts, so that one
    /// stall cannot be all that is left.
    pub fn warm_us(&self) -> f64 {
        let mut warm_up = self.0.iter().map(|batch| batch.seconds).sum::<f64>() / 3.0;
        let is_cold = |batch: &&Batch| {
            warm_up -= batch.seconds;
            warm_up + batch.seconds > 0.0
        };
        let cold = self.0.iter().take_while(is_cold).count().min(self.0.len() / 2);
        median(self.0[cold..].iter().map(|batch| 1e6 * batch.seconds / batch.calls as f64))
    }
}

/// The middle value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(Vec::from_iter(values)).median()
}

/// `None` if there are no values.
pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Some(values.geometric_mean()).filter(|mean| !mean.is_nan())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_of_a_call_leaves_out_the_warm_up() {
        let us = |batches: &[(usize, f64)]| {
            let batch = |&(calls, us): &(usize, f64)| Batch { calls, seconds: us / 1e6 };
            Samples(batches.iter().map(batch).collect()).warm_us().round()
        };
        assert_eq!(us(&[(1, 90.)]), 90.);
        assert_eq!(us(&[(1, 10.), (1, 90.)]), 90.);
        assert_eq!(us(&[(1, 90.), (1, 10.)]), 10.);
        assert_eq!(us(&[(1, 10.), (1, 10.), (1, 10.), (1, 10.), (1, 900.)]), 10.);
        assert_eq!(us(&[(1, 20.), (1, 20.), (2, 20.), (4, 20.), (4, 28.)]), 7.);
    }
}
