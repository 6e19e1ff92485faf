//! Compiling the kernel with NVRTC, and loading it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use batchnorm_core::{Error, Reason, Result};
use cudarc::driver::{result, sys};
use cudarc::nvrtc::{self, result::NvrtcError};

use crate::gpu::{Driver, failure};
use crate::variant::Variant;
use crate::{Gpu, NAME, open_libraries};

/// The oldest GPUs that every supported NVRTC compiles for.
const OLDEST_CAPABILITY: u32 = 75;

macro_rules! source {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../kernels/", $file)),)*)
    };
}

const SOURCE: &str = source!(
    "platform.cuh",
    "params.cuh",
    "elements.cuh",
    "channel.cuh",
    "tile.cuh",
    "reduce.cuh",
    "steps.cuh",
    "passes.cuh"
);

/// NVRTC, once it is loaded.
#[derive(Debug)]
pub(crate) struct Compiler {
    /// Major and minor.
    pub(crate) version: [i32; 2],
}

/// Machine code, and what the compiler said of it.
struct Compiled {
    cubin: Vec<u8>,
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests look for spills"))]
    log: String,
}

impl Compiler {
    /// The compiler whose code this machine's driver runs.
    pub(crate) fn get() -> Result<&'static Self, Reason> {
        static COMPILER: OnceLock<Result<Compiler, String>> = OnceLock::new();
        let driver = Driver::get()?;
        let compiler = COMPILER.get_or_init(|| Self::load(driver.version as u32 / 1000));
        compiler.as_ref().map_err(|why| Reason::Unavailable(why.clone()))
    }

    /// Loads an NVRTC of at most this major version. cudarc looks only for the version that it was
    /// built for, and for 12.
    fn load(newest: u32) -> Result<Self, String> {
        let open = |major: u32| {
            // Some of NVIDIA's wheels cannot find their own built-ins.
            let builtins = format!("libnvrtc-builtins.so.{major}.*");
            open_libraries(&[&builtins, &format!("libnvrtc.so.{major}")])
        };
        let built = sys::CUDA_VERSION / 1000;
        let opened = open(if built <= newest { built } else { 12 });
        opened.or_else(|why| open(12).map_err(|_| format!("no NVRTC: {why}")))?;
        let [mut major, mut minor] = [0; 2];
        // SAFETY: it only writes the version.
        unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
        if !(12..=newest).contains(&(major as u32)) {
            return Err(format!("NVRTC {major}.{minor} does not suit a driver for CUDA {newest}"));
        }
        Ok(Self { version: [major, minor] })
    }

    /// Compiles for a compute capability, with `more` options. The error is the compiler's log.
    fn compile(
        &self,
        variant: &Variant,
        capability: u32,
        more: &[&str],
    ) -> Result<Compiled, String> {
        let fixed = ["--std=c++17", "--device-as-default-execution-space"].iter().chain(more);
        let target = format!("--gpu-architecture=sm_{capability}");
        let options: Vec<_> =
            variant.definitions().chain(fixed.map(|it| it.to_string())).chain([target]).collect();
        let source = CString::new(SOURCE).expect("the source is text");
        let program = nvrtc::result::create_program(&source, Some(c"batchnorm.cu"))
            .map_err(|error| error.to_string())?;
        // SAFETY: the program lives until the last line, and each buffer has the size asked for.
        unsafe {
            let cubin = nvrtc::result::compile_program(program, &options).and_then(|()| {
                let mut bytes = 0;
                nvrtc::sys::nvrtcGetCUBINSize(program, &mut bytes).result()?;
                let mut cubin = vec![0u8; bytes];
                nvrtc::sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
                Ok::<_, NvrtcError>(cubin)
            });
            let log = nvrtc::result::get_program_log(program).unwrap_or_default();
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
            let log = log.to_string_lossy().into_owned();
            let _ = nvrtc::result::destroy_program(program);
            match cubin {
                Ok(cubin) => Ok(Compiled { cubin, log }),
                Err(error) => Err(format!("{error}: {log}")),
            }
        }
    }
}

/// A loaded variant of the kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function(pub(crate) sys::CUfunction);

// SAFETY: the driver lets any thread launch a function, and this one is never unloaded.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

/// The variants that a GPU has loaded. They stay for good, because a captured graph may refer to
/// them, and there are only so many. Each has a lock of its own, so that it is compiled once.
#[derive(Debug, Default)]
pub(crate) struct Functions(Mutex<HashMap<Variant, Arc<Mutex<Option<Function>>>>>);

impl Gpu {
    /// A variant of the kernel, compiled now if it is new to this GPU.
    pub(crate) fn function(&self, variant: &Variant) -> Result<Function> {
        let all = || self.functions.0.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = Arc::clone(all().entry(*variant).or_default());
        let mut loaded = entry.lock().unwrap_or_else(PoisonError::into_inner);
        match *loaded {
            Some(function) => Ok(function),
            None => Ok(*loaded.insert(self.load(variant)?)),
        }
    }

    fn load(&self, variant: &Variant) -> Result<Function> {
        let compiler = Compiler::get().map_err(|reason| reason.from_backend(NAME))?;
        if self.capability() < OLDEST_CAPABILITY {
            let why = format!("{} is older than compute capability 7.5", self.name());
            return Err(Reason::Unavailable(why).from_backend(NAME));
        }
        let compiled = compiler.compile(variant, self.capability(), &[]);
        let cubin = compiled.map_err(|message| Error::Backend { backend: NAME, message })?.cubin;
        let _current = self.enter()?;
        let most_shared =
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: NVRTC made the image, and each handle comes from the call before.
        let load = || unsafe {
            let module = result::module::load_data(cubin.as_ptr().cast())?;
            let function = result::module::get_function(module, c"batchnorm".into())?;
            let bytes = self.limits.shared_bytes_per_block as i32;
            result::function::set_function_attribute(function, most_shared, bytes)?;
            Ok(Function(function))
        };
        load().map_err(failure("loading the kernel"))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rayon::prelude::*;

    use super::*;

    /// Compiles each variant for its GPUs with the real NVRTC.
    fn assert_no_spills(jobs: Vec<(Variant, u32)>) {
        let compiler = match Compiler::load(u32::MAX) {
            Ok(compiler) => compiler,
            Err(why) => {
                assert!(batchnorm_core::setting("BATCHNORM_CUDA_PATH").is_none(), "{why}");
                let _ = writeln!(std::io::stderr(), "skipped compiling the kernel: {why}");
                return;
            }
        };
        // Beside a driver, newer compilers keep a cache, and say nothing of what they find in it.
        let mut options = vec!["--ptxas-options=-v"];
        options.extend((compiler.version >= [12, 9]).then_some("--no-cache"));
        let complain = |(variant, capability): &(Variant, u32)| {
            let log = compiler
                .compile(variant, *capability, &options)
                .map_or_else(|log| log, |it| it.log);
            let clean = log.contains(" 0 bytes stack frame, 0 bytes spill stores");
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
        use crate::{shape::Lanes, variant::Function::Relu};
        let crowded = |it: &Variant| {
            it.dtype.size() == 2 && it.lanes == Lanes::Mixed && it.uniform && it.function == Relu
        };
        let sample = Variant::all().into_iter().enumerate();
        let sample = sample.filter(|(index, it)| index % 23 == 0 || crowded(it));
        let capabilities = [90, 80, 90, 80, 75].into_iter().cycle();
        assert_no_spills(sample.map(|(_, it)| it).zip(capabilities).collect());
    }

    #[test]
    #[ignore = "takes about ten minutes of CPU"]
    fn every_variant_compiles_without_spills() {
        assert_no_spills(
            itertools::iproduct!([90, 80], Variant::all().into_iter().rev())
                .map(|(sm, it)| (it, sm))
                .collect(),
        );
    }
}
