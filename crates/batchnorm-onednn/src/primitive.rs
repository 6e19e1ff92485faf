//! A primitive, the memory objects that it runs on, and the cache of primitives.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use batchnorm_core::{Cache, Result};
use batchnorm_onednn_sys as sys;

use crate::PrimitiveKey;
use crate::descriptor::Descriptor;
use crate::ffi::{Owned, check};
use crate::threads::FixedThreads;

pub(crate) type Primitives = Cache<PrimitiveKey, Arc<Primitive>>;

/// The primitive of `key`, from the cache or else made and put there.
#[inline]
pub(crate) fn cached(cache: &Primitives, key: &PrimitiveKey) -> Result<Arc<Primitive>> {
    cache.get_or_try_insert(key, || {
        let forward = key.forward().and_then(|forward| cache.get(&forward));
        Primitive::new(key, forward.as_deref()).map(Arc::new)
    })
}

/// Compiled code for one key. Any number of threads can run it at once.
#[derive(Debug)]
pub struct Primitive {
    handle: Owned<sys::dnnl_primitive>,
    descriptor: Descriptor,
    arguments: &'static [u32],
    scratchpad_bytes: usize,
    /// Memory objects cost about as much to make as a small call does to run, so calls hand theirs
    /// on. There are as many sets as there have been calls at once.
    idle: Mutex<Vec<Bindings>>,
}

impl Primitive {
    /// Makes the primitive. A backward one takes its hint from `forward`, and does without if there
    /// is none.
    pub fn new(key: &PrimitiveKey, forward: Option<&Self>) -> Result<Self> {
        let descriptor = Descriptor::new(key, forward.map(|forward| &forward.descriptor))?;
        let _threads = FixedThreads::hold(key.threads)?;
        // SAFETY: it creates a primitive from a live descriptor.
        let handle =
            unsafe { Owned::new(|out| sys::dnnl_primitive_create(out, descriptor.handle.raw())) }?;
        Ok(Self {
            handle,
            arguments: key.operation.arguments(),
            scratchpad_bytes: descriptor.bytes(sys::DNNL_ARG_SCRATCHPAD),
            descriptor,
            idle: Mutex::default(),
        })
    }

    /// oneDNN's name for the code that runs, such as `bnorm_jit:avx512_core`.
    pub fn implementation(&self) -> Result<String> {
        self.descriptor.implementation()
    }

    /// The size of its scratchpad.
    pub fn scratchpad_bytes(&self) -> usize {
        self.scratchpad_bytes
    }

    /// The size of its workspace, which is the ReLU's mask.
    pub fn workspace_bytes(&self) -> usize {
        self.descriptor.bytes(sys::DNNL_ARG_WORKSPACE)
    }

    /// A new set of memory objects for it, which point nowhere yet.
    pub fn bindings(&self) -> Result<Bindings> {
        let engine = self.descriptor.engine.raw();
        let flags = sys::dnnl_stream_default_flags;
        // SAFETY: it creates a stream on the live engine.
        let stream = unsafe { Owned::new(|out| sys::dnnl_stream_create(out, engine, flags)) }?;
        let mut bindings = Bindings { stream, memories: Vec::new(), arguments: Vec::new() };
        for &argument in self.arguments.iter().chain(&[sys::DNNL_ARG_SCRATCHPAD]) {
            let layout = self.descriptor.memory(argument);
            // SAFETY: it creates a memory object, which for a null address allocates no buffer.
            let create = |out| unsafe { sys::dnnl_memory_create(out, layout, engine, null_mut()) };
            let needed = self.descriptor.bytes(argument) > 0;
            // SAFETY: as just said.
            let memory = needed.then(|| unsafe { Owned::new(create) }).transpose()?;
            bindings.arguments.extend(
                memory
                    .iter()
                    .map(|it| sys::dnnl_exec_arg_t { arg: argument as _, memory: it.raw() }),
            );
            bindings.memories.push(memory);
        }
        Ok(bindings)
    }

    /// Runs it, and returns when the work is done.
    ///
    /// # Safety
    ///
    /// `bindings` must be its own, and bound to memory that is as large as the key implies and that
    /// nothing else writes, or reads where this writes. OpenMP must grant the key's threads.
    #[inline]
    pub unsafe fn execute(&self, bindings: &mut Bindings) -> Result<()> {
        let Bindings { stream, arguments, .. } = bindings;
        let (count, arguments) = (arguments.len() as i32, arguments.as_ptr());
        // SAFETY: the caller answers for the addresses, and the stream is this call's alone.
        let status = unsafe {
            sys::dnnl_primitive_execute(self.handle.raw(), stream.raw(), count, arguments)
        };
        check(status, "execute")
    }

    /// [`Self::execute`] on these addresses.
    ///
    /// # Safety
    ///
    /// As for [`Self::execute`].
    #[inline]
    pub(crate) unsafe fn run(&self, addresses: impl Iterator<Item = *mut u8>) -> Result<()> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = idle().pop();
        let mut bindings = spare.map_or_else(|| self.bindings(), Ok)?;
        bindings.bind(addresses)?;
        // SAFETY: the bindings are this primitive's, and the caller answers for the addresses.
        unsafe { self.execute(&mut bindings) }?;
        idle().push(bindings);
        Ok(())
    }
}

/// What one call of a primitive has to itself: a stream, and a memory object for each argument.
#[derive(Debug)]
pub struct Bindings {
    stream: Owned<sys::dnnl_stream>,
    /// `None` for a workspace or a scratchpad that the primitive does not have.
    memories: Vec<Option<Owned<sys::dnnl_memory>>>,
    arguments: Vec<sys::dnnl_exec_arg_t>,
}

// SAFETY: the pointers in `arguments` are those of `memories`, which move along.
unsafe impl Send for Bindings {}

impl Bindings {
    /// Points the memory objects at the addresses that the operation lists, and the scratchpad.
    #[inline]
    pub fn bind(&mut self, addresses: impl IntoIterator<Item = *mut u8>) -> Result<()> {
        for (memory, address) in self.memories.iter().zip(addresses) {
            let Some(memory) = memory else { continue };
            // SAFETY: the object is live and not shared. Since version 3 this touches no data.
            let status = unsafe { sys::dnnl_memory_set_data_handle(memory.raw(), address.cast()) };
            check(status, "bind")?;
        }
        Ok(())
    }
}
