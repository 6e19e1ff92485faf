//! Ranks as threads.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, Sender, channel};

use batchnorm::{Collective, ExchangeError};

/// One rank. Once it is dropped, the others' exchanges fail: a test of a hang ends.
pub(crate) struct Rank {
    pub(crate) index: usize,
    pub(crate) exchanges: Cell<usize>,
    to: Vec<Sender<Vec<f64>>>,
    from: Vec<Receiver<Vec<f64>>>,
}

impl Collective for Rank {
    fn ranks(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        self.exchanges.update(|exchanges| exchanges + 1);
        self.to.iter().try_for_each(|rank| rank.send(own.to_vec()))?;
        for (rank, place) in self.from.iter().zip(all.chunks_mut(own.len())) {
            place.copy_from_slice(&rank.recv()?);
        }
        Ok(())
    }
}

/// Runs `work` on each of so many ranks, and returns the results in rank order.
pub(crate) fn on_ranks<T: Send>(count: usize, work: impl Fn(&Rank) -> T + Sync) -> Vec<T> {
    let rank = |index| Rank { index, exchanges: Cell::new(0), to: Vec::new(), from: Vec::new() };
    let mut ranks: Vec<_> = (0..count).map(rank).collect();
    for (from, to) in itertools::iproduct!(0..count, 0..count) {
        let (sender, receiver) = channel();
        ranks[from].to.push(sender);
        ranks[to].from.push(receiver);
    }
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |rank| scope.spawn(move || work(&rank));
        let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
