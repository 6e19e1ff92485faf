//! A call as the caller describes it, and its validation into a problem.

mod builder;
mod preset;
mod record;
mod running;
mod saved;
mod split;
mod validate;

pub use builder::{Dy, Grad, Op};
pub use preset::Preset;
pub use record::ForwardRecord;
pub use running::Running;
pub use saved::{Saved, SavedMut, SavedRef};
pub use split::Split;
pub(crate) use validate::check_memory;
