//! What a training forward pass leaves for backward.

use super::record::{ForwardRecord, changed};
use crate::activation::Derivative;
use crate::error::{Invalid, Result};
use crate::memory::{Buffer, BufferMut, try_resize};
use crate::problem::Problem;
use crate::types::{Arg, DType, Moments, Param, SavedArray};

/// The parameters of which a [`Saved`] keeps copies, after its statistics.
const COPIED: [Arg; 2] = [Arg::Scale, Arg::Shift];

/// All that backward takes from a forward call, in host memory of its own: the batch's statistics,
/// the [record](ForwardRecord) of the call, and copies of its scale and shift. It is valid on any
/// host backend.
///
/// Forward sizes it, and reuses its memory on the next call. To use memory of your own, or a GPU's,
/// see [`SavedMut::lent`].
#[derive(Clone, Debug, Default)]
pub struct Saved {
    /// The `SavedArray`s and then `COPIED`, in f64 units, which are aligned for either parameter type.
    arrays: Vec<f64>,
    pub(crate) workspace: Vec<u8>,
    pub(crate) record: ForwardRecord,
    /// The parameter type and the number of channels, once forward has filled it.
    shape: Option<(DType, usize)>,
    /// Which of `COPIED` backward reads.
    copied: [bool; COPIED.len()],
    /// What a split call normalised by.
    moments: Option<Vec<Moments>>,
}

impl Saved {
    /// An empty one, for a forward call to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// One of the arrays. `None` before a forward call, if its parameters were not `P`, or if it
    /// left [moments](Self::moments).
    pub fn array<P: Param>(&self, array: SavedArray) -> Option<&[P]> {
        let (_, channels) = self.shape.filter(|it| it.0 == P::DTYPE && self.moments.is_none())?;
        Some(&bytemuck::cast_slice(&self.arrays)[array as usize * channels..][..channels])
    }

    /// What a synchronised forward call leaves in place of the arrays: the joined batch's moments.
    pub fn moments(&self) -> Option<&[Moments]> {
        self.moments.as_deref()
    }

    /// The record of the forward call that filled it. It may lack checksums of the scale and the
    /// shift, since this has copies of them.
    pub fn record(&self) -> &ForwardRecord {
        &self.record
    }

    /// The `SavedArray`s, unless it is empty or holds moments.
    #[inline]
    pub(crate) fn statistics(&self) -> Option<Buffer<'_>> {
        self.part(0, SavedArray::COUNT).filter(|_| self.moments.is_none())
    }

    /// The copies that backward reads.
    #[inline]
    pub(crate) fn parameters(&self) -> [(Arg, Option<Buffer<'_>>); COPIED.len()] {
        let copy = |index| self.part(SavedArray::COUNT + index, 1).filter(|_| self.copied[index]);
        [(COPIED[0], copy(0)), (COPIED[1], copy(1))]
    }

    /// Checks that the parameters which backward was given, and reads, equal the copies.
    #[inline]
    pub(crate) fn check_parameters<'a>(
        &self,
        bytes: impl Fn(Arg) -> Option<&'a [u8]>,
    ) -> Result<(), Invalid> {
        for (index, arg) in COPIED.into_iter().enumerate().filter(|it| self.copied[it.0]) {
            let Some(given) = bytes(arg) else { continue };
            let copy = &bytemuck::cast_slice(&self.arrays)[copy_range(index, given.len())];
            if copy != given {
                return Err(changed(arg, copy, given));
            }
        }
        Ok(())
    }

    #[inline]
    fn part(&self, first: usize, arrays: usize) -> Option<Buffer<'_>> {
        let (dtype, channels) = self.shape?;
        let range = first * channels..(first + arrays) * channels;
        Some(match dtype {
            DType::F64 => self.arrays[range].into(),
            _ => bytemuck::cast_slice::<_, f32>(&self.arrays)[range].into(),
        })
    }

    /// Empties it, and makes room for a forward call. Returns the statistics and the workspace.
    #[inline]
    pub(crate) fn prepare(
        &mut self,
        forward: &Problem,
        workspace_bytes: usize,
    ) -> Result<[*mut u8; 2]> {
        (self.record, self.shape, self.moments) = Default::default();
        let bytes = (SavedArray::COUNT + COPIED.len()) * forward.dtype().param().size();
        let words = forward.channels().saturating_mul(bytes / size_of::<f64>());
        try_resize(&mut self.arrays, words)?;
        try_resize(&mut self.workspace, workspace_bytes)?;
        Ok([self.arrays.as_mut_ptr().cast(), self.workspace.as_mut_ptr()])
    }

    /// Completes it after the call that it was prepared for. `bytes` gives a parameter's content.
    #[inline]
    pub(crate) fn complete<'a>(
        &mut self,
        forward: &Problem,
        record: ForwardRecord,
        moments: Option<&[Moments]>,
        bytes: impl Fn(Arg) -> Option<&'a [u8]>,
    ) {
        let reads_shift = forward.activation().derivative() == Derivative::FromInput;
        for (index, arg) in COPIED.into_iter().enumerate() {
            let values = bytes(arg).filter(|_| arg == Arg::Scale || reads_shift);
            self.copied[index] = values.is_some();
            if let Some(values) = values {
                bytemuck::cast_slice_mut(&mut self.arrays)[copy_range(index, values.len())]
                    .copy_from_slice(values);
            }
        }
        self.shape = Some((forward.dtype().param(), forward.channels()));
        (self.record, self.moments) = (record, moments.map(<[_]>::to_vec));
    }
}

/// The bytes of `Saved::arrays` that hold one of `COPIED`.
#[inline]
fn copy_range(index: usize, array_bytes: usize) -> std::ops::Range<usize> {
    let start = (SavedArray::COUNT + index) * array_bytes;
    start..start + array_bytes
}

/// Where forward [saves](crate::Op::save) its statistics: a `&mut Saved`, or lent memory.
#[derive(Debug)]
pub struct SavedMut<'a> {
    pub(crate) destination: Destination<'a>,
    pub(crate) workspace: Option<BufferMut<'a>>,
}

#[derive(Debug)]
pub(crate) enum Destination<'a> {
    Owned(&'a mut Saved),
    Lent(BufferMut<'a>),
}

impl<'a> SavedMut<'a> {
    /// Saves into `4 × C` parameters on the tensors' device: the [`SavedArray`]s in order. Backward
    /// also needs the call's [record](crate::Op::record).
    #[inline]
    pub fn lent(statistics: impl Into<BufferMut<'a>>) -> Self {
        Self { destination: Destination::Lent(statistics.into()), workspace: None }
    }

    /// Also lends [`Plan::attachment_bytes`](crate::Plan::attachment_bytes) for a *workspace*:
    /// whatever speeds up the backend's own backward pass, such as a ReLU mask. A [`Saved`] has its
    /// own.
    #[inline]
    #[must_use]
    pub fn with_workspace(self, workspace: impl Into<BufferMut<'a>>) -> Self {
        Self { workspace: Some(workspace.into()), ..self }
    }
}

impl<'a> From<&'a mut Saved> for SavedMut<'a> {
    #[inline]
    fn from(saved: &'a mut Saved) -> Self {
        Self { destination: Destination::Owned(saved), workspace: None }
    }
}

/// What [backward](crate::Op::backward) takes from forward: a `&Saved`, or lent memory.
#[derive(Clone, Copy, Debug)]
pub struct SavedRef<'a> {
    pub(crate) source: Source<'a>,
    pub(crate) workspace: Option<Buffer<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Source<'a> {
    Owned(&'a Saved),
    Lent(Buffer<'a>, &'a ForwardRecord),
    /// A mean, and a variance or an inverse deviation.
    Separate {
        mean: Buffer<'a>,
        spread: (Arg, Buffer<'a>),
        epsilon: f64,
    },
}

impl<'a> SavedRef<'a> {
    /// Reads the memory that [`SavedMut::lent`] was given, with the same call's
    /// [record](crate::Op::record).
    #[inline]
    pub fn new(statistics: impl Into<Buffer<'a>>, record: &'a ForwardRecord) -> Self {
        Self { source: Source::Lent(statistics.into(), record), workspace: None }
    }

    /// Also reads the memory that [`SavedMut::with_workspace`] was given. A plan that does not know
    /// its format does without it.
    #[inline]
    #[must_use]
    pub fn with_workspace(self, workspace: impl Into<Buffer<'a>>) -> Self {
        Self { workspace: Some(workspace.into()), ..self }
    }

    /// For a framework that kept only the batch's mean and biased variance, on any device.
    ///
    /// There is no record to compare with: give backward the forward call's scale,
    /// activation and mask. The mean's rounding stays in the gradients, which matters where a mean
    /// is hundreds of times its deviation.
    #[inline]
    pub fn from_variance(
        mean: impl Into<Buffer<'a>>,
        variance: impl Into<Buffer<'a>>,
        epsilon: f64,
    ) -> Self {
        let (mean, spread) = (mean.into(), (Arg::Variance, variance.into()));
        Self { source: Source::Separate { mean, spread, epsilon }, workspace: None }
    }

    /// [`Self::from_variance`] for one that kept `1 / sqrt(variance + epsilon)`, as cuDNN and ATen do.
    #[inline]
    pub fn from_inverse_deviation(
        mean: impl Into<Buffer<'a>>,
        inverse_deviation: impl Into<Buffer<'a>>,
        epsilon: f64,
    ) -> Self {
        let (mean, spread) = (mean.into(), (Arg::InverseDeviation, inverse_deviation.into()));
        Self { source: Source::Separate { mean, spread, epsilon }, workspace: None }
    }

    /// The forward call's record, unless only its statistics were kept.
    #[inline]
    pub fn record(&self) -> Option<&'a ForwardRecord> {
        match self.source {
            Source::Owned(saved) => Some(&saved.record),
            Source::Lent(_, record) => Some(record),
            Source::Separate { .. } => None,
        }
    }

    /// Whether it brings the forward call's scale and shift along, as a [`Saved`] does.
    #[inline]
    pub fn holds_parameters(&self) -> bool {
        matches!(self.source, Source::Owned(_))
    }
}

impl<'a> From<&'a Saved> for SavedRef<'a> {
    #[inline]
    fn from(saved: &'a Saved) -> Self {
        Self { source: Source::Owned(saved), workspace: None }
    }
}
