//! The f64 reference, and the accuracy contract that results are held to.

mod activation;
pub(crate) mod array;
mod audit;
mod backend;
pub(crate) mod contract;
pub(crate) mod passes;

pub use audit::{Audit, Discrepancy};
pub use backend::ReferenceBackend;
pub use contract::Tolerance;
