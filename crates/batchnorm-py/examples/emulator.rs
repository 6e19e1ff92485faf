//! A library for `tests/emulated.py` to load, which puts the emulated GPU into its process.

/// Installs the emulator. Returns whether this machine can run it.
#[unsafe(no_mangle)]
pub extern "C" fn install() -> bool {
    batchnorm_gpu_tests::Machine::get() == Some(batchnorm_gpu_tests::Machine::Emulated)
}
