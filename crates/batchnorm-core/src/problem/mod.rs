//! A validated call without its addresses, and the index space that it comes down to.

mod geometry;
mod key;

pub use geometry::{Axis, Geometry};
pub use key::Problem;
