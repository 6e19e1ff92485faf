//! A compiler whose output is its options. The shim already holds the source, for every variant.

use std::ffi::{CStr, c_char, c_int};

use cudarc::nvrtc::sys::{self, nvrtcProgram as Program, nvrtcResult as Status};

use super::require;

pub(super) const MAJOR: c_int = (cudarc::driver::sys::CUDA_VERSION / 1000) as c_int;

const TARGETS: [c_int; 3] = [75, 80, 90];

unsafe fn image<'a>(program: Program) -> &'a mut Vec<u8> {
    &mut *program.cast()
}

#[derive(PartialEq)]
pub(super) enum Code {
    Machine,
    Ptx,
}

/// What an image holds, and for which compute capability.
pub(super) fn target(image: &[u8]) -> (Code, u32) {
    let options = String::from_utf8_lossy(image);
    let name = options.split([' ', '\0']).find_map(|it| it.strip_prefix("--gpu-architecture="));
    let (code, capability) = name.and_then(|it| it.split_once('_')).expect("a target is named");
    (if code == "sm" { Code::Machine } else { Code::Ptx }, capability.parse().expect("a number"))
}

/// It is empty for a virtual architecture.
unsafe fn cubin<'a>(program: Program) -> &'a [u8] {
    if target(image(program)).0 == Code::Machine { image(program) } else { &[] }
}

library! {
    Status = Status::NVRTC_SUCCESS;

    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) {
        // No real one has this version, so neither takes the other's images from a cache.
        (*major, *minor) = (MAJOR, 99);
    }

    fn nvrtcGetNumSupportedArchs(count: *mut c_int) {
        *count = TARGETS.len() as c_int;
    }

    fn nvrtcGetSupportedArchs(targets: *mut c_int) {
        targets.copy_from(TARGETS.as_ptr(), TARGETS.len());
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
        let known = TARGETS.contains(&(target(image(program)).1 as c_int));
        require(known, Status::NVRTC_ERROR_INVALID_OPTION, "it must know the architecture")?;
        image(program).push(0);
    }

    fn nvrtcGetCUBINSize(program: Program, bytes: *mut usize) {
        *bytes = cubin(program).len();
    }

    fn nvrtcGetCUBIN(program: Program, to: *mut c_char) {
        to.copy_from(cubin(program).as_ptr().cast(), cubin(program).len());
    }

    fn nvrtcGetPTXSize(program: Program, bytes: *mut usize) {
        *bytes = image(program).len();
    }

    fn nvrtcGetPTX(program: Program, to: *mut c_char) {
        to.copy_from(image(program).as_ptr().cast(), image(program).len());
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
