//! The variants that a GPU has loaded.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use batchnorm_core::{Error, Reason, Result};
use cudarc::driver::sys::CUfunction;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;

use super::cache::Entry;
use super::nvrtc::{Compiler, SOURCE};
use crate::device::{Context, NAME};
use crate::plan::Variant;

/// A loaded variant.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Module {
    pub(crate) batchnorm: CUfunction,
    /// It runs first in a call with a mask or lengths.
    pub(crate) pack_mask: CUfunction,
}

// SAFETY: the driver lets any thread launch a function, and these are never unloaded.
unsafe impl Send for Module {}
// SAFETY: as for `Send`.
unsafe impl Sync for Module {}

/// They stay for good, because a captured graph may refer to them, and there are only so many. Each
/// has a lock of its own, so that it is compiled once, beside others.
#[derive(Debug, Default)]
pub(crate) struct Modules(Mutex<HashMap<Variant, Arc<Mutex<Option<Module>>>>>);

impl Modules {
    /// A variant, loaded now if it is new to this GPU.
    pub(crate) fn get(&self, context: &Context, variant: &Variant) -> Result<Module> {
        let all = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = Arc::clone(all().entry(*variant).or_default());
        let mut loaded = entry.lock().unwrap_or_else(PoisonError::into_inner);
        match *loaded {
            Some(module) => Ok(module),
            None => Ok(*loaded.insert(build(context, variant)?)),
        }
    }
}

fn build(context: &Context, variant: &Variant) -> Result<Module> {
    let compiler = Compiler::get().map_err(|reason| reason.from_backend(NAME))?;
    let (capability, oldest) = (context.limits.capability, variant.oldest_capability());
    if capability < oldest {
        let (name, major, minor) = (&context.name, oldest / 10, oldest % 10);
        let why = format!("{name} is older than compute capability {major}.{minor}");
        return Err(Reason::Unavailable(why).from_backend(NAME));
    }
    let options = compiler.options(variant, capability);
    let entry = Entry::of((SOURCE, &options, compiler.version, capability));
    let kept = entry.as_ref().and_then(Entry::read);
    if let Some(Ok(module)) = kept.map(|image| load(context, &image)) {
        return Ok(module);
    }
    let compiled = compiler.compile(&options);
    let image = compiled.map_err(|message| Error::Backend { backend: NAME, message })?.image;
    let _ = entry.map(|entry| entry.write(&image));
    load(context, &image)
}

fn load(context: &Context, image: &[u8]) -> Result<Module> {
    let (_current, api) = (context.enter_primary()?, context.api);
    let check = |status| api.check("loading the kernel", status);
    let (mut module, mut batchnorm, mut pack_mask) = (null_mut(), null_mut(), null_mut());
    let most_shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let bytes = context.limits.shared_bytes_per_block as i32;
    // SAFETY: NVRTC made the image, and each handle comes from a call before.
    unsafe {
        check(api.cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
        check(api.cuModuleGetFunction(&mut batchnorm, module, c"batchnorm".as_ptr()))?;
        check(api.cuModuleGetFunction(&mut pack_mask, module, c"pack_mask".as_ptr()))?;
        check(api.cuFuncSetAttribute(batchnorm, most_shared, bytes))?;
    }
    Ok(Module { batchnorm, pack_mask })
}
