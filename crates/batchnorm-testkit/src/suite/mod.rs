//! Running cases on a backend, and checking each call.

mod beyond;
mod differences;
mod inputs;
mod launch;
mod report;
mod run;
mod subject;
mod trial;

pub use report::{Report, number, skip};
pub use run::Accuracy;
pub use subject::Subject;
