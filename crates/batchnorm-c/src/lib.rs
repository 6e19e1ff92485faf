//! The C interface of `batchnorm`: it turns DLPack tensors into calls of the Rust library.
//!
//! C and C++ programs include `batchnorm.h`, which is generated from this crate. The manual is the
//! package's `c.md`. Rust programs use the `batchnorm` crate instead.

mod args;
mod context;
mod dlpack;
mod error;
mod loans;
mod op;
mod passes;

use std::ffi::c_char;

pub use args::*;
pub use context::*;
pub use dlpack::{DLDataType, DLDevice, DLTensor};
pub use error::{Status, batchnorm_last_error};
pub use passes::*;

/// The version of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn batchnorm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
