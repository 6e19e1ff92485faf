//! Forward's record of what it did, against which backward is checked.

use std::fmt::{self, Display};
use std::hash::{BuildHasher, Hasher};

use bytemuck::{Pod, Zeroable};
use foldhash::quality::FixedState;

use crate::MAX_RANK;
use crate::activation::{Activation, Derivative};
use crate::error::Invalid;
use crate::memory::{Layout, Validity};
use crate::problem::Problem;
use crate::types::{Arg, DType, Pass, Tag};

/// Begins every filled record, so that one of zeros or of other data is refused.
const MARK: u64 = u64::from_le_bytes(*b"bnorm-r1");

/// The passes that leave a record, each with the backward passes that can follow it.
const PASSES: [(Pass, &[Pass]); 3] = [
    (Pass::Forward, &[Pass::Backward, Pass::GradSums, Pass::GradApply]),
    (Pass::Inference, &[Pass::FrozenBackward]),
    (Pass::Apply, &[Pass::GradSums, Pass::GradApply]),
];

/// The optional arguments whose presence is recorded, in the order of their bits.
const OPTIONAL: [Arg; 6] =
    [Arg::Scale, Arg::Shift, Arg::Residual, Arg::Mask, Arg::Lengths, Arg::Saved];

const SCALE_VALUES: &str = "the scale's values";
const SHIFT_VALUES: &str = "the shift's values";

/// What a forward call did: its shape, type, epsilon and activation, which inputs it had, and whether
/// it saved its statistics. On the host it also has checksums of the scale, the shift, the valid
/// positions and any given statistics.
///
/// [`Op::record`](crate::Op::record) fills it. Backward takes the epsilon and the activation from it,
/// and fails with [`Invalid::Saved`] if anything else differs. It is 128 bytes of plain data in host
/// memory, whatever the tensors' device, and is valid within one build of the library.
///
/// ```
/// use batchnorm_core::{ForwardRecord, Layout, Op, SavedRef, View, ViewMut};
///
/// let (layout, mut y) = (Layout::channels_first(&[2, 1])?, [0f32; 2]);
/// let x = View::new(&[1f32, 3.], &layout)?;
/// let forward = Op::forward(x, ViewMut::new(&mut y, &layout)?).scale(&[2f32]);
/// let record = ForwardRecord::from_words(forward.planned_record()?.to_words());
///
/// let backward = || Op::backward(x, x, SavedRef::new(&[2f32, 0., 1., 1.], &record));
/// assert!(backward().scale(&[2f32]).problem().is_ok());
/// assert!(backward().scale(&[3f32]).problem().is_err());
/// assert!(backward().problem().is_err());
/// # Ok::<(), batchnorm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ForwardRecord {
    mark: u64,
    dims: [u64; MAX_RANK],
    epsilon: f64,
    slope: f64,
    /// The format of the workspace that forward filled.
    pub(crate) workspace: u64,
    values: Values,
    /// Indices into `PASSES`, `DType::ALL` and `Activation::ALL`.
    pass: u8,
    dtype: u8,
    activation: u8,
    rank: u8,
    channel_axis: u8,
    /// A bit for each of `OPTIONAL`.
    optional: u8,
    unused: [u8; 2],
}

/// What a call's small inputs hold. A zero stands for one that is absent or was not read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Values {
    /// The values in each channel that the mask or the lengths leave.
    valid: u64,
    positions: u32,
    scale: u32,
    shift: u32,
    statistics: u32,
}

impl Values {
    /// `bytes` gives the content of an argument that is to be compared.
    #[inline(always)]
    pub(crate) fn read<'a>(
        problem: &Problem,
        validity: Option<Validity>,
        bytes: impl Fn(Arg) -> Option<&'a [u8]>,
    ) -> Self {
        let of = |arg| bytes(arg).map_or(0, |bytes| Checksum::of(bytes).0);
        let reads_shift = problem.activation().derivative() == Derivative::FromInput;
        let has_given = matches!(problem.pass(), Pass::Inference | Pass::FrozenBackward);
        Self {
            valid: validity.map_or(0, |validity| validity.count() as u64),
            positions: validity.map_or(0, |it| Checksum::of_positions(it, problem.x()).0),
            scale: of(Arg::Scale),
            shift: if reads_shift { of(Arg::Shift) } else { 0 },
            statistics: if has_given {
                of(Arg::Mean) ^ of(Arg::Variance).rotate_left(1)
            } else {
                0
            },
        }
    }
}

impl ForwardRecord {
    /// Its size in 64-bit words.
    pub const WORDS: usize = 16;

    /// It as numbers, for a framework that carries only those from forward to backward.
    pub fn to_words(&self) -> [u64; Self::WORDS] {
        bytemuck::cast(*self)
    }

    /// The inverse of [`Self::to_words`]. Words that no forward call wrote make backward fail.
    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        bytemuck::cast(words)
    }

    /// Whether the forward call had this scale, shift, residual, mask or lengths, or a place for
    /// its [saved](Arg::Saved) statistics.
    #[inline]
    pub fn has(&self, arg: Arg) -> bool {
        OPTIONAL.iter().position(|&it| it == arg).is_some_and(|bit| self.optional >> bit & 1 == 1)
    }

    /// Lets backward have other values of the scale, the shift and given statistics than forward
    /// had. It is for training that changes them in between on purpose, as Hogwild does.
    #[must_use]
    pub fn allow_changed_parameters(self) -> Self {
        Self { values: Values { scale: 0, shift: 0, statistics: 0, ..self.values }, ..self }
    }

    /// The record of a call that gives `y`.
    #[inline]
    pub(crate) fn new(forward: &Problem, values: Values, workspace: Tag) -> Self {
        fn index<T>(all: &[T], is_it: impl Fn(&T) -> bool) -> u8 {
            all.iter().position(is_it).map_or(u8::MAX, |index| index as u8)
        }
        let (x, activation) = (forward.x(), forward.activation());
        let is_same_kind =
            |it: &_| std::mem::discriminant(it) == std::mem::discriminant(&activation);
        Self {
            mark: MARK,
            dims: std::array::from_fn(|axis| x.dims().get(axis).map_or(0, |&dim| dim as u64)),
            epsilon: forward.epsilon(),
            slope: if let Activation::LeakyRelu { slope } = activation { slope } else { 0.0 },
            workspace: workspace.0,
            values,
            pass: index(&PASSES, |it| it.0 == forward.pass()),
            dtype: index(&DType::ALL, |&it| it == forward.dtype()),
            activation: index(&Activation::ALL, is_same_kind),
            rank: x.rank() as u8,
            channel_axis: x.channel_axis() as u8,
            optional: OPTIONAL.iter().rfold(0, |bits, &arg| bits << 1 | u8::from(forward.has(arg))),
            unused: [0; 2],
        }
    }

    /// The options of the forward call, if one has filled the record.
    #[inline]
    pub(crate) fn options(&self) -> Option<(f64, Activation)> {
        let activation = match *Activation::ALL.get(usize::from(self.activation))? {
            Activation::LeakyRelu { .. } => Activation::LeakyRelu { slope: self.slope },
            activation => activation,
        };
        (self.mark == MARK).then_some((self.epsilon, activation))
    }

    /// Checks that backward's `x` is like that of the recorded call.
    #[inline]
    pub(crate) fn check_tensor(&self, x: &Layout, dtype: DType) -> Result<(), Invalid> {
        let (MARK, Some(&recorded), Some(dims)) =
            (self.mark, DType::ALL.get(usize::from(self.dtype)), self.dims.get(..self.rank.into()))
        else {
            return Err(Invalid::NoRecord);
        };
        if !dims.iter().copied().eq(x.dims().iter().map(|&dim| dim as u64)) {
            return Err(differs("the shape", &format!("{dims:?}"), &format!("{:?}", x.dims())));
        }
        same("the channel axis", self.channel_axis.into(), x.channel_axis())?;
        same("the element type", recorded, dtype)
    }

    /// Checks the rest of what makes `backward` give the gradients of the recorded call.
    #[inline]
    pub(crate) fn check(&self, backward: &Problem, values: Values) -> Result<(), Invalid> {
        let (Some((epsilon, activation)), Some(&(pass, followers))) =
            (self.options(), PASSES.get(usize::from(self.pass)))
        else {
            return Err(Invalid::NoRecord);
        };
        if !followers.contains(&backward.pass()) {
            return Err(differs("the pass", &pass, &backward.pass()));
        }
        if backward.has(Arg::Saved) && !self.has(Arg::Saved) {
            let why = "the recorded forward call saved no statistics, so give it `.save` too";
            return Err(Invalid::Missing { arg: Arg::Saved, why });
        }
        same("epsilon", epsilon, backward.epsilon())?;
        same("the activation", activation, backward.activation())?;

        let presence = |what, forward: bool, backward: bool| {
            let words = |present| if present { "one" } else { "none" };
            match forward == backward {
                true => Ok(()),
                false => Err(differs(what, &words(forward), &words(backward))),
            }
        };
        presence("the scale", self.has(Arg::Scale), backward.has(Arg::Scale))?;
        if activation.derivative() == Derivative::FromInput {
            presence("the shift", self.has(Arg::Shift), backward.has(Arg::Shift))?;
            presence("the residual", self.has(Arg::Residual), backward.has(Arg::Residual))?;
        }
        let was_masked = self.has(Arg::Mask) || self.has(Arg::Lengths);
        presence("the mask (or lengths)", was_masked, backward.mask().is_some())?;

        let checksums = |what, forward: u32, backward: u32| match forward.min(backward) {
            0 => Ok(()),
            _ => same(what, Checksum(forward), Checksum(backward)),
        };
        if self.values.positions.min(values.positions) != 0 {
            same("the count of valid values in a channel", self.values.valid, values.valid)?;
            checksums("the valid positions", self.values.positions, values.positions)?;
        } else {
            // Lengths stand in for a mask only where the two can be read, and found to agree.
            let form = |has_mask| if has_mask { "a mask" } else { "lengths" };
            let (forward, backward) = (form(self.has(Arg::Mask)), form(backward.has(Arg::Mask)));
            same("the form of the mask", forward, backward)?;
        }
        checksums(SCALE_VALUES, self.values.scale, values.scale)?;
        checksums(SHIFT_VALUES, self.values.shift, values.shift)?;
        checksums("the given statistics", self.values.statistics, values.statistics)
    }
}

#[inline]
fn same<T: PartialEq + Display>(
    what: &'static str,
    forward: T,
    backward: T,
) -> Result<(), Invalid> {
    if forward == backward { Ok(()) } else { Err(differs(what, &forward, &backward)) }
}

/// The error for a scale or a shift whose content is not what it was.
#[cold]
pub(super) fn changed(parameter: Arg, forward: &[u8], backward: &[u8]) -> Invalid {
    let what = if parameter == Arg::Scale { SCALE_VALUES } else { SHIFT_VALUES };
    differs(what, &Checksum::of(forward), &Checksum::of(backward))
}

#[cold]
fn differs(what: &'static str, forward: &dyn Display, backward: &dyn Display) -> Invalid {
    Invalid::Saved { what, expected: forward.to_string(), actual: backward.to_string() }
}

#[derive(PartialEq)]
struct Checksum(u32);

impl Checksum {
    fn of(bytes: &[u8]) -> Self {
        Self::from_hash(FixedState::default().hash_one(bytes))
    }

    fn of_positions(validity: Validity, x: &Layout) -> Self {
        let mut hasher = FixedState::default().build_hasher();
        validity.hash_positions(x, &mut hasher);
        Self::from_hash(hasher.finish())
    }

    fn from_hash(hash: u64) -> Self {
        Self((hash as u32).max(1))
    }
}

impl Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "checksum {:08x}", self.0)
    }
}
