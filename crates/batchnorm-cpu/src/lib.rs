//! The native CPU backend of [`batchnorm`](https://docs.rs/batchnorm). Programs use it through that
//! crate.
//!
//! From the top down: `passes` composes each pass from per-channel algebra (`group`) and sweeps of
//! the four steps; a `sweep` walks the tiles of a `tiling` as the `schedule` shares them out, and
//! calls the `kernels`, which are written once over `simd`.

mod backend;
mod caches;
mod executor;
mod group;
mod isa;
mod kernels;
mod passes;
mod pivots;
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

pub use backend::Native;
pub use executor::{Executor, Rayon, Serial};
pub use isa::Isa;
