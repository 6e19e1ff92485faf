//! The native CPU backend of [`batchnorm`](https://docs.rs/batchnorm). Programs use it through that
//! crate.
//!
//! From the top down: a `job` hands out groups of channels, and `passes` composes each pass from
//! per-channel algebra (`channels`) and sweeps of the four steps. A `sweep` walks the regions of a
//! `tiling` as the `schedule` shares them out among `worker`s. Each `visit` to one calls the
//! `kernels`, which are written once over `simd`.

mod backend;
mod caches;
mod channels;
mod copy;
mod executor;
mod isa;
mod job;
mod kernels;
mod partials;
mod passes;
mod pivots;
mod placement;
mod schedule;
mod scratch;
mod simd;
mod staging;
mod sweep;
mod tables;
mod team;
mod tiling;
mod tuning;
mod validity;
mod visit;
mod worker;

pub use backend::Native;
pub use executor::{Executor, Rayon, Serial};
pub use isa::Isa;
