//! The memory that calls run in, with poison or guard pages around each argument.

pub(crate) mod allocation;
#[cfg(unix)]
mod fenced;
pub(crate) mod image;

pub use allocation::{Allocation, Memory};
#[cfg(unix)]
pub use fenced::{Fence, Fenced};
