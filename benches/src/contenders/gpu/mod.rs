//! The contenders on a GPU that are written in Rust.

mod cudnn;
mod ours;
mod replay;

pub(super) use cudnn::Cudnn;
pub(super) use ours::{Planned, compile};
pub(super) use replay::prepare;
