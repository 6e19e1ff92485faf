//! Holds any backend of [`batchnorm`](https://docs.rs/batchnorm) to the accuracy contract and to the
//! behaviour that all backends share.
//!
//! A [`Subject`] is a backend with what is expected of it. It runs the conformance suite, in
//! [`Group`]s:
//!
//! ```
//! use batchnorm_testkit::{Group, ReferenceBackend, Subject};
//!
//! Subject::new(&ReferenceBackend).run(&[Group::KnownAnswers]).assert_passed();
//! ```
//!
//! An [`Audit`] compares one call's outputs with the f64 reference, and [`ordinary`] makes its inputs.
//!
//! The source is in layers, each of which uses only those before it: `reference`, `memory`, `cases`
//! and `suite`.

mod cases;
mod memory;
mod reference;
mod suite;

pub use cases::{Group, Hazard, ordinary};
pub use memory::{Allocation, Memory};
#[cfg(unix)]
pub use memory::{Fence, Fenced};
pub use reference::{Audit, Discrepancy, ReferenceBackend, Tolerance};
pub use suite::{Accuracy, Report, Subject, number, skip};
