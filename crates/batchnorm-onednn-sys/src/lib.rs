//! Raw bindings to the parts of [oneDNN](https://uxlfoundation.github.io/oneDNN/) 3 that
//! [`batchnorm`](https://docs.rs/batchnorm) uses. oneDNN's reference for its C interface documents
//! them.
//!
//! | Feature | What is linked |
//! |---|---|
//! | none | Nothing |
//! | `link` | An installed library: in `DNNL_ROOT`, else in `CONDA_PREFIX`, else the system's |
//! | `vendored` | A static library that the `onednn-src` crate builds with CMake |

#![no_std]
#![allow(missing_docs, non_camel_case_types, non_upper_case_globals, reason = "generated from C")]

#[cfg(feature = "vendored")]
extern crate onednn_src as _;

// `cargo xtask onednn bindings` writes this file.
include!("bindings.rs");
