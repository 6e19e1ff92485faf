//! The one place where a call's arguments are checked.

use super::record::Values;
use super::{ForwardRecord, Op};
use crate::activation::{Activation, Derivative};
use crate::error::{Invalid, Result};
use crate::memory::{Buffer, Layout, Validity, sequence_shape};
use crate::problem::Problem;
use crate::types::{
    Access, Accesses, Arg, DType, Device, Estimator, GradSums, Moments, Momentum, Pass,
};
use crate::types::{PerTensor, SavedArray, Scalar, Tag};

/// The arguments that hold one parameter for each channel.
const PER_CHANNEL: [Arg; 11] = {
    use Arg::*;
    [
        Scale,
        Shift,
        Mean,
        Variance,
        InverseDeviation,
        DScale,
        DShift,
        RunningMean,
        RunningVariance,
        UpdatedMean,
        UpdatedVariance,
    ]
};

impl<'a> Op<'a> {
    /// Checks every argument, and returns what a plan for this call depends on.
    pub fn problem(&self) -> Result<Problem> {
        self.check_given()?;
        self.check_presence()?;
        self.check_values()?;

        let mut accesses = self.accesses;
        accesses.remove(Arg::Workspace);
        if self.pass.is_backward() {
            if self.activation.derivative() != Derivative::FromOutput {
                accesses.remove(Arg::Y);
            }
            if self.activation.derivative() != Derivative::FromInput {
                accesses.remove(Arg::Shift);
                accesses.remove(Arg::Residual);
            }
        }
        let problem = Problem {
            pass: self.pass,
            dtype: self.dtype(),
            device: self.x.device(),
            epsilon: self.epsilon,
            activation: self.activation,
            in_place: self.in_place,
            ranks: self.ranks,
            accesses,
            x: *self.x.layout(),
            others: self.other_layouts(accesses)?,
        };
        if let Some(record) = self.forward {
            record.check(&problem, self.values(&problem, self.saved.is_some()))?;
        }
        if let Some(saved) = self.saved {
            saved.check_parameters(|arg| self.host_bytes(arg).filter(|_| !self.inherits(arg)))?;
        }
        Ok(problem)
    }

    /// The record that this call would leave if it filled no workspace. With it, backward can be
    /// planned before forward has run. A forward call need not have its [`save`](Self::save) yet.
    pub fn planned_record(&self) -> Result<ForwardRecord> {
        if !gives_y(self.pass) {
            return Err(self.misplaced("a record to fill").into());
        }
        let mut problem = self.problem()?;
        if self.pass == Pass::Forward {
            problem.accesses.set(Arg::Saved, Access::Write);
        }
        Ok(self.make_record(&problem, Tag::NONE))
    }

    /// The record of this op, which has been validated into `problem`.
    #[inline]
    pub(crate) fn make_record(&self, problem: &Problem, workspace: Tag) -> ForwardRecord {
        let only_saved = self.saves_into.is_some() && self.records_into.is_none();
        ForwardRecord::new(problem, self.values(problem, only_saved), workspace)
    }

    /// The parameters need no checksums where a `Saved` `has_copies` to compare them with.
    #[inline(always)]
    fn values(&self, problem: &Problem, has_copies: bool) -> Values {
        let is_copied = |arg| has_copies && matches!(arg, Arg::Scale | Arg::Shift);
        let bytes = |arg| self.host_bytes(arg).filter(|_| !is_copied(arg));
        Values::read(problem, self.validity(), bytes)
    }

    /// The content of an input that is not a tensor, if the op has it on the host.
    #[inline]
    pub(crate) fn host_bytes(&self, input: Arg) -> Option<&'a [u8]> {
        let buffer = self.buffers[input as usize].filter(|it| it.device() == Device::Host)?;
        match buffer.len() * buffer.scalar().size() {
            // An empty buffer may have any address.
            0 => Some(&[]),
            // SAFETY: all of such an input is initialised, and nothing writes it for `'a`.
            len => Some(unsafe { std::slice::from_raw_parts(buffer.address(), len) }),
        }
    }

    /// The mask or lengths of a host op that `check_given` has passed.
    #[inline]
    fn validity(&self) -> Option<Validity<'a>> {
        let address =
            |arg: Arg| self.buffers[arg as usize].map_or(std::ptr::null(), |it| it.address());
        match self.x.device() {
            _ if !self.accesses.has(Arg::Mask) && !self.accesses.has(Arg::Lengths) => None,
            // SAFETY: `check_buffer` has passed both, and the op borrows them.
            Device::Host => unsafe { Validity::read(self.x.layout(), address) },
            _ => None,
        }
    }

    fn saved_is_on_the_host(&self) -> Invalid {
        Invalid::Device { arg: Arg::Saved, expected: self.x.device(), actual: Device::Host }
    }

    fn misplaced(&self, option: &'static str) -> Invalid {
        Invalid::Misplaced { option, pass: self.pass }
    }

    /// Checks each option and argument that the op has, on its own.
    #[inline(always)]
    pub(crate) fn check_given(&self) -> Result<(), Invalid> {
        if let Some(arg) = self.repeated {
            return Err(Invalid::Repeated { arg });
        }
        self.check_options()?;
        // A `Saved` of another shape or type would otherwise show as a fault in one of its parts.
        self.forward.map_or(Ok(()), |record| self.check_tensor(record))?;
        if let Some((arg, _)) = self.accesses.without(TAKEN[self.pass as usize]).iter().next() {
            return Err(Invalid::Unexpected { arg, pass: self.pass });
        }
        // Most arguments are of two kinds, each of which a short loop can pass at once.
        let (dtype, channels) = (self.dtype(), self.x.layout().channels());
        let (tensors, arrays) =
            (self.accesses.among(&Arg::TENSORS), self.accesses.among(&PER_CHANNEL));
        let fits = |arg: Arg, dtype: DType, len: Option<usize>| {
            self.buffers[arg as usize].as_ref().is_some_and(|it| {
                it.fits(dtype.into(), &self.x.buffer) & len.is_none_or(|len| it.len() == len)
            })
        };
        let unchecked = match tensors.iter().all(|(arg, _)| fits(arg, dtype, None))
            && arrays.iter().all(|(arg, _)| fits(arg, dtype.param(), Some(channels)))
        {
            true => self.accesses.without(tensors).without(arrays),
            false => self.accesses,
        };
        for (arg, _) in unchecked.iter() {
            if let Some(buffer) = &self.buffers[arg as usize] {
                self.check_buffer(arg, buffer)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn check_tensor(&self, record: &ForwardRecord) -> Result<(), Invalid> {
        match self.saved {
            Some(_) if self.x.device() != Device::Host => Err(self.saved_is_on_the_host()),
            // `check_presence` has better words for one that is empty.
            Some(_) if record.options().is_none() => Ok(()),
            _ => record.check_tensor(self.x.layout(), self.dtype()),
        }
    }

    fn check_options(&self) -> Result<(), Invalid> {
        let require = |holds: bool, name, expected, actual| match holds {
            true => Ok(()),
            false => Err(Invalid::Value { name, expected, actual }),
        };
        if self.records_into.is_some() && !gives_y(self.pass) {
            return Err(self.misplaced("a record to fill"));
        }
        if self.forward.is_some() && !self.pass.is_backward() {
            return Err(self.misplaced("a record to match"));
        }
        if self.ranks != 1 && self.accesses.get(Arg::Moments) != Some(Access::Read) {
            return Err(self.misplaced("ranks"));
        }
        require(self.ranks > 0, "ranks", "1 or more", 0.0)?;
        require(self.epsilon >= 0.0, "epsilon", "zero or more", self.epsilon)?;
        if let Activation::LeakyRelu { slope } = self.activation {
            require(
                slope >= 0.0 && (slope as f32).is_finite(),
                "slope",
                "finite and zero or more",
                slope,
            )?;
        }
        if let Some((Momentum::OfNew(weight) | Momentum::OfOld(weight), _)) = self.update {
            require((0.0..=1.0).contains(&weight), "momentum", "from 0 to 1", weight)?;
        }
        Ok(())
    }

    #[inline]
    fn check_buffer(&self, arg: Arg, buffer: &Buffer) -> Result<(), Invalid> {
        let channels = self.x.layout().channels();
        let param = Scalar::from(self.dtype().param());
        let entries = |bytes: usize| {
            let is_read = self.accesses.get(arg) == Some(Access::Read);
            let words = channels * (bytes / size_of::<f64>());
            (DType::F64.into(), Some(words.saturating_mul(if is_read { self.ranks } else { 1 })))
        };
        let (scalar, len) = match arg {
            _ if Arg::TENSORS.contains(&arg) => (self.dtype().into(), None),
            Arg::Saved => (param, Some(SavedArray::COUNT * channels)),
            Arg::Moments => entries(size_of::<Moments>()),
            Arg::GradSums => entries(size_of::<GradSums>()),
            Arg::Batches => (Scalar::U64, Some(1)),
            Arg::Mask => (Scalar::U8, Some(self.x.layout().values_per_channel())),
            Arg::Lengths => (Scalar::U64, Some(sequence_shape(self.x.layout())?[0])),
            Arg::Workspace => (Scalar::U8, None),
            _ => (param, Some(channels)),
        };
        check_memory(arg, buffer, scalar, self.x.device())?;
        match len {
            Some(expected) if expected != buffer.len() => {
                Err(self.wrong_length(arg, expected, buffer.len()))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn wrong_length(&self, arg: Arg, expected: usize, actual: usize) -> Invalid {
        let (dims, axis) = (self.x.layout().dims().to_vec(), self.x.layout().channel_axis());
        match arg {
            Arg::Saved | Arg::Moments | Arg::GradSums | Arg::Batches | Arg::Mask | Arg::Lengths => {
                Invalid::Length { arg, expected, actual }
            }
            _ => Invalid::PerChannel { arg, expected, actual, dims, axis },
        }
    }

    fn check_presence(&self) -> Result<(), Invalid> {
        let require = |needed: bool, arg: Arg, why| match self.accesses.get(arg) {
            None if needed => Err(Invalid::Missing { arg, why }),
            _ => Ok(()),
        };
        let why = match self.saved.and_then(|saved| saved.moments()) {
            Some(_) => "forward was synchronised, so backward must be too",
            None => "no forward call has filled it, so give it to forward with `.save`",
        };
        require(self.pass == Pass::Backward && self.saved.is_some(), Arg::Saved, why)?;
        // Only an activation has a use for the output, so the default is most likely a slip.
        let knows_activation = self.names_activation || self.forward.is_some();
        if !knows_activation && self.pass.is_backward() && self.accesses.has(Arg::Y) {
            return Err(Invalid::NoActivation { pass: self.pass });
        }
        let reads_y =
            self.pass.is_backward() && self.activation.derivative() == Derivative::FromOutput;
        let why = "backward reads this activation's derivative from forward's output, so give \
                   that with `.output`";
        require(reads_y, Arg::Y, why)?;
        let cumulative = matches!(self.update, Some((Momentum::Cumulative, _)));
        require(
            cumulative,
            Arg::Batches,
            "a cumulative average needs the counter of `Running::batches`",
        )?;
        match self.saves_into {
            Some(_) if self.x.device() != Device::Host => Err(self.saved_is_on_the_host()),
            _ => Ok(()),
        }
    }

    /// The checks that read a host call's per-position or per-channel arguments.
    fn check_values(&self) -> Result<(), Invalid> {
        let x = self.x.layout();
        if self.accesses.has(Arg::Mask) && self.accesses.has(Arg::Lengths) {
            return Err(Invalid::MaskAndLengths);
        }
        let validity = self.validity();
        validity.as_ref().map_or(Ok(()), Validity::check)?;

        let Some((_, Estimator::Unbiased)) = self.update else { return Ok(()) };
        let one_value = match self.buffers[Arg::Moments as usize] {
            None => {
                x.channels() > 0 && validity.map_or(x.values_per_channel(), |it| it.count()) == 1
            }
            Some(moments) if moments.device() == Device::Host => (0..x.channels()).any(|channel| {
                let first = moments.address().cast::<Moments>();
                // SAFETY: `check_buffer` found an aligned host entry for each rank and channel.
                let count = |rank| unsafe { (*first.add(rank * x.channels() + channel)).count };
                (0..self.ranks).map(count).sum::<f64>() == 1.0
            }),
            // Reading them would wait for the device. There the variance comes out as NaN, and the
            // channel keeps its running statistics.
            Some(_) => false,
        };
        if one_value { Err(Invalid::OneValue { dims: x.dims().to_vec() }) } else { Ok(()) }
    }

    /// Checks each tensor's shape. Returns all the layouts if one that is used differs from `x`'s.
    fn other_layouts(&self, accesses: Accesses) -> Result<Option<Box<PerTensor<Layout>>>, Invalid> {
        let x = self.x.layout();
        let mut others = None;
        for arg in Arg::TENSORS {
            let Some(layout) = self.layouts[arg] else { continue };
            if std::ptr::eq(layout, x) || layout.same_offsets(x) {
                continue;
            }
            if layout.dims() != x.dims() {
                let (expected, actual) = (x.dims().to_vec(), layout.dims().to_vec());
                return Err(Invalid::Shape { arg, expected, actual });
            }
            if layout.channel_axis() != x.channel_axis() {
                let (expected, actual) = (x.channel_axis(), layout.channel_axis());
                return Err(Invalid::ChannelAxis { arg, expected, actual });
            }
            if accesses.has(arg) {
                others.get_or_insert_with(|| Box::new(PerTensor::from_fn(|_| *x)))[arg] = *layout;
            }
        }
        Ok(others)
    }
}

/// Checks a buffer's device, type and alignment.
#[inline]
pub(crate) fn check_memory(
    arg: Arg,
    buffer: &Buffer,
    scalar: Scalar,
    device: Device,
) -> Result<(), Invalid> {
    if buffer.device() != device {
        return Err(Invalid::Device { arg, expected: device, actual: buffer.device() });
    }
    if buffer.scalar() != scalar {
        return Err(Invalid::Type { arg, expected: scalar, actual: buffer.scalar() });
    }
    let address = buffer.address().addr();
    if address & (scalar.size() - 1) != 0 {
        return Err(Invalid::Misaligned { arg, expected: scalar.size(), actual: address });
    }
    Ok(())
}

#[inline]
const fn gives_y(pass: Pass) -> bool {
    matches!(pass, Pass::Inference | Pass::Forward | Pass::Apply)
}

/// [`takes`] for each pass, so that a call is checked in one operation.
const TAKEN: [Accesses; Pass::ALL.len()] = {
    let (mut taken, mut index) = ([Accesses::NONE; Pass::ALL.len()], 0);
    while index < Pass::ALL.len() * Arg::COUNT {
        let (pass, arg) = (Pass::ALL[index / Arg::COUNT], Arg::ALL[index % Arg::COUNT]);
        if takes(pass, arg, Access::Write) {
            // Its bits cover those of the other two accesses.
            taken[pass as usize].set(arg, Access::Accumulate);
        } else if takes(pass, arg, Access::Read) {
            taken[pass as usize].set(arg, Access::Read);
        }
        index += 1;
    }
    taken
};

/// Whether a pass accepts an argument with this access.
pub(crate) const fn takes(pass: Pass, arg: Arg, access: Access) -> bool {
    match arg {
        // Only the constructors bind these.
        Arg::X | Arg::Dy | Arg::Mean | Arg::Variance | Arg::Moments | Arg::GradSums => true,
        Arg::InverseDeviation => true,
        Arg::Scale | Arg::Mask | Arg::Lengths => true,
        Arg::Shift | Arg::Residual => !matches!(pass, Pass::Moments),
        Arg::Y => gives_y(pass) || pass.is_backward(),
        Arg::Dx | Arg::DResidual => pass.is_backward() && !matches!(pass, Pass::GradSums),
        Arg::DScale | Arg::DShift => pass.is_backward() && !matches!(pass, Pass::GradApply),
        Arg::Saved | Arg::Workspace => {
            matches!((pass, access), (Pass::Forward, _) | (_, Access::Read))
        }
        Arg::RunningMean
        | Arg::RunningVariance
        | Arg::UpdatedMean
        | Arg::UpdatedVariance
        | Arg::Batches => gives_y(pass),
        Arg::Scratch => false,
    }
}
