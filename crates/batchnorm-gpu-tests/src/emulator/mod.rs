//! Stand-ins for `libcuda`, `libnvrtc` and `libcudnn`.
//!
//! Device memory is host memory. Work runs as it is queued, unless its stream is being captured.

#![allow(non_snake_case, reason = "NVIDIA's names")]
#![allow(clippy::too_many_arguments, reason = "NVIDIA's signatures")]
#![allow(unsafe_op_in_unsafe_fn, reason = "each function trusts its caller's pointers, as in C")]

/// Defines C functions with the signatures that cudarc declares, and `exports`, which lists them.
/// Each body is the inside of a function that returns `Result<(), $status>`.
macro_rules! library {
    ($status:ty = $success:expr; $(fn $name:ident($($arg:tt: $type:ty),* $(,)?) $body:block)*) => {
        $(unsafe extern "C" fn $name($($arg: $type),*) -> $status {
            let _: unsafe fn($($type),*) -> $status = sys::$name;
            crate::note(|trace| trace.calls.push(stringify!($name)));
            #[allow(unused_mut, reason = "some bodies change what they capture")]
            let mut body = || -> Result<(), $status> {
                $body;
                Ok(())
            };
            body().err().unwrap_or($success)
        })*

        pub(super) fn exports() -> Vec<(&'static str, *const ())> {
            vec![$((stringify!($name), $name as *const ())),*]
        }
    };
}

mod cudnn;
mod driver;
mod kernel;
mod nvrtc;
mod state;

use std::process::Command;

/// Loads the stand-ins under the real libraries' names, which the loader then looks no further for.
/// Unless a folder is named for compiled kernels, it names a place where none can be kept.
pub(crate) fn install() {
    if std::env::var_os("BATCHNORM_CACHE_DIR").is_none() {
        // SAFETY: Rust's readers of the environment take a lock, and the tests start no others.
        unsafe { std::env::set_var("BATCHNORM_CACHE_DIR", "/dev/null") };
    }
    let nvrtc = format!("libnvrtc.so.{}", nvrtc::MAJOR);
    load(&["libcuda.so.1", "libcuda.so"], &[driver::exports(), driver::versioned()].concat());
    load(&[&nvrtc, "libnvrtc.so"], &nvrtc::exports());
    load(&["libcudnn.so.9", "libcudnn.so"], &[cudnn::exports(), cudnn::informative()].concat());
    load(&["libcudnn_graph.so.9", "libcudnn_ops.so.9"], &[]);
}

pub(crate) fn in_green_context(multiprocessors: u32, work: impl FnOnce()) {
    let green = Box::leak(Box::new(state::Context { gpu: 0, green: Some(multiprocessors) }));
    state::CONTEXTS.with_borrow_mut(|stack| stack.push(green));
    work();
    state::CONTEXTS.with_borrow_mut(Vec::pop);
}

/// Links and loads libraries that have no code: each symbol is the address of a function here.
fn load(names: &[&str], exports: &[(&str, *const ())]) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for name in names {
        let path = folder.path().join(name);
        let symbols =
            exports.iter().map(|&(name, address)| format!("-Wl,--defsym={name}={address:p}"));
        let mut link = Command::new("cc");
        link.args([
            "-shared",
            "-nostdlib",
            "-xc",
            "/dev/null",
            &format!("-Wl,-soname,{name}"),
            "-o",
        ]);
        assert!(link.arg(&path).args(symbols).status().expect("cc runs").success());
        // SAFETY: it has no initialiser.
        std::mem::forget(unsafe { libloading::Library::new(path) }.expect("the stand-in loads"));
    }
}

/// Fails with `status` unless a documented rule `holds`.
fn require<S>(holds: bool, status: S, rule: &str) -> Result<(), S> {
    if !holds {
        eprintln!("the emulator refuses a call: {rule}");
    }
    if holds { Ok(()) } else { Err(status) }
}
