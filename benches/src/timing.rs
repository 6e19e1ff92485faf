//! The one timing loop. The harness decides how many calls are timed, and a contender only reads
//! its clock around them.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use statrs::statistics::{Data, Median};

/// Calls are timed in bursts of this many seconds, so that reading the clock does not count.
const BURST: f64 = 1e-4;

/// A call of this many seconds stands alone: warm caches would make no difference to it.
const SLOW_CALL: f64 = 0.05;

/// A request for the seconds of each of so many bursts of so many calls.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub(crate) bursts: usize,
    pub(crate) calls: usize,
}

impl Turn {
    /// The answer by the host's clock.
    pub(crate) fn time(self, mut call: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
        let burst = |_| {
            let start = Instant::now();
            (0..self.calls).try_for_each(|_| call())?;
            Ok(start.elapsed().as_secs_f64())
        };
        (0..self.bursts).map(burst).collect()
    }
}

/// The seconds that a call last took, by which the next turn is planned.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace(Option<f64>);

impl Pace {
    /// The warm time of a call in microseconds, from a turn of about this length. Turns that come
    /// out far shorter only serve to find the pace.
    pub(crate) fn turn(
        &mut self,
        length: Duration,
        mut time: impl FnMut(Turn) -> Result<Vec<f64>>,
    ) -> Result<f64> {
        loop {
            let turn = self.plan(length.as_secs_f64());
            let seconds = warm(&time(turn)?) / turn.calls as f64;
            self.0 = Some(seconds.max(1e-9));
            let next = self.plan(length.as_secs_f64());
            if 2 * turn.bursts * turn.calls > next.bursts * next.calls {
                return Ok(1e6 * seconds);
            }
        }
    }

    fn plan(self, length: f64) -> Turn {
        let Some(call) = self.0.filter(|&call| call < SLOW_CALL) else {
            return Turn { bursts: 1, calls: 1 };
        };
        let calls = (BURST.min(length) / call).ceil().max(1.0);
        Turn { bursts: (length / (calls * call)).ceil().max(2.0) as usize, calls: calls as usize }
    }
}

/// The median burst. Those that start in the first third of the time only warm up caches and
/// threads, though the later half always counts, so that one stall cannot be all that is left.
fn warm(bursts: &[f64]) -> f64 {
    let mut warm_up = bursts.iter().sum::<f64>() / 3.0;
    let is_cold = |&&seconds: &&f64| {
        warm_up -= seconds;
        warm_up + seconds > 0.0
    };
    median(&bursts[bursts.iter().take_while(is_cold).count().min(bursts.len() / 2)..])
}

pub(crate) fn median(values: &[f64]) -> f64 {
    Data::new(values.to_vec()).median()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_is_left_out() {
        let turns: [&[f64]; 4] = [&[9.], &[1., 9.], &[9., 1.], &[1., 1., 1., 1., 90.]];
        assert_eq!(turns.map(warm), [9., 9., 1., 1.]);
    }

    #[test]
    fn a_turn_fills_its_time_however_slow_the_first_call_was() {
        for (call, least, most) in [(1e-7, 0.01, 0.021), (0.03, 0.06, 0.06), (1.0, 1.0, 1.0)] {
            let (mut cold, mut last) = (1e-3, 0.0);
            let clock = |Turn { bursts, calls }| {
                last = (bursts * calls) as f64 * call;
                Ok(vec![calls as f64 * call + std::mem::take(&mut cold); bursts])
            };
            let us = Pace::default().turn(Duration::from_millis(20), clock).unwrap();
            assert!(
                (us / 1e6 / call - 1.0).abs() < 0.01 && (least..=most).contains(&last),
                "{call}"
            );
        }
    }
}
