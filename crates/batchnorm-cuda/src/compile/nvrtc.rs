//! Compiling the kernel with NVRTC.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use batchnorm_core::{Reason, Result};
use cudarc::nvrtc::sys::{nvrtcProgram as Program, nvrtcResult as Status};

use crate::device::Driver;
use crate::device::library::{Files, Library};
use crate::plan::Variant;

/// The first major version that has all that the kernel uses.
const OLDEST_MAJOR: i32 = 12;

macro_rules! source {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../../kernels/", $file)),)*)
    };
}

/// Each file uses only those before it.
pub(super) const SOURCE: &str = source!(
    "platform.cuh",
    "generated.cuh",
    "elements.cuh",
    "activations.cuh",
    "mask.cuh",
    "channel.cuh",
    "steps.cuh",
    "offsets.cuh",
    "pivot.cuh",
    "team.cuh",
    "tile.cuh",
    "sweeps.cuh",
    "general.cuh",
    "pipeline.cuh",
    "kernel.cuh"
);

crate::functions! {
    struct Api {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> Status;
        fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> Status;
        fn nvrtcGetSupportedArchs(targets: *mut c_int) -> Status;
        fn nvrtcCreateProgram(
            program: *mut Program, source: *const c_char, name: *const c_char, header_count: c_int,
            headers: *const *const c_char, header_names: *const *const c_char,
        ) -> Status;
        fn nvrtcCompileProgram(program: Program, count: c_int, options: *const *const c_char) -> Status;
        fn nvrtcGetCUBINSize(program: Program, bytes: *mut usize) -> Status;
        fn nvrtcGetCUBIN(program: Program, to: *mut c_char) -> Status;
        fn nvrtcGetPTXSize(program: Program, bytes: *mut usize) -> Status;
        fn nvrtcGetPTX(program: Program, to: *mut c_char) -> Status;
        fn nvrtcGetProgramLogSize(program: Program, bytes: *mut usize) -> Status;
        fn nvrtcGetProgramLog(program: Program, to: *mut c_char) -> Status;
        fn nvrtcDestroyProgram(program: *mut Program) -> Status;
    }
}

/// NVRTC, once it is loaded.
#[derive(Debug)]
pub(crate) struct Compiler {
    api: Api,
    /// Major and minor.
    pub(crate) version: [i32; 2],
    /// The compute capabilities that it knows.
    targets: Vec<i32>,
}

/// What the driver loads, and what the compiler said of it.
pub(super) struct Compiled {
    pub(super) image: Vec<u8>,
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests look for spills"))]
    log: String,
}

impl Compiler {
    /// The compiler whose code this machine's driver runs.
    pub(crate) fn get() -> Result<&'static Self, Reason> {
        static COMPILER: OnceLock<Result<Compiler, String>> = OnceLock::new();
        let driver = Driver::get()?;
        let compiler = COMPILER.get_or_init(|| Self::load(driver.version / 1000));
        compiler.as_ref().map_err(|why| Reason::Unavailable(format!("no NVRTC: {why}")))
    }

    /// Loads an NVRTC of at most this major version.
    fn load(newest: i32) -> Result<Self, String> {
        let files = |major| Files {
            main: format!("libnvrtc.so.{major}"),
            landmark: "nvrtcVersion",
            // Some of NVIDIA's wheels cannot find their own built-ins.
            companions: vec![format!("libnvrtc-builtins.so.{major}.*")],
        };
        let versions: Vec<_> = (OLDEST_MAJOR..=newest).rev().map(files).collect();
        let [mut major, mut minor, mut count] = [0; 3];
        // SAFETY: this is NVIDIA's compiler, with its documented signatures. The last call writes
        // as many numbers as the one before has counted.
        unsafe {
            let api = Api::find(Library::open(&versions)?)?;
            api.nvrtcVersion(&mut major, &mut minor);
            api.nvrtcGetNumSupportedArchs(&mut count);
            let mut targets = vec![0; count as usize];
            api.nvrtcGetSupportedArchs(targets.as_mut_ptr());
            Ok(Self { api, version: [major, minor], targets })
        }
    }

    /// The options that compile a variant for a compute capability.
    ///
    /// A GPU that is newer than the compiler gets PTX for the nearest older one, which the driver
    /// translates as it loads it.
    pub(super) fn options(&self, variant: &Variant, capability: u32) -> Vec<String> {
        let older = self.targets.iter().map(|&it| it as u32).filter(|&it| it <= capability);
        let nearest = older.max().unwrap_or(capability);
        let kind = if nearest == capability { "sm" } else { "compute" };
        let definitions = variant.definitions().map(|(name, value)| format!("-D{name}={value}"));
        let fixed = ["--std=c++17", "--device-as-default-execution-space"].map(String::from);
        [&definitions[..], &fixed, &[format!("--gpu-architecture={kind}_{nearest}")]].concat()
    }

    /// The error is the compiler's log.
    pub(super) fn compile(&self, options: &[String]) -> Result<Compiled, String> {
        type Size = unsafe fn(&Api, Program, *mut usize) -> Status;
        type Content = unsafe fn(&Api, Program, *mut c_char) -> Status;
        let text = |text: &str| CString::new(text).expect("it has no zero byte");
        let (source, options) = (text(SOURCE), Vec::from_iter(options.iter().map(|it| text(it))));
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, name, mut program) = (&self.api, c"batchnorm.cu".as_ptr(), null_mut());
        // SAFETY: the strings outlive the calls, the program lives until it is destroyed, and each
        // buffer has the size that was asked for.
        unsafe {
            let status =
                api.nvrtcCreateProgram(&mut program, source.as_ptr(), name, 0, null(), null());
            if status != Status::NVRTC_SUCCESS {
                return Err(format!("{status:?}"));
            }
            let status =
                api.nvrtcCompileProgram(program, pointers.len() as c_int, pointers.as_ptr());
            let read = |size: Size, content: Content| {
                let mut bytes = 0;
                size(api, program, &mut bytes);
                let mut buffer = vec![0u8; bytes];
                (bytes > 0
                    && content(api, program, buffer.as_mut_ptr().cast()) == Status::NVRTC_SUCCESS)
                    .then_some(buffer)
            };
            // A virtual architecture has no CUBIN.
            let image = read(Api::nvrtcGetCUBINSize, Api::nvrtcGetCUBIN)
                .or_else(|| read(Api::nvrtcGetPTXSize, Api::nvrtcGetPTX));
            let log =
                read(Api::nvrtcGetProgramLogSize, Api::nvrtcGetProgramLog).unwrap_or_default();
            api.nvrtcDestroyProgram(&mut program);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into();
            match image.filter(|_| status == Status::NVRTC_SUCCESS) {
                Some(image) => Ok(Compiled { image, log }),
                None => Err(format!("{status:?}: {log}")),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rayon::prelude::*;

    use super::*;

    /// The real NVRTC. If there is none, it says that the test is skipped.
    fn real_compiler() -> Option<Compiler> {
        let skip = |why| {
            assert!(batchnorm_core::setting("BATCHNORM_CUDA_PATH").is_none(), "{why}");
            let _ = writeln!(std::io::stderr(), "skipped compiling the kernel: {why}");
        };
        Compiler::load(14).map_err(skip).ok()
    }

    #[test]
    fn a_gpu_that_is_newer_than_the_compiler_gets_ptx() {
        let Some(compiler) = real_compiler() else { return };
        let variant = Variant::all()[0];
        let image =
            |capability| compiler.compile(&compiler.options(&variant, capability)).unwrap().image;
        assert!(image(90).starts_with(b"\x7fELF"));
        let ptx = CString::from_vec_with_nul(image(999)).unwrap().into_string().unwrap();
        let newest = compiler.targets.iter().max().unwrap();
        // A cooperative launch counts on the bound on registers.
        assert!(ptx.contains(&format!(".target sm_{newest}")) && ptx.contains(".minnctapersm"));
    }

    /// `start_copy` in `platform.cuh` says why.
    #[test]
    fn no_asynchronous_copy_has_a_cache_hint() {
        let Some(compiler) = real_compiler() else { return };
        let variant = Variant::all().into_iter().find(|it| it.pipeline).unwrap();
        let ptx = compiler.compile(&compiler.options(&variant, 999)).unwrap().image;
        let ptx = String::from_utf8(ptx).unwrap();
        let copies = Vec::from_iter(ptx.lines().filter(|line| line.contains("cp.async.cg")));
        assert!(!copies.is_empty() && !copies.iter().any(|line| line.contains("cache_hint")));
    }

    /// Compiles each variant for its GPUs.
    fn assert_no_spills(jobs: Vec<(Variant, u32)>) {
        let Some(compiler) = real_compiler() else { return };
        // Beside a driver, newer compilers keep a cache, and say nothing of what they find in it.
        let mut options = vec!["--ptxas-options=-v"];
        options.extend((compiler.version >= [12, 9]).then_some("--no-cache"));
        let complain = |(variant, capability): &(Variant, u32)| {
            let mut all = compiler.options(variant, *capability);
            all.extend(options.iter().map(ToString::to_string));
            let log = compiler.compile(&all).map_or_else(|log| log, |it| it.log);
            let frames = log.matches("bytes stack frame").count();
            let empty = log.matches(" 0 bytes stack frame, 0 bytes spill stores").count();
            let clean = frames > 0 && empty == frames;
            let said =
                log.lines().filter(|line| !line.starts_with("ptxas info")).collect::<String>();
            (!clean || log.contains("warning"))
                .then(|| format!("sm_{capability} {variant:?}: {said}"))
        };
        let complaints: Vec<_> =
            jobs.par_iter().filter_map(complain).inspect(|it| println!("{it}")).collect();
        assert!(complaints.is_empty(), "{} of {} did not", complaints.len(), jobs.len());
    }

    /// Those with the most to hold in registers, and a spread of the rest.
    #[test]
    fn a_sample_of_variants_compiles_without_spills() {
        use batchnorm_core::{Activation, DType};

        use crate::plan::Lanes;
        let crowded = |it: &Variant| {
            (it.dtype, it.lanes, it.activation.get())
                == (DType::BF16, Lanes::Mixed, Activation::Relu)
                && it.uniform
                && it.reduces
                && !it.masked
        };
        let sample = Variant::all().into_iter().enumerate();
        let sample = sample.filter(|(index, it)| index % 97 == 0 || crowded(it));
        let capabilities = [90, 80, 90, 80, 75].into_iter().cycle();
        let jobs =
            sample.zip(capabilities).map(|((_, it), sm)| (it, sm.max(it.oldest_capability())));
        assert_no_spills(jobs.collect());
    }

    #[test]
    #[ignore = "takes about five minutes of CPU"]
    fn a_wide_sample_of_variants_compiles_without_spills() {
        // There are thousands. A prime stride keeps out of step with their options.
        let sample = Variant::all().into_iter().step_by(11);
        assert_no_spills(sample.zip([90, 80].into_iter().cycle()).collect());
    }
}
