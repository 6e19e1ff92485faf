//! Threads, and sharing numbered tasks among them. Nothing here knows batch norm.
//!
//! `tests/loom` checks `mailbox`, `pool` and `parallelism` under every interleaving and a weak memory
//! model, by giving them another `sync`.

mod executor;
mod mailbox;
mod parallelism;
mod placement;
mod pool;
mod rayon;
mod sync;

pub use executor::{Executor, Serial};
pub(crate) use parallelism::{Parallelism, TaskMemory};
pub(crate) use pool::{Order, Pool, part};
pub use rayon::Rayon;
