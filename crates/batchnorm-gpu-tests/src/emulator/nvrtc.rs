//! A compiler whose output is its options. The shim already holds the source, for every variant.

use std::ffi::{CStr, c_char, c_int};

use cudarc::nvrtc::sys::{self, nvrtcProgram as Program, nvrtcResult as Status};

pub(super) const MAJOR: c_int = (cudarc::driver::sys::CUDA_VERSION / 1000) as c_int;

unsafe fn image<'a>(program: Program) -> &'a mut Vec<u8> {
    &mut *program.cast()
}

library! {
    Status = Status::NVRTC_SUCCESS;

    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) {
        (*major, *minor) = (MAJOR, 0);
    }

    fn nvrtcCreateProgram(
        program: *mut Program, _: *const c_char, _: *const c_char,
        _: c_int, _: *const *const c_char, _: *const *const c_char,
    ) {
        *program = Box::into_raw(Box::<Vec<u8>>::default()).cast();
    }

    fn nvrtcCompileProgram(program: Program, count: c_int, options: *const *const c_char) {
        let option = |index| CStr::from_ptr(*options.add(index)).to_bytes();
        *image(program) = (0..count as usize).map(option).collect::<Vec<_>>().join(&b' ');
        image(program).push(0);
    }

    fn nvrtcGetCUBINSize(program: Program, bytes: *mut usize) {
        *bytes = image(program).len();
    }

    fn nvrtcGetCUBIN(program: Program, cubin: *mut c_char) {
        cubin.copy_from(image(program).as_ptr().cast(), image(program).len());
    }

    fn nvrtcGetProgramLogSize(_: Program, bytes: *mut usize) {
        *bytes = 1;
    }

    fn nvrtcGetProgramLog(_: Program, log: *mut c_char) {
        *log = 0;
    }

    fn nvrtcDestroyProgram(program: *mut Program) {
        drop(Box::from_raw(image(*program)));
    }
}
