//! A validated call without its addresses: the key of every plan.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::activation::Activation;
use crate::memory::{Layout, joined};
use crate::types::{Access, Accesses, Arg, DType, Device, Pass, PerTensor};

/// All that decides a plan. Only [`Op::problem`](crate::Op::problem) makes one, so it is valid: its
/// tensors share a shape, a type and a device, and it has each argument that its pass needs.
///
/// Arguments that the pass would not read are left out: backward has `y`, or the shift and the
/// residual, only if the activation's [derivative](Activation::derivative) comes from them.
///
/// It displays as one line, such as
/// `forward f32 8x3x32x32 channels_last relu eps=1e-5 +scale +shift +saved`.
#[derive(Clone, PartialEq)]
pub struct Problem {
    pub(crate) pass: Pass,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    pub(crate) in_place: bool,
    pub(crate) ranks: usize,
    pub(crate) accesses: Accesses,
    pub(crate) x: Layout,
    /// The layouts that differ from that of `x`. Most calls have none, and so compare quickly.
    pub(crate) others: Option<Box<PerTensor<Layout>>>,
}

// Validation rules out NaN in the epsilon and in the activation's slope.
impl Eq for Problem {}

impl Hash for Problem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.pass as u8, self.dtype as u8, self.in_place, self.device, self.accesses).hash(state);
        (self.epsilon.abs().to_bits(), self.activation, &self.x, &self.others).hash(state);
    }
}

impl Problem {
    /// What is computed.
    #[inline]
    pub fn pass(&self) -> Pass {
        self.pass
    }

    /// The tensors' element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where all the memory is.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// What is added to the variance: zero or more.
    #[inline]
    pub fn epsilon(&self) -> f64 {
        self.epsilon
    }

    /// The end of the epilogue.
    #[inline]
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// Whether `y` is `x` (inference) or `dx` is `dy` (backward). No other tensors share memory
    /// with an output.
    #[inline]
    pub fn in_place(&self) -> bool {
        self.in_place
    }

    /// What the call does with an argument, if it has it. The workspace and the scratch are not
    /// part of a problem.
    #[inline]
    pub fn access(&self, arg: Arg) -> Option<Access> {
        self.accesses.get(arg)
    }

    /// Whether the call has an argument.
    #[inline]
    pub fn has(&self, arg: Arg) -> bool {
        self.accesses.has(arg)
    }

    /// Whether running statistics are updated.
    #[inline]
    pub fn updates(&self) -> bool {
        self.has(Arg::UpdatedMean)
    }

    /// The argument that says which positions are valid, if there is one: [`Arg::Mask`] or
    /// [`Arg::Lengths`].
    #[inline]
    pub fn mask(&self) -> Option<Arg> {
        [Arg::Mask, Arg::Lengths].into_iter().find(|&arg| self.has(arg))
    }

    /// How many entries for each channel the moments and sums that the call reads hold: see
    /// [`Op::ranks`](crate::Op::ranks).
    #[inline]
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The argument whose statistics must be converted before a step can use them, if there is one.
    /// It is [`Arg::Variance`] or [`Arg::InverseDeviation`] if backward has that and [`Arg::Mean`]
    /// in place of [`Arg::Saved`], and [`Arg::Moments`] if there are several [ranks](Self::ranks).
    pub fn unconverted_statistics(&self) -> Option<Arg> {
        match self.pass {
            Pass::Backward => {
                [Arg::Variance, Arg::InverseDeviation].into_iter().find(|&arg| self.has(arg))
            }
            _ => (self.ranks > 1).then_some(Arg::Moments),
        }
    }

    /// The layout of `x`, which has the shape and channel axis of every tensor.
    #[inline]
    pub fn x(&self) -> &Layout {
        &self.x
    }

    /// The number of channels, `C`.
    #[inline]
    pub fn channels(&self) -> usize {
        self.x.channels()
    }

    /// The layout of a tensor, if the call has it.
    pub fn layout(&self, arg: Arg) -> Option<&Layout> {
        let present = Arg::TENSORS.contains(&arg) && self.has(arg);
        present.then(|| self.others.as_ref().map_or(&self.x, |others| &others[arg]))
    }

    /// The call's tensors, `x` first.
    pub fn tensors(&self) -> impl Iterator<Item = (Arg, &Layout)> + Clone {
        Arg::TENSORS.into_iter().filter_map(|arg| Some((arg, self.layout(arg)?)))
    }

    /// Whether every tensor has its elements where `x` has them.
    pub fn is_uniform(&self) -> bool {
        self.others.is_none()
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.pass, self.dtype, joined(self.x.dims(), "x"))?;
        if self.x.channel_axis() != 1 {
            write!(f, " axis={}", self.x.channel_axis())?;
        }
        write!(f, " {}", self.x)?;
        for (arg, layout) in self.tensors().filter(|(_, layout)| !layout.same_offsets(&self.x)) {
            write!(f, " {arg}={layout}")?;
        }
        if self.activation != Activation::Identity {
            write!(f, " {}", self.activation)?;
        }
        write!(f, " eps={:e}", self.epsilon)?;
        use Arg::*;
        for arg in
            [Scale, Shift, Residual, Mask, Lengths, Saved, Dx, DResidual, DScale, DShift, Batches]
        {
            match self.access(arg) {
                Some(Access::Accumulate) if arg != Batches => write!(f, " +={arg}")?,
                Some(_) => write!(f, " +{arg}")?,
                None => {}
            }
        }
        match self.unconverted_statistics() {
            Some(Moments) => write!(f, " ranks={}", self.ranks)?,
            Some(arg) => write!(f, " +{arg}")?,
            None => {}
        }
        for (flag, name) in [(self.updates(), " +update"), (self.in_place, " in_place")] {
            if flag {
                f.write_str(name)?;
            }
        }
        match self.device {
            Device::Host => Ok(()),
            device => write!(f, " on {device}"),
        }
    }
}

impl fmt::Debug for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Problem({self})")
    }
}
