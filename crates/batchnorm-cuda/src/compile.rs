//! Compiling the kernel with NVRTC, and loading it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use batchnorm_core::{Error, Reason, Result};
use cudarc::driver::{result, sys};
use cudarc::nvrtc;

use crate::gpu::{Driver, failure};
use crate::library::open_libraries;
use crate::variant::Variant;
use crate::{Gpu, NAME};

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
    /// The compute capabilities that it knows.
    targets: Vec<i32>,
}

/// What the driver loads, and what the compiler said of it.
struct Compiled {
    image: Vec<u8>,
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
    /// built for, and for 12. Before either it takes any `libnvrtc.so` that the loader finds.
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
            return Err(format!(
                "the loader's first NVRTC is {major}.{minor}, which does not suit a driver for \
                 CUDA {newest} (put another first in LD_LIBRARY_PATH)"
            ));
        }
        let mut count = 0;
        // SAFETY: the first writes the count, and the second that many numbers.
        let targets = unsafe {
            nvrtc::sys::nvrtcGetNumSupportedArchs(&mut count);
            let mut targets = vec![0; count as usize];
            nvrtc::sys::nvrtcGetSupportedArchs(targets.as_mut_ptr());
            targets
        };
        Ok(Self { version: [major, minor], targets })
    }

    /// Compiles for a compute capability, with `more` options. The error is the compiler's log.
    ///
    /// A GPU that is newer than the compiler gets PTX for the nearest older one, which the driver
    /// translates as it loads it.
    fn compile(
        &self,
        variant: &Variant,
        capability: u32,
        more: &[&str],
    ) -> Result<Compiled, String> {
        let fixed = ["--std=c++17", "--device-as-default-execution-space"].iter().chain(more);
        let older = self.targets.iter().map(|&it| it as u32).filter(|&it| it <= capability);
        let nearest = older.max().unwrap_or(capability);
        let native = nearest == capability;
        let target =
            format!("--gpu-architecture={}_{nearest}", if native { "sm" } else { "compute" });
        let options: Vec<_> =
            variant.definitions().chain(fixed.map(|it| it.to_string())).chain([target]).collect();
        let source = CString::new(SOURCE).expect("the source is text");
        let program = nvrtc::result::create_program(&source, Some(c"batchnorm.cu"))
            .map_err(|error| error.to_string())?;
        // SAFETY: the program lives until the last line, and each buffer has the size asked for.
        unsafe {
            let image = nvrtc::result::compile_program(program, &options).and_then(|()| {
                if !native {
                    return nvrtc::result::get_ptx(program).map(bytemuck::cast_vec);
                }
                let mut bytes = 0;
                nvrtc::sys::nvrtcGetCUBINSize(program, &mut bytes).result()?;
                let mut cubin = vec![0u8; bytes];
                nvrtc::sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
                Ok(cubin)
            });
            let log = nvrtc::result::get_program_log(program).unwrap_or_default();
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
            let log = log.to_string_lossy().into_owned();
            let _ = nvrtc::result::destroy_program(program);
            match image {
                Ok(image) => Ok(Compiled { image, log }),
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
        let image = compiled.map_err(|message| Error::Backend { backend: NAME, message })?.image;
        let _current = self.enter()?;
        let most_shared =
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: NVRTC made the image, and each handle comes from the call before.
        let load = || unsafe {
            let module = result::module::load_data(image.as_ptr().cast())?;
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

    /// The real NVRTC. If there is none, it says that the test is skipped.
    fn real_compiler() -> Option<Compiler> {
        let skip = |why| {
            assert!(batchnorm_core::setting("BATCHNORM_CUDA_PATH").is_none(), "{why}");
            let _ = writeln!(std::io::stderr(), "skipped compiling the kernel: {why}");
        };
        Compiler::load(u32::MAX).map_err(skip).ok()
    }

    #[test]
    fn a_gpu_that_is_newer_than_the_compiler_gets_ptx() {
        let Some(compiler) = real_compiler() else { return };
        let image =
            |capability| compiler.compile(&Variant::all()[0], capability, &[]).unwrap().image;
        assert!(image(90).starts_with(b"\x7fELF"));
        let ptx = CString::from_vec_with_nul(image(999)).unwrap().into_string().unwrap();
        let newest = compiler.targets.iter().max().unwrap();
        // A cooperative launch counts on the bound on registers.
        assert!(ptx.contains(&format!(".target sm_{newest}")) && ptx.contains(".minnctapersm"));
    }

    /// Compiles each variant for its GPUs.
    fn assert_no_spills(jobs: Vec<(Variant, u32)>) {
        let Some(compiler) = real_compiler() else { return };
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
        use crate::{shape::Lanes, variant::ActivationKind::Relu};
        let crowded = |it: &Variant| {
            it.dtype.size() == 2 && it.lanes == Lanes::Mixed && it.uniform && it.activation == Relu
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
