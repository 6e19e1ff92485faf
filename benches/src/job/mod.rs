//! What a contender is given: calls, and buffers with data in memory that all processes share.

mod arena;
pub(crate) mod data;
mod placement;

pub(crate) use arena::{Arena, Buffers};
pub(crate) use placement::{EPSILON, Job, LINE};
