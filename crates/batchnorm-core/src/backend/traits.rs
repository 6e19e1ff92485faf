//! What a backend implements.

use std::fmt::Debug;

use super::Call;
use crate::error::{Reason, Result};
use crate::problem::Problem;
use crate::types::Workspace;

/// An implementation of batch norm that takes some problems and refuses the others.
///
/// # Safety
///
/// [`Self::kernel`] must return a kernel that was made for exactly the problem it was given, since
/// [`Plan`](crate::Plan) runs it on that problem's memory. If [`Self::writes_every_element`] is
/// true, its kernels must do so.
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

    /// Whether its kernels take a [mask or lengths](Problem::mask). If not, such problems are refused
    /// before it sees them.
    fn takes_masks(&self) -> bool {
        false
    }

    /// Whether a kernel that returns `Ok` has written every element of each output tensor, and read
    /// none before writing it. If not, outputs in fresh memory are zeroed before it runs, so that
    /// no mistake in a backend can expose uninitialised memory.
    fn writes_every_element(&self) -> bool {
        false
    }

    /// Whether its kernels on a GPU take [unconverted statistics](Problem::unconverted_statistics).
    /// If not, such problems are refused before it sees them. On the host, [`Plan`](crate::Plan)
    /// converts them, so no backend sees any.
    fn converts_statistics(&self) -> bool {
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

/// A backend's immutable way to run one [`Problem`]. It holds no address of any call.
pub trait Kernel: Debug + Send + Sync {
    /// What runs, in a few words, such as `avx512 planar`.
    fn description(&self) -> String;

    /// The scratch that a call needs, on the problem's device.
    fn scratch_bytes(&self) -> usize;

    /// What this forward kernel can leave for backward, or this backward kernel can use.
    fn workspace(&self) -> Option<Workspace> {
        None
    }

    /// Computes the call, running update included. On the host, [`Plan`](crate::Plan) counts the
    /// batch afterwards; on a device the kernel does. Empty tensors come here too, if
    /// there is a per-channel output. Before it writes anything, it may still refuse a call for its
    /// addresses, with [`Reason::from_backend`].
    ///
    /// # Safety
    ///
    /// `call` must be for the problem that this kernel was made for, with the scratch and, if it has
    /// one, the workspace that this kernel asked for. [`Plan`](crate::Plan) sees to that.
    unsafe fn run(&self, call: &Call) -> Result<Filled>;
}

/// Whether a forward kernel filled the call's workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filled {
    /// Backward can use it.
    Yes,
    /// There was none, or backward must do without.
    No,
}
