//! oneDNN's statuses as errors, its objects as owned values, and the one engine.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::LazyLock;

use batchnorm_core::{Error, Reason, Result};
use batchnorm_onednn_sys as sys;

use crate::NAME;

pub(crate) fn failure(message: impl Into<String>) -> Error {
    Error::Backend { backend: NAME, message: message.into() }
}

/// Turns `unimplemented` into a refusal, and any other bad status into a failure.
#[inline]
pub(crate) fn check(status: sys::dnnl_status_t, what: &str) -> Result<()> {
    match status {
        sys::dnnl_success => Ok(()),
        sys::dnnl_unimplemented => Err(Reason::Declined(what.to_owned()).from_backend(NAME)),
        _ => {
            // SAFETY: oneDNN returns a static string for any status.
            let name = unsafe { CStr::from_ptr(sys::dnnl_status2str(status)) };
            Err(failure(format!("{what}: {}", name.to_string_lossy())))
        }
    }
}

/// A type of oneDNN's, of which Rust sees only pointers.
pub(crate) trait Object {
    const NAME: &str;
    const DESTROY: unsafe extern "C" fn(*mut Self) -> sys::dnnl_status_t;
}

macro_rules! objects {
    ($($type:ident => $destroy:ident,)*) => {$(
        impl Object for sys::$type {
            const NAME: &str = stringify!($type);
            const DESTROY: unsafe extern "C" fn(*mut Self) -> sys::dnnl_status_t = sys::$destroy;
        }
    )*};
}

objects! {
    dnnl_engine => dnnl_engine_destroy,
    dnnl_stream => dnnl_stream_destroy,
    dnnl_memory => dnnl_memory_destroy,
    dnnl_memory_desc => dnnl_memory_desc_destroy,
    dnnl_post_ops => dnnl_post_ops_destroy,
    dnnl_primitive => dnnl_primitive_destroy,
    dnnl_primitive_attr => dnnl_primitive_attr_destroy,
    dnnl_primitive_desc => dnnl_primitive_desc_destroy,
}

/// An object that is destroyed on drop.
#[derive(Debug)]
pub(crate) struct Owned<T: Object>(*mut T);

// SAFETY: with scratchpads that the caller owns, no object is tied to the thread that made it.
unsafe impl<T: Object> Send for Owned<T> {}
// SAFETY: a shared one only hands out its pointer; whoever changes the object answers for that.
unsafe impl<T: Object> Sync for Owned<T> {}

impl<T: Object> Owned<T> {
    /// Takes what one of oneDNN's `create` functions makes.
    ///
    /// # Safety
    ///
    /// If `create` returns success, it must have stored a new object through its argument.
    pub(crate) unsafe fn new(
        create: impl FnOnce(*mut *mut T) -> sys::dnnl_status_t,
    ) -> Result<Self> {
        let mut object = null_mut();
        check(create(&raw mut object), T::NAME).map(|()| Self(object))
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut T {
        self.0
    }
}

impl<T: Object> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its one owner.
        unsafe { T::DESTROY(self.0) };
    }
}

/// What the loaded library says of itself.
pub(crate) fn version() -> &'static sys::dnnl_version_t {
    // SAFETY: it returns a constant, whose fields are the same in every version.
    unsafe { &*sys::dnnl_version() }
}

/// The CPU engine, or why the loaded library is of no use. Other calls need this to succeed first.
pub(crate) fn engine() -> Result<&'static Owned<sys::dnnl_engine>, Reason> {
    static ENGINE: LazyLock<Result<Owned<sys::dnnl_engine>, String>> = LazyLock::new(|| {
        check_version(version())?;
        // SAFETY: it creates an engine.
        unsafe { Owned::new(|engine| sys::dnnl_engine_create(engine, sys::dnnl_cpu, 0)) }
            .map_err(|error| error.to_string())
    });
    ENGINE.as_ref().map_err(|why| Reason::Unavailable(why.clone()))
}

/// The library that a program loads need not be the one that it was built against.
fn check_version(version: &sys::dnnl_version_t) -> Result<(), String> {
    let sys::dnnl_version_t { major, minor, cpu_runtime, .. } = *version;
    if major != sys::DNNL_VERSION_MAJOR as i32 {
        return Err(format!("oneDNN {major}.{minor} is loaded, and 3.x is needed"));
    }
    // The others may return before the work is done, or have no CPU engine.
    match cpu_runtime {
        sys::DNNL_RUNTIME_OMP | sys::DNNL_RUNTIME_TBB | sys::DNNL_RUNTIME_SEQ => Ok(()),
        _ => Err("the loaded oneDNN is not an OpenMP, TBB or sequential build".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_of_another_version_or_runtime_is_unavailable() {
        assert_eq!(check_version(version()), Ok(()));
        let old = sys::dnnl_version_t { major: 2, minor: 6, ..*version() };
        assert!(check_version(&old).unwrap_err().contains("oneDNN 2.6"));
        let threadpool = sys::dnnl_version_t { cpu_runtime: 8, ..*version() };
        assert!(check_version(&threadpool).unwrap_err().contains("OpenMP"));
    }
}
