//! From a variant to a loaded kernel.

mod cache;
mod modules;
mod nvrtc;

pub(crate) use modules::{Module, Modules};
pub(crate) use nvrtc::Compiler;
