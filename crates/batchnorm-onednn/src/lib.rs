//! The [oneDNN](https://uxlfoundation.github.io/oneDNN/) backend of
//! [`batchnorm`](https://docs.rs/batchnorm). Programs turn on that crate's `onednn` or
//! `onednn-vendored` feature. This crate is empty without its own `link` or `vendored` feature.
//!
//! oneDNN's batch normalization takes dense tensors of one layout, and fuses only a ReLU. So a problem
//! is composed into a *program*: a list of instructions that bring the tensors into one layout, run the
//! primitives, and deliver the results. An instruction names its primitive by key, and finds it in the
//! backend's cache on every call.

#![cfg(feature = "link")]

mod backend;
mod compose;
mod descriptor;
mod ffi;
mod key;
mod primitive;
mod program;
mod threads;
mod working;

pub use backend::OneDnn;
pub use key::PrimitiveKey;

/// One primitive at a time, with no validation, cache or composition: what benchmarks compare with.
#[doc(hidden)]
pub mod direct {
    pub use crate::key::{Operation, Tensor};
    pub use crate::primitive::{Bindings, Primitive};
}

const NAME: &str = "onednn";
