//! The cases of the conformance suite, as data.

pub(crate) mod case;
pub(crate) mod data;
pub(crate) mod groups;
mod hazard;

pub use data::ordinary;
pub use groups::Group;
pub use hazard::Hazard;
