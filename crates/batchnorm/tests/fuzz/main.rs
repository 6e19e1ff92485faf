//! Seeded random abuse of the safe interface. Whatever it is given, it must return: no panic, no
//! overflow, no abort, and no access beyond a buffer.
//!
//! `BATCHNORM_CASES` sets how many cases each test tries, and `BATCHNORM_SEED` the first of them.
#![cfg(unix)]

mod calls;
#[cfg(feature = "safetensors")]
mod checkpoints;
mod dice;
mod memory;
mod shapes;

/// A system that overcommits would grant absurd requests, and fail only once they are used.
#[global_allocator]
static ALLOCATOR: cap::Cap<std::alloc::System> = cap::Cap::new(std::alloc::System, 1 << 30);
