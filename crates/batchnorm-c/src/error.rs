//! Errors and panics as a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use batchnorm::Error;

/// How a call ended. `batchnorm_last_error` says more about any status but the first.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Status {
    /// It succeeded. On a GPU, its work is queued.
    Ok = 0,
    /// An argument is wrong. Nothing was written.
    Invalid = 1,
    /// The arguments are valid, but no backend takes them. Nothing was written.
    Unsupported = 2,
    /// Memory could not be had. Nothing was written.
    OutOfMemory = 3,
    /// A backend or the library itself failed. The outputs may be partly written.
    Failed = 4,
}

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// A status and its message. They are boxed, so that results stay small.
#[derive(Debug)]
pub(crate) struct Failure(Box<(Status, String)>);

impl Failure {
    pub(crate) fn status(&self) -> Status {
        self.0.0
    }

    #[cold]
    pub(crate) fn new(status: Status, message: impl Display) -> Self {
        Self(Box::new((status, message.to_string())))
    }

    #[cold]
    pub(crate) fn null(name: &str) -> Self {
        Self::new(Status::Invalid, format_args!("{name} must not be NULL"))
    }

    /// For an error that does not say which argument it is about.
    #[cold]
    pub(crate) fn of(name: &str, error: Error) -> Self {
        let (status, message) = *Self::from(error).0;
        Self::new(status, format_args!("{name}: {message}"))
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => Status::Invalid,
            Error::Unsupported(_) => Status::Unsupported,
            Error::OutOfMemory { .. } => Status::OutOfMemory,
            _ => Status::Failed,
        };
        Self::new(status, error)
    }
}

/// Returns [`Status::Invalid`] with a formatted message.
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::error::Failure::new($crate::Status::Invalid, format_args!($($message)*)))
    };
}
pub(crate) use invalid;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied()).unwrap_or("unknown");
        Err(Failure::new(Status::Failed, format_args!("a fault in batchnorm itself: {text}")))
    });
    let Err(Failure(failure)) = result else { return Status::Ok };
    let (status, message) = *failure;
    // A thread that is exiting may have no place for it any more.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    status
}

/// The message of the last call that failed on this thread, or "" if none has. It is valid until
/// another call fails on this thread, or the thread ends.
#[unsafe(no_mangle)]
pub extern "C" fn batchnorm_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[test]
fn a_panic_becomes_a_status() {
    assert_eq!(guard(|| panic!("{} is odd", std::hint::black_box(3))), Status::Failed);
    assert!(LAST_ERROR.take().to_string_lossy().ends_with("3 is odd"));
}
