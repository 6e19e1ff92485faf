//! What a forward kernel keeps for its own backward kernel.

use std::hash::{BuildHasher, Hash};

/// Optional data from a forward kernel to a backward kernel with the same tag: a ReLU mask,
/// or whatever a vendor's library keeps. It passes through the caller's hands, so no content may make a kernel
/// access memory out of bounds, and it has no particular alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workspace {
    /// Its size.
    pub bytes: usize,
    /// Its format.
    pub tag: Tag,
}

/// Identifies the format of a [`Workspace`], within one build of the library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag(pub u64);

impl Tag {
    /// There is no workspace.
    pub const NONE: Self = Self(0);

    /// The tag of a format that depends on `parts` alone. They should include the backend's name.
    pub fn of(parts: impl Hash) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(parts).max(1))
    }
}
