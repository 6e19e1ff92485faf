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

mod activation;
mod array;
mod audit;
mod beyond;
mod case;
mod contract;
mod data;
mod differences;
#[cfg(unix)]
mod fenced;
mod groups;
mod image;
mod inputs;
mod launch;
mod memory;
mod reference;
mod reference_backend;
mod report;
mod subject;
mod trial;

pub use audit::{Audit, Discrepancy};
pub use contract::Tolerance;
pub use data::ordinary;
#[cfg(unix)]
pub use fenced::{Fence, Fenced};
pub use groups::Group;
pub use memory::{Allocation, Memory};
pub use reference_backend::ReferenceBackend;
pub use report::{Report, number, skip};
pub use subject::{Accuracy, Hazard, Subject};
