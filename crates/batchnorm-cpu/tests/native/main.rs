//! The native backend through its public interface.

mod adversaries;
mod conformance;
mod executors;
mod masks;
mod relu_mask;
mod rounding;
mod slow_paths;
mod step;
mod streaming;

use batchnorm_cpu::{Isa, Native};

fn each_isa() -> impl Iterator<Item = Native> {
    Isa::available().map(|isa| Native::new().with_isa(isa).unwrap())
}
