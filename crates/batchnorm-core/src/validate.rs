//! The one place where a call's arguments are checked.

use crate::mask::sequence_shape;
use crate::op::Receiver;
use crate::{
    Access, Activation, Arg, Buffer, DType, Derivative, Device, Estimator, GradSums, Invalid,
    Layout,
};
use crate::{
    Moments, Momentum, Op, Pass, PerTensor, Problem, Result, SavedArray, Scalar, Validity,
};

impl Op<'_> {
    /// Checks every argument, and returns what a plan for this call depends on.
    pub fn problem(&self) -> Result<Problem> {
        self.check_given()?;
        self.check_presence()?;
        self.check_values()?;

        let mut accesses = self.accesses;
        accesses[Arg::Attachment as usize] = None;
        if self.pass.is_backward() {
            if self.activation.derivative() != Derivative::FromOutput {
                accesses[Arg::Y as usize] = None;
            }
            if self.activation.derivative() != Derivative::FromInput {
                accesses[Arg::Shift as usize] = None;
                accesses[Arg::Residual as usize] = None;
            }
        }
        let problem = Problem {
            pass: self.pass,
            dtype: self.dtype(),
            device: self.x.device(),
            epsilon: self.epsilon,
            activation: self.activation,
            in_place: self.in_place,
            accesses,
            x: *self.x.layout(),
            others: self.other_layouts(&accesses)?,
        };
        if let Some(origin) = self.origin {
            origin.check(&problem)?;
        }
        Ok(problem)
    }

    /// Checks each option and argument that the op has, on its own.
    #[inline(always)]
    pub(crate) fn check_given(&self) -> Result<(), Invalid> {
        if let Some(arg) = self.repeated {
            return Err(Invalid::Repeated { arg });
        }
        self.check_options()?;
        for &arg in Arg::ALL {
            let Some(access) = self.accesses[arg as usize] else { continue };
            if !takes(self.pass, arg, access) {
                return Err(Invalid::Unexpected { arg, pass: self.pass });
            }
            if let Some(buffer) = &self.buffers[arg as usize] {
                self.check_buffer(arg, buffer)?;
            }
        }
        Ok(())
    }

    fn check_options(&self) -> Result<(), Invalid> {
        let require = |holds: bool, name, expected, actual| match holds {
            true => Ok(()),
            false => Err(Invalid::Value { name, expected, actual }),
        };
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
        let records = |bytes| (DType::F64.into(), Some(channels * (bytes / size_of::<f64>())));
        let (scalar, len) = match arg {
            _ if Arg::TENSORS.contains(&arg) => (self.dtype().into(), None),
            Arg::Saved => (param, Some(SavedArray::COUNT * channels)),
            Arg::Moments => records(size_of::<Moments>()),
            Arg::GradSums => records(size_of::<GradSums>()),
            Arg::Batches => (Scalar::U64, Some(1)),
            Arg::Mask => (Scalar::U8, Some(self.x.layout().values_per_channel())),
            Arg::Lengths => (Scalar::U64, Some(sequence_shape(self.x.layout())?[0])),
            Arg::Attachment => (Scalar::U8, None),
            _ => (param, Some(channels)),
        };
        check_memory(arg, buffer, scalar, self.x.device())?;
        match len {
            Some(expected) if expected != buffer.len() => {
                Err(Invalid::Length { arg, expected, actual: buffer.len() })
            }
            _ => Ok(()),
        }
    }

    fn check_presence(&self) -> Result<(), Invalid> {
        let require = |needed: bool, arg: Arg, why| match self.accesses[arg as usize] {
            None if needed => Err(Invalid::Missing { arg, why }),
            _ => Ok(()),
        };
        let why = match self.origin {
            Some(_) => "forward was synchronised, so backward must be too",
            None => "no forward call has filled it",
        };
        require(self.pass == Pass::Backward, Arg::Saved, why)?;
        let gated =
            self.pass.is_backward() && self.activation.derivative() == Derivative::FromOutput;
        require(gated, Arg::Y, "backward reads the activation's derivative from the output")?;
        let cumulative = matches!(self.update, Some((Momentum::Cumulative, _)));
        require(cumulative, Arg::Batches, "a cumulative average needs the batch counter")?;
        match (&self.receiver, self.x.device()) {
            (Some(Receiver::Saved(_)), expected) if expected != Device::Host => {
                Err(Invalid::Device { arg: Arg::Saved, expected, actual: Device::Host })
            }
            _ => Ok(()),
        }
    }

    /// The checks that read a host call's per-position or per-channel arguments.
    fn check_values(&self) -> Result<(), Invalid> {
        let x = self.x.layout();
        let address =
            |arg: Arg| self.buffers[arg as usize].map_or(std::ptr::null(), |it| it.address());
        if self.accesses[Arg::Mask as usize].and(self.accesses[Arg::Lengths as usize]).is_some() {
            return Err(Invalid::MaskAndLengths);
        }
        let validity = match self.x.device() {
            // SAFETY: `check_buffer` has passed both, and the op borrows them.
            Device::Host => unsafe { Validity::read(x, address) },
            _ => None,
        };
        validity.as_ref().map_or(Ok(()), Validity::check)?;

        let Some((_, Estimator::Unbiased)) = self.update else { return Ok(()) };
        let one_value = match self.buffers[Arg::Moments as usize] {
            None => {
                x.channels() > 0 && validity.map_or(x.values_per_channel(), |it| it.count()) == 1
            }
            Some(moments) if moments.device() == Device::Host => (0..x.channels()).any(|channel| {
                // SAFETY: `check_buffer` found an aligned host buffer with a record per channel.
                unsafe { (*moments.address().cast::<Moments>().add(channel)).count == 1.0 }
            }),
            // Reading them would wait for the device. There the variance comes out as NaN, and the
            // channel keeps its running statistics.
            Some(_) => false,
        };
        if one_value { Err(Invalid::OneValue { dims: x.dims().to_vec() }) } else { Ok(()) }
    }

    /// Checks each tensor's shape. Returns all the layouts if one that is used differs from `x`'s.
    fn other_layouts(
        &self,
        accesses: &[Option<Access>; Arg::COUNT],
    ) -> Result<Option<Box<PerTensor<Layout>>>, Invalid> {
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
            if accesses[arg as usize].is_some() {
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

/// Whether a pass accepts an argument with this access.
#[inline]
pub(crate) fn takes(pass: Pass, arg: Arg, access: Access) -> bool {
    let gives_y = matches!(pass, Pass::Inference | Pass::Forward | Pass::Apply);
    match arg {
        // Only the constructors bind these.
        Arg::X | Arg::Dy | Arg::Mean | Arg::Variance | Arg::Moments | Arg::GradSums => true,
        Arg::Scale | Arg::Mask | Arg::Lengths => true,
        Arg::Shift | Arg::Residual => pass != Pass::Moments,
        Arg::Y => gives_y || pass.is_backward(),
        Arg::Dx | Arg::DResidual => pass.is_backward() && pass != Pass::GradSums,
        Arg::DScale | Arg::DShift => pass.is_backward() && pass != Pass::GradApply,
        Arg::Saved | Arg::Attachment => pass == Pass::Forward || access == Access::Read,
        Arg::RunningMean
        | Arg::RunningVariance
        | Arg::UpdatedMean
        | Arg::UpdatedVariance
        | Arg::Batches => gives_y,
        Arg::Scratch => false,
    }
}
