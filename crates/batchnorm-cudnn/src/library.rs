//! Loading cuDNN, its statuses, and its handles.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use batchnorm_core::{Device, Error, Reason, Result, Stream};
use batchnorm_cuda::{Current, Gpu};

use crate::api::{self, Api};

/// The name that selects this crate's backend.
pub(crate) const NAME: &str = "cudnn";

/// cuDNN's functions, loaded on first use.
pub(crate) fn api() -> Result<&'static Api, Reason> {
    static API: OnceLock<Result<Api, String>> = OnceLock::new();
    let api = API.get_or_init(Api::load).as_ref();
    api.map_err(|why| Reason::Unavailable(format!("no cuDNN 9: {why}")))
}

/// A status that is not success, in cuDNN's words.
#[derive(Debug)]
pub(crate) struct Failure(String);

impl Failure {
    /// While planning, it means that another backend should be asked.
    pub(crate) fn into_refusal(self) -> Error {
        Reason::Declined(self.0).from_backend(NAME)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Backend { backend: NAME, message: failure.0 }
    }
}

impl Api {
    pub(crate) fn check(&self, status: api::Status) -> Result<(), Failure> {
        if status == api::SUCCESS {
            return Ok(());
        }
        let mut detail = [0u8; 512];
        // SAFETY: the name is a static string, and the detail is cut to the buffer's length.
        let name = unsafe {
            self.cudnnGetLastErrorString(detail.as_mut_ptr().cast(), detail.len());
            CStr::from_ptr(self.cudnnGetErrorString(status))
        };
        let detail = CStr::from_bytes_until_nul(&detail).unwrap_or_default();
        Err(Failure(
            format!("{} {}", name.to_string_lossy(), detail.to_string_lossy()).trim().into(),
        ))
    }
}

/// A cuDNN handle, which one thread uses at a time, in its GPU's context.
///
/// Making one allocates and waits for the GPU, and so does destroying one. So they are kept: each
/// GPU has as many as calls have ever run at once.
pub(crate) struct Handle {
    pub(crate) api: &'static Api,
    pub(crate) raw: api::Handle,
    device: Device,
    _current: Current,
}

struct Idle(Device, api::Handle);

// SAFETY: cuDNN lets a handle pass from one thread to another.
unsafe impl Send for Idle {}

fn idle() -> MutexGuard<'static, Vec<Idle>> {
    static IDLE: Mutex<Vec<Idle>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Handle {
    /// A handle of `gpu`. If none can be made, the error is a refusal.
    pub(crate) fn take(api: &'static Api, gpu: &Gpu) -> Result<Self> {
        let (current, device) = (gpu.enter()?, gpu.device());
        let mut idle = idle();
        let kept = idle.iter().rposition(|it| it.0 == device).map(|at| idle.swap_remove(at).1);
        drop(idle);
        let mut raw = kept.unwrap_or(null_mut());
        if raw.is_null() {
            // SAFETY: it only writes the handle.
            api.check(unsafe { api.cudnnCreate(&mut raw) })
                .map_err(|failure| Reason::Unavailable(failure.0).from_backend(NAME))?;
        }
        Ok(Self { api, raw, device, _current: current })
    }

    /// Makes its calls join `stream`.
    pub(crate) fn on(self, stream: Stream) -> Result<Self, Failure> {
        // SAFETY: the handle is this thread's alone, and `Stream` promises a live stream.
        self.api.check(unsafe { self.api.cudnnSetStream(self.raw, stream.as_raw()) })?;
        Ok(self)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        idle().push(Idle(self.device, self.raw));
    }
}
