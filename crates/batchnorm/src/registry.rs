//! The backends that this crate knows by name.

use std::sync::Arc;

use batchnorm_core::{Backend, Invalid, Result};

/// The backends that a Cargo feature of the same name compiles in.
const OPTIONAL: [&str; 3] = ["onednn", "cuda", "cudnn"];

/// The compiled backends in their default order. Each refuses the devices that it does not drive.
/// Our own come before the vendors', so that turning a feature on never costs the accuracy contract.
pub(crate) fn compiled() -> Result<Vec<Arc<dyn Backend>>> {
    Ok(vec![
        Arc::new(batchnorm_cpu::Native::from_env()?),
        #[cfg(feature = "onednn")]
        Arc::new(batchnorm_onednn::OneDnn::global().clone()),
        #[cfg(feature = "cuda")]
        Arc::new(batchnorm_cuda::Cuda::from_env()?),
        #[cfg(feature = "cudnn")]
        Arc::new(batchnorm_cudnn::Cudnn::new()),
    ])
}

/// The place of the backend called `name`. `setting` is where the name came from.
pub(crate) fn position(
    backends: &[Arc<dyn Backend>],
    name: &str,
    setting: &'static str,
) -> Result<usize, Invalid> {
    let names = backends.iter().map(|backend| backend.name());
    names.clone().position(|known| known == name).ok_or_else(|| {
        if let Some(&backend) = OPTIONAL.iter().find(|&&optional| optional == name) {
            return Invalid::NotCompiled { backend, feature: backend };
        }
        let mut expected: Vec<_> = names.chain(OPTIONAL).collect();
        expected.sort_unstable();
        expected.dedup();
        Invalid::Name { setting, expected, actual: name.to_owned() }
    })
}
