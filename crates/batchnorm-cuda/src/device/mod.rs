//! NVIDIA's driver, a GPU's context, and its memory.

mod buffer;
mod context;
mod driver;
pub(crate) mod library;
mod scratch;

pub use buffer::DeviceBuffer;
pub(crate) use context::Context;
pub use context::Current;
pub(crate) use driver::{Driver, NAME};
pub(crate) use scratch::ScratchPool;
