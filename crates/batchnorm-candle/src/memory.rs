//! candle's storage as the library's buffers. Only this module and `cuda` know the device.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use batchnorm::memory::advise_huge_pages;
use batchnorm::{Buffer, BufferMut, Layout, Stream, View};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Error, Result, Shape, Storage, Tensor, WithDType, bail};

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::types::with_type;

pub(crate) const CHANNEL_AXIS: usize = 1;

/// Evaluates `$body` with `$values` as the vector of an [`Output`].
macro_rules! with_vec {
    ($storage:expr, $values:ident => $body:expr) => {
        match $storage {
            CpuStorage::F32($values) => $body,
            CpuStorage::F64($values) => $body,
            CpuStorage::F16($values) => $body,
            CpuStorage::BF16($values) => $body,
            CpuStorage::U8($values) => $body,
            _ => unreachable!("`with_type` has no other type"),
        }
    };
}

pub(crate) fn wrap<T>(result: batchnorm::Result<T>) -> Result<T> {
    result.map_err(Error::wrap)
}

/// The storage of a tensor, as a custom op is given it.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Cpu(&'a CpuStorage),
    #[cfg(feature = "cuda")]
    Cuda(&'a candle_core::CudaStorage),
}

impl Source<'_> {
    /// Where the work on it is queued.
    pub(crate) fn stream(self) -> Stream {
        match self {
            Self::Cpu(_) => Stream::default(),
            #[cfg(feature = "cuda")]
            Self::Cuda(storage) => cuda::stream(storage),
        }
    }
}

/// A tensor that is lent to a call. It must not be dropped before the call is queued.
pub(crate) struct Input<'a> {
    pub(crate) source: Source<'a>,
    pub(crate) buffer: Buffer<'a>,
    strides: &'a candle_core::Layout,
    #[cfg(feature = "cuda")]
    _reading: Option<cuda::Reading<'a>>,
}

impl<'a> Input<'a> {
    pub(crate) fn new(source: Source<'a>, strides: &'a candle_core::Layout) -> Result<Self> {
        #[cfg(feature = "cuda")]
        let mut _reading = None;
        let buffer = match source {
            Source::Cpu(storage) => {
                let dtype = candle_core::backend::BackendStorage::dtype(storage);
                with_type!(dtype, T => storage.as_slice::<T>()?.into())
            }
            #[cfg(feature = "cuda")]
            Source::Cuda(storage) => cuda::read(storage, &mut _reading)?,
        };
        // An empty slice of a tensor can start past its end.
        let buffer = part(buffer, strides.start_offset().min(buffer.len())..buffer.len());
        Ok(Self {
            source,
            buffer,
            strides,
            #[cfg(feature = "cuda")]
            _reading,
        })
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        wrap(Layout::strided(self.strides.dims(), self.strides.stride(), CHANNEL_AXIS))
    }

    pub(crate) fn view<'v>(&'v self, layout: &'v Layout) -> Result<View<'v>> {
        wrap(View::new(self.buffer, layout))
    }

    /// The two per-channel arrays that it was joined from.
    pub(crate) fn halves(&self) -> [Buffer<'_>; 2] {
        let len = self.buffer.len();
        [0..len / 2, len / 2..len].map(|range| part(self.buffer, range))
    }
}

fn part(whole: Buffer, range: std::ops::Range<usize>) -> Buffer {
    assert!(range.start <= range.end && range.end <= whole.len());
    let start = whole.address().wrapping_add(range.start * whole.scalar().size());
    // SAFETY: it is within the whole, and has its lifetime.
    unsafe { Buffer::from_raw_parts(start, range.len(), whole.scalar(), whole.device()) }
}

/// A tensor's storage, locked for reading.
pub(crate) struct Locked<'t, Guard>(Rc<Guard>, &'t candle_core::Layout);

/// Locks each storage once. Unlike candle's own ops, a second lock from here would queue behind a
/// waiting `Var::set`, which waits for the first.
pub(crate) fn lock<const N: usize>(
    tensors: [&Tensor; N],
) -> [Locked<'_, impl Deref<Target = Storage>>; N] {
    let mut guards = BTreeMap::new();
    let tensors = tensors.map(|it| (it, std::ptr::from_ref(&*it.storage_and_layout().0)));
    tensors.map(|(tensor, address)| {
        let guard = guards.entry(address).or_insert_with(|| Rc::new(tensor.storage_and_layout().0));
        Locked(Rc::clone(guard), tensor.layout())
    })
}

impl<Guard: Deref<Target = Storage>> Locked<'_, Guard> {
    pub(crate) fn input(&self) -> Result<Input<'_>> {
        match &**self.0 {
            Storage::Cpu(storage) => Input::new(Source::Cpu(storage), self.1),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => Input::new(Source::Cuda(storage), self.1),
            other => {
                bail!("a batch-norm tensor is on {:?}, away from x", other.device().location())
            }
        }
    }
}

/// Memory from candle's allocator for a call to write. It is not cleared first, which would take
/// half as long again as inference.
pub(crate) struct Output {
    storage: Storage,
    pub(crate) len: usize,
}

impl Output {
    /// Room for `len` values, on the device of `beside`.
    pub(crate) fn new(beside: Source, dtype: DType, len: usize) -> Result<Self> {
        let storage = match beside {
            Source::Cpu(_) => Storage::Cpu(with_type!(dtype, T => {
                let mut values = Vec::new();
                values.try_reserve_exact(len).map_err(Error::wrap)?;
                advise_huge_pages(values.spare_capacity_mut());
                T::to_cpu_storage_owned(values)
            })),
            #[cfg(feature = "cuda")]
            Source::Cuda(storage) => Storage::Cuda(cuda::allocate(storage, dtype, len)?),
        };
        Ok(Self { storage, len })
    }

    /// # Safety
    ///
    /// The call must only write it.
    pub(crate) unsafe fn buffer(&mut self) -> Result<BufferMut<'_>> {
        match &mut self.storage {
            // SAFETY: the caller's promise.
            Storage::Cpu(storage) => Ok(with_vec!(storage, values => unsafe {
                BufferMut::from_uninit(&mut values.spare_capacity_mut()[..self.len])
            })),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => cuda::write(storage),
            _ => unreachable!("`new` makes no other storage"),
        }
    }

    /// Like [`Self::buffer`], for per-channel arrays and the workspace, which are small enough to be
    /// cleared on the host.
    pub(crate) fn cleared(&mut self) -> Result<BufferMut<'_>> {
        match &mut self.storage {
            Storage::Cpu(storage) => Ok(with_vec!(storage, values => {
                values.resize(self.len, Default::default());
                values.into()
            })),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => cuda::write(storage),
            _ => unreachable!("`new` makes no other storage"),
        }
    }

    /// [`Self::cleared`] as two arrays.
    pub(crate) fn halves(&mut self) -> Result<[BufferMut<'_>; 2]> {
        let whole = self.cleared()?;
        let (whole, len) = (whole.as_buffer(), whole.as_buffer().len());
        Ok([0..len / 2, len / 2..len].map(|range| {
            let it = part(whole, range);
            // SAFETY: the halves are apart, and of memory that is borrowed to be written.
            unsafe {
                BufferMut::from_raw_parts(
                    it.address().cast_mut(),
                    it.len(),
                    it.scalar(),
                    it.device(),
                )
            }
        }))
    }

    /// # Safety
    ///
    /// It was cleared, or a call that had it as an output has succeeded.
    pub(crate) unsafe fn into_storage(mut self) -> Result<Storage> {
        match &mut self.storage {
            Storage::Cpu(storage) => with_vec!(storage, values => {
                // SAFETY: by the caller's promise, that many values are initialised.
                unsafe { values.set_len(self.len) }
            }),
            // This tells candle's other streams of the write that was just queued.
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => cuda::write(storage).map(drop)?,
            _ => {}
        }
        Ok(self.storage)
    }

    /// # Safety
    ///
    /// That of [`Self::into_storage`].
    pub(crate) unsafe fn into_tensor(self, shape: impl Into<Shape>) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        Ok(Tensor::from_storage(unsafe { self.into_storage() }?, shape, BackpropOp::none(), false))
    }
}
