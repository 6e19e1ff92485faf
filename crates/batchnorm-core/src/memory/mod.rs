//! Borrowed memory, and where a tensor's elements sit in it.

mod buffer;
mod carver;
mod layout;
mod mask;
mod repack;
mod view;

pub use buffer::{Buffer, BufferMut, try_resize, try_zeros};
pub use carver::Carver;
pub(crate) use layout::joined;
pub use layout::{ChannelAxis, Format, Layout};
pub use mask::Validity;
pub(crate) use mask::sequence_shape;
pub use repack::Repack;
pub use view::{View, ViewMut};
