//! The check that `batchnorm-candle` compiles with its `cuda` feature.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::conda;

/// The compiler alone, which takes the system's C++ compiler for host code.
const NVCC: &str = "cuda-nvcc-impl ==13.0.88";

/// It takes minutes, because candle compiles all of its own kernels first.
pub(crate) fn check_cuda(sh: &Shell) -> Result<()> {
    if !cfg!(target_os = "linux") {
        eprintln!("skipped the check of candle's `cuda` feature: it needs Linux");
        return Ok(());
    }
    let toolkit = conda::prefix(sh, NVCC)?;
    let lint = cmd!(sh, "cargo clippy --locked -p batchnorm-candle --features cuda -- -D warnings")
        .env("NVCC", toolkit.join("bin/nvcc"))
        // Nothing runs those kernels, so they need no optimising.
        .env("NVCC_APPEND_FLAGS", "--Ofast-compile=max")
        // With no GPU to ask, candle and cudarc must be told what to build for.
        .env("CUDA_COMPUTE_CAP", "80")
        .env("CUDARC_CUDA_VERSION", "13000");
    Ok(lint.run()?)
}
