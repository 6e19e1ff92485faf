//! Synchronised, masked and recalibrated statistics, against the f64 reference.

mod batch;
mod population;
mod sync;
mod threads;
