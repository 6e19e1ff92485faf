//! From a problem to the ways to launch it. Nothing here touches a GPU.

mod choices;
mod general;
mod params;
mod pipeline;
mod planner;
mod schedule;
mod shape;
#[cfg(test)]
mod tests;
mod tuning;
mod variant;

pub(crate) use choices::{Choices, Design};
pub(crate) use general::channels_only;
pub(crate) use params::params;
pub(crate) use planner::{Limits, Planner};
pub(crate) use schedule::Schedule;
#[cfg(test)]
pub(crate) use shape::Lanes;
pub use tuning::{PipelineTuning, Tuning};
pub(crate) use variant::Variant;
