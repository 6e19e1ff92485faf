//! What a training forward pass leaves for backward.

use crate::{
    Activation, Arg, Buffer, BufferMut, Call, DType, Derivative, Invalid, Layout, Moments, Param,
};
use crate::{Problem, Result, Tag, try_resize};

/// The per-channel arrays of saved statistics, in the order in which they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedArray {
    /// The batch mean, rounded to the parameter type.
    Mean,
    /// What that rounding left out. Vendor backends write zeros.
    Remainder,
    /// The biased batch variance.
    Variance,
    /// `1 / sqrt(variance + epsilon)`.
    InverseDeviation,
}

impl SavedArray {
    /// How many there are: lent memory holds `COUNT × C` parameters.
    pub const COUNT: usize = 4;
}

/// The batch statistics of a forward call, in host memory of its own, valid on any host backend.
///
/// Forward sizes it, and reuses its memory on the next call. It remembers the call's shape, epsilon
/// and epilogue, so backward needs no reminder and cannot silently differ. To use memory of your
/// own, or a GPU's, see [`SavedMut::lent`].
#[derive(Clone, Debug, Default)]
pub struct Saved {
    /// In f64 units, which are aligned for either parameter type.
    statistics: Vec<f64>,
    attachment: Vec<u8>,
    pub(crate) tag: Tag,
    pub(crate) origin: Option<Origin>,
}

impl Saved {
    /// An empty one, for a forward call to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// One of the arrays. `None` before a forward call, if its parameters were not `P`, or if it
    /// left [moments](Self::moments).
    pub fn array<P: Param>(&self, array: SavedArray) -> Option<&[P]> {
        let origin = self.fused_origin().filter(|origin| origin.dtype.param() == P::DTYPE)?;
        let channels = origin.layout.channels();
        Some(&bytemuck::cast_slice(&self.statistics)[array as usize * channels..][..channels])
    }

    /// What a synchronised forward call leaves in place of the arrays: the joined batch's moments.
    pub fn moments(&self) -> Option<&[Moments]> {
        self.origin.as_ref()?.moments.as_deref()
    }

    /// The call that filled the arrays.
    fn fused_origin(&self) -> Option<&Origin> {
        self.origin.as_ref().filter(|origin| origin.moments.is_none())
    }

    /// Makes room for a forward call of `problem`. Returns the statistics and the attachment.
    pub(crate) fn prepare(
        &mut self,
        problem: &Problem,
        attachment_bytes: usize,
    ) -> Result<[*mut u8; 2]> {
        self.origin = None;
        let words = SavedArray::COUNT * problem.dtype().param().size() / size_of::<f64>();
        try_resize(&mut self.statistics, words * problem.channels())?;
        try_resize(&mut self.attachment, attachment_bytes)?;
        Ok([self.statistics.as_mut_ptr().cast(), self.attachment.as_mut_ptr()])
    }
}

/// What backward must have in common with the forward call.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    layout: Layout,
    dtype: DType,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    inputs: [bool; Self::INPUTS.len()],
    masked: bool,
    /// What a [split](crate::Split) call normalised by.
    pub(crate) moments: Option<Vec<Moments>>,
}

impl Origin {
    const INPUTS: [(Arg, &str); 3] =
        [(Arg::Scale, "scale"), (Arg::Shift, "shift"), (Arg::Residual, "residual")];

    pub(crate) fn of(call: &Call) -> Self {
        let forward = call.problem();
        Self {
            layout: *forward.x(),
            dtype: forward.dtype(),
            epsilon: forward.epsilon(),
            activation: forward.activation(),
            inputs: Self::INPUTS.map(|(arg, _)| forward.has(arg)),
            masked: forward.padding().is_some(),
            moments: call.given_moments().map(<[_]>::to_vec),
        }
    }

    pub(crate) fn check(&self, backward: &Problem) -> Result<(), Invalid> {
        fn same<T: PartialEq + std::fmt::Debug>(
            what: &'static str,
            forward: T,
            backward: T,
        ) -> Result<(), Invalid> {
            if forward == backward {
                return Ok(());
            }
            let (expected, actual) = (format!("{forward:?}"), format!("{backward:?}"));
            Err(Invalid::Saved { what, expected, actual })
        }
        #[derive(PartialEq, Debug)]
        enum Input {
            Given,
            Absent,
        }
        let input = |present| if present { Input::Given } else { Input::Absent };

        same("shape", self.layout.dims(), backward.x().dims())?;
        same("channel axis", self.layout.channel_axis(), backward.x().channel_axis())?;
        same("element type", self.dtype, backward.dtype())?;
        same("epsilon", self.epsilon, backward.epsilon())?;
        same("activation", self.activation, backward.activation())?;
        same("a mask or lengths", input(self.masked), input(backward.padding().is_some()))?;
        for ((arg, what), present) in Self::INPUTS.into_iter().zip(self.inputs) {
            if arg == Arg::Scale || self.activation.derivative() == Derivative::FromInput {
                same(what, input(present), input(backward.has(arg)))?;
            }
        }
        Ok(())
    }
}

/// Where forward [saves](crate::Op::save) its statistics: a `&mut Saved`, or lent memory.
#[derive(Debug)]
pub struct SavedMut<'a>(pub(crate) Destination<'a>);

#[derive(Debug)]
pub(crate) enum Destination<'a> {
    Owned(&'a mut Saved),
    Lent { statistics: BufferMut<'a>, attachment: Option<(BufferMut<'a>, &'a mut Tag)> },
}

impl<'a> SavedMut<'a> {
    /// Saves into `4 × C` parameters on the tensors' device: the [`SavedArray`]s in order.
    pub fn lent(statistics: impl Into<BufferMut<'a>>) -> Self {
        Self(Destination::Lent { statistics: statistics.into(), attachment: None })
    }

    /// Like [`Self::lent`], and lends [`Plan::attachment_bytes`](crate::Plan::attachment_bytes) for
    /// whatever speeds up the backend's own backward pass, such as a one-bit activation mask.
    /// Forward sets `tag` to say what it left there.
    pub fn lent_with_attachment(
        statistics: impl Into<BufferMut<'a>>,
        attachment: impl Into<BufferMut<'a>>,
        tag: &'a mut Tag,
    ) -> Self {
        let attachment = Some((attachment.into(), tag));
        Self(Destination::Lent { statistics: statistics.into(), attachment })
    }
}

impl<'a> From<&'a mut Saved> for SavedMut<'a> {
    fn from(saved: &'a mut Saved) -> Self {
        Self(Destination::Owned(saved))
    }
}

/// What [backward](crate::Op::backward) takes from forward: a `&Saved`, or lent memory.
#[derive(Clone, Copy, Debug)]
pub struct SavedRef<'a> {
    /// `None` for a [`Saved`] that no forward call has filled.
    pub(crate) statistics: Option<Buffer<'a>>,
    pub(crate) attachment: Option<(Buffer<'a>, Tag)>,
    pub(crate) origin: Option<&'a Origin>,
}

impl<'a> SavedRef<'a> {
    /// Reads what [`SavedMut::lent`] was given. Lent memory holds numbers only, so give backward the
    /// forward call's epsilon and activation.
    pub fn lent(statistics: impl Into<Buffer<'a>>) -> Self {
        Self { statistics: Some(statistics.into()), attachment: None, origin: None }
    }

    /// Reads what [`SavedMut::lent_with_attachment`] was given. A plan that does not know the tag
    /// ignores the attachment.
    pub fn lent_with_attachment(
        statistics: impl Into<Buffer<'a>>,
        attachment: impl Into<Buffer<'a>>,
        tag: Tag,
    ) -> Self {
        Self { attachment: Some((attachment.into(), tag)), ..Self::lent(statistics) }
    }
}

impl<'a> From<&'a Saved> for SavedRef<'a> {
    fn from(saved: &'a Saved) -> Self {
        let origin = saved.origin.as_ref();
        let statistics = saved.fused_origin().map(|origin| match origin.dtype.param() {
            DType::F64 => (&saved.statistics).into(),
            _ => bytemuck::cast_slice::<_, f32>(&saved.statistics).into(),
        });
        Self { statistics, attachment: Some(((&saved.attachment).into(), saved.tag)), origin }
    }
}
