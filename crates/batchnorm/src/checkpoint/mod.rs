//! Layers in safetensors files.

mod destination;
mod entries;
mod error;
mod names;
mod read;
mod save;
mod update;

pub use error::{CheckpointError, CheckpointFault};
pub use names::Names;
pub use read::Checkpoint;

/// The metadata entry that marks our files. Every release must read every earlier version.
const VERSION_KEY: &str = "batchnorm.format_version";
const VERSION: &str = "1";
