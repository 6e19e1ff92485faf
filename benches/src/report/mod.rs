//! What a run measured: its files, its text and its picture.

pub(crate) mod chart;
mod results;
mod targets;
pub(crate) mod text;

pub(crate) use results::{Record, Run, Times};
