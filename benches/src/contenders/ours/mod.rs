//! This library, through its public facade with the default settings.

use std::marker::PhantomData;

use anyhow::Result;
use batchnorm::{Arg, Buffer, BufferMut, Context, DType, Device, Layout, Op, Running, Saved};
use batchnorm::{Problem, SavedMut, SavedRef, Scalar, Tag, View, ViewMut};
use batchnorm_core::with_element;

use super::{Calls, Contender, Prepared, Program, Role, Sequence};
use crate::arena::Memory;
use crate::job::{EPSILON, Job, Layer, Place};
use crate::row::{Epilogue, Pass, Row, Variation};

mod allocating;

pub(super) const OURS: Contender =
    Contender { name: "ours", role: Role::Ours, program: Program::Rust(prepare), environment: &[] };

fn prepare<'m>(job: &Job, memory: &'m Memory) -> Result<Option<Box<dyn Prepared + 'm>>> {
    match job.layers[0].row.variation {
        Some(Variation::Allocating) => with_element!(job.dtype(), T => {
            Sequence::<allocating::Allocating<T>>::prepare(job, memory)
        }),
        _ => Sequence::<Ours>::prepare(job, memory),
    }
}

/// A layer's calls through [`batchnorm::run`]. Each makes its views anew, as a framework would.
#[derive(Debug)]
pub struct Ours<'m> {
    row: Row,
    buffers: Buffers<'m>,
    /// `None` until forward has run.
    saved: Option<Saved>,
    batches: u64,
    /// On a device, what stands for those two.
    lent: Option<Lent>,
}

/// A device's memory for the batch counter and the attachment.
#[derive(Debug)]
pub(crate) struct Lent {
    pub(crate) batches: *mut u64,
    pub(crate) attachment: *mut [u8],
    pub(crate) tag: Tag,
}

/// A layer's buffers, each at the index of its [`Arg`].
#[derive(Debug)]
struct Buffers<'m> {
    memory: Vec<(*mut u8, usize, DType)>,
    layouts: Vec<Layout>,
    device: Device,
    mapping: PhantomData<&'m Memory>,
}

impl Buffers<'_> {
    fn new(layer: &Layer, device: Device, address: impl Fn(Place) -> *mut u8) -> Result<Self> {
        let bind = |&arg: &Arg| {
            let dtype = layer.row.dtype_of(arg);
            match layer.place(arg) {
                Some(place) => (address(place), place.bytes / dtype.size(), dtype),
                None => (std::ptr::null_mut(), 0, dtype),
            }
        };
        let layouts = Arg::TENSORS.iter().map(|&arg| layer.row.layout_of(arg));
        Ok(Self {
            memory: Arg::ALL.iter().map(bind).collect(),
            layouts: layouts.collect::<Result<_, _>>()?,
            device,
            mapping: PhantomData,
        })
    }

    fn read(&self, arg: Arg) -> Buffer<'_> {
        let (address, len, dtype) = self.memory[arg as usize];
        // SAFETY: it is mapped for `'m`, and no op here both reads and writes a buffer.
        unsafe { Buffer::from_raw_parts(address, len, dtype, self.device) }
    }

    fn write(&self, arg: Arg) -> BufferMut<'_> {
        let (address, len, dtype) = self.memory[arg as usize];
        // SAFETY: it is mapped for `'m`, and no op here names a buffer that it writes twice.
        unsafe { BufferMut::from_raw_parts(address, len, dtype, self.device) }
    }

    fn view(&self, arg: Arg) -> batchnorm::Result<View<'_>> {
        View::new(self.read(arg), &self.layouts[arg as usize])
    }

    fn view_mut(&self, arg: Arg) -> batchnorm::Result<ViewMut<'_>> {
        ViewMut::new(self.write(arg), &self.layouts[arg as usize])
    }
}

impl<'m> Ours<'m> {
    fn bind(layer: &Layer, memory: &'m Memory) -> Result<Self> {
        Self::on_device(layer, Device::Host, |place| memory.address(place), None)
    }

    /// Binds buffers on any device. They, and what is lent, must last as long as it is used.
    pub(crate) fn on_device(
        layer: &Layer,
        device: Device,
        address: impl Fn(Place) -> *mut u8,
        lent: Option<Lent>,
    ) -> Result<Self> {
        let (row, buffers) = (layer.row.clone(), Buffers::new(layer, device, address)?);
        Ok(Self { row, buffers, saved: None, batches: 0, lent })
    }

    /// The problem of a layer's row, without running anything.
    pub(crate) fn problem(layer: &Layer, memory: &'m Memory) -> Result<Problem> {
        Ok(Self::bind(layer, memory)?.op(layer.row.pass)?.problem()?)
    }

    /// The whole call of a pass.
    #[inline]
    pub(crate) fn op(&mut self, pass: Pass) -> batchnorm::Result<Op<'_>> {
        use Arg::{
            DResidual, DScale, DShift, Dx, Dy, Mean, Residual, RunningMean, RunningVariance,
        };
        use Arg::{Scale, Shift, Variance, X, Y};
        let Self { row, buffers, saved, batches, lent } = self;
        let in_place = row.variation == Some(Variation::InPlace) && pass == row.pass;
        let (mean, variance) = (buffers.read(Mean), buffers.read(Variance));
        let dy = || match in_place {
            true => buffers.view_mut(Dy).map(batchnorm::Dy::ReplaceWithDx),
            false => buffers.view(Dy).map(batchnorm::Dy::Keep),
        };
        let mut op = match pass {
            Pass::Inference if in_place => {
                Op::inference_in_place(buffers.view_mut(X)?, mean, variance)
            }
            Pass::Inference => {
                Op::inference(buffers.view(X)?, buffers.view_mut(Y)?, mean, variance)
            }
            Pass::Forward => {
                let running =
                    Running::new(buffers.write(RunningMean), buffers.write(RunningVariance));
                let op = Op::forward(buffers.view(X)?, buffers.view_mut(Y)?);
                match lent {
                    None => op.update(running.batches(batches)).save(saved.get_or_insert_default()),
                    Some(Lent { batches, attachment: bytes, tag }) => {
                        // SAFETY: both are on the device, and for this op alone.
                        let [batches, bytes] = unsafe {
                            [
                                (batches.cast(), 1, Scalar::U64),
                                (bytes.cast(), bytes.len(), Scalar::U8),
                            ]
                            .map(|(at, len, it)| {
                                BufferMut::from_raw_parts(at, len, it, buffers.device)
                            })
                        };
                        let saved =
                            SavedMut::lent_with_attachment(buffers.write(Arg::Saved), bytes, tag);
                        op.update(running.batches(batches)).save(saved)
                    }
                }
            }
            Pass::Backward => {
                // On the host, only `problem` lends statistics. They pass validation unread.
                let lent = || match *lent {
                    None => SavedRef::lent(buffers.read(Arg::Saved)),
                    Some(Lent { attachment: bytes, tag, .. }) => {
                        // SAFETY: it is on the device, and this op only reads it.
                        let bytes = unsafe {
                            Buffer::from_raw_parts(
                                bytes.cast(),
                                bytes.len(),
                                Scalar::U8,
                                buffers.device,
                            )
                        };
                        SavedRef::lent_with_attachment(buffers.read(Arg::Saved), bytes, tag)
                    }
                };
                Op::backward(buffers.view(X)?, dy()?, saved.as_ref().map_or_else(lent, Into::into))
            }
            Pass::FrozenBackward => Op::frozen_backward(buffers.view(X)?, dy()?, mean, variance),
        };
        if pass.is_backward() {
            op = op
                .output(buffers.view(Y)?)
                .dscale(buffers.write(DScale))
                .dshift(buffers.write(DShift));
            if !in_place {
                op = op.dx(buffers.view_mut(Dx)?);
            }
            if row.epilogue == Epilogue::AddRelu {
                op = op.dresidual(buffers.view_mut(DResidual)?);
            }
        } else if row.epilogue == Epilogue::AddRelu {
            op = op.residual(buffers.view(Residual)?);
        }
        let op = op.scale(buffers.read(Scale)).shift(buffers.read(Shift));
        Ok(op.epsilon(EPSILON).activation(row.epilogue.activation()))
    }
}

impl<'m> Calls<'m> for Ours<'m> {
    fn new(layer: &Layer, memory: &'m Memory) -> Result<Option<Self>> {
        Self::bind(layer, memory).map(Some)
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        if self.row.variation == Some(Variation::FirstCall) {
            Context::global()?.clear_cache();
        }
        Ok(batchnorm::run(self.op(pass)?)?)
    }

    fn implementation(&mut self, pass: Pass) -> Result<String> {
        let plan = batchnorm::plan(&self.op(pass)?)?;
        Ok(format!("{} {}", plan.backend(), plan.kernel()))
    }
}
