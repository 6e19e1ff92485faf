//! What a backend implements, and the plans through which its kernels are run.

mod cache;
mod call;
mod convert;
mod plan;
mod traits;

pub use cache::{Cache, CacheStats};
pub use call::{Call, RunningUpdate};
pub use plan::{Checked, Plan, SCRATCH_ALIGN};
pub use traits::{Backend, Filled, Kernel, setting};
