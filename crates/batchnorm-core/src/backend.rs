//! What a backend implements.

use std::fmt::Debug;
use std::hash::{BuildHasher, Hash};

use crate::{Call, Problem, Reason, Result};

/// An implementation of batch norm that takes some problems and refuses the others.
///
/// # Safety
///
/// [`Self::kernel`] must return a kernel that was made for exactly the problem it was given, since
/// [`Plan`](crate::Plan) runs it on that problem's memory.
pub unsafe trait Backend: Debug + Send + Sync {
    /// The name that selects it, such as `native`.
    fn name(&self) -> &'static str;

    /// The version of what it runs on, or why it cannot run on this machine.
    fn version(&self) -> Result<String, Reason>;

    /// The host threads that a kernel made now would use. Cached plans are keyed by it, so it must
    /// be cheap.
    fn threads(&self) -> usize {
        1
    }

    /// Whether its kernels leave out [padding](Problem::padding). If not, such problems are refused
    /// before it sees them.
    fn takes_masks(&self) -> bool {
        false
    }

    /// Makes a kernel for `problem`, or refuses it with [`Reason::from_backend`].
    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>>;
}

/// The name that an environment variable holds, in lower case. An empty variable counts as unset.
pub fn setting(variable: &str) -> Option<String> {
    let name = std::env::var_os(variable)?.to_string_lossy().trim().to_ascii_lowercase();
    (!name.is_empty()).then_some(name)
}

/// A backend's immutable recipe for one [`Problem`]. It holds no address of any call.
pub trait Kernel: Debug + Send + Sync {
    /// What runs, in a few words, such as `avx512 planar`.
    fn description(&self) -> String;

    /// The scratch that a call needs, on the problem's device.
    fn scratch_bytes(&self) -> usize;

    /// What this forward kernel can leave for backward, or this backward kernel can use.
    fn attachment(&self) -> Option<Attachment> {
        None
    }

    /// Computes the call, running update included. On the host, [`Plan`](crate::Plan) counts the
    /// batch afterwards; on a device the kernel does. Empty tensors come here too, if
    /// there is a per-channel output.
    ///
    /// # Safety
    ///
    /// `call` must be for the problem that this kernel was made for, with the scratch and, if it has
    /// one, the attachment that this kernel asked for. [`Plan`](crate::Plan) sees to that.
    unsafe fn run(&self, call: &Call) -> Result<Attached>;
}

/// Whether a forward kernel filled the call's attachment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attached {
    /// Backward can use it.
    Yes,
    /// There was none, or backward must do without.
    No,
}

/// Optional data from a forward kernel to a backward kernel with the same tag: an activation mask,
/// or a vendor's workspace. It passes through the caller's hands, so no content may make a kernel
/// access memory out of bounds, and it has no particular alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// Its size.
    pub bytes: usize,
    /// Its format.
    pub tag: Tag,
}

/// Identifies the format of an [`Attachment`], within one build of the library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag(pub u64);

impl Tag {
    /// Nothing is attached.
    pub const NONE: Self = Self(0);

    /// The tag of a format that depends on `parts` alone. They should include the backend's name.
    pub fn of(parts: impl Hash) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(parts).max(1))
    }
}
