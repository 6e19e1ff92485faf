//! Synchronised, masked and recalibrated statistics, against the f64 reference.

mod batch;
mod masked;
mod population;
#[cfg(feature = "mpi")]
mod processes;
mod sync;
mod threads;
