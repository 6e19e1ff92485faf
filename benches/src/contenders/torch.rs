//! PyTorch, eager and compiled. The calls are in `python/torch_peer.py`.

use super::{Contender, Program, Role};

pub(super) const EAGER: Contender = Contender {
    name: "torch",
    role: Role::Peer,
    program: Program::Python {
        source: include_str!("../../python/torch_peer.py"),
        requirements: "torch",
    },
    environment: &[
        // Freed tensors stay in the heap, so that page faults are not timed.
        ("MALLOC_MMAP_MAX_", "0"),
        ("MALLOC_TRIM_THRESHOLD_", "1000000000000"),
        // A spinning thread that shares a core with a working one halves its speed.
        ("OMP_PROC_BIND", "true"),
    ],
};

pub(super) const COMPILED: Contender = Contender { name: "torch_compile", ..EAGER };

#[cfg(feature = "cuda")]
pub(super) const EAGER_ON_GPU: Contender =
    Contender { environment: &[("BATCHNORM_PEER_DEVICE", "cuda")], ..EAGER };

#[cfg(feature = "cuda")]
pub(super) const COMPILED_ON_GPU: Contender = Contender { name: COMPILED.name, ..EAGER_ON_GPU };
