//! Which problems cuDNN takes, and as what.

use batchnorm_core::{Access, Activation, Arg, DType, Element, Format, Pass, Problem};
use batchnorm_core::{Reason, with_element};

/// cuDNN indexes in 32 bits, and its descriptors do not catch every overflow. Its kernels also need
/// room to count a block of threads past the end, and say so only when they are run.
const MOST_ELEMENTS: usize = (1 << 31) - 1024;

/// The largest batches that its kernels are known to launch for.
const MOST_IN_INFERENCE: usize = 65_535;
const MOST_IN_ROW_TRAINING: usize = 131_070;
const MOST_IN_SPATIAL_TRAINING: usize = 880_801;

/// The first GPUs with its bf16 kernels.
const BF16_CAPABILITY: u32 = 80;

/// Which of cuDNN's kernels train.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Mode {
    /// For `[N, C]`.
    PerActivation,
    /// For any tensor.
    Spatial,
    /// Faster, but it can overflow on channels-first data, so it is for channels-last alone.
    Persistent,
}

/// What is fused after the normalisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Epilogue {
    None,
    Relu,
    AddRelu,
}

/// A problem as cuDNN sees it. A forward problem and its backward problem have the same form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub(crate) dtype: DType,
    /// N, C, H and W. Further axes are folded into H.
    pub(crate) dims: [i32; 4],
    /// Channels-first or channels-last.
    pub(crate) format: Format,
    pub(crate) mode: Mode,
    pub(crate) epilogue: Epilogue,
}

impl Form {
    pub(crate) fn of(problem: &Problem, capability: u32) -> Result<Self, Reason> {
        let (x, pass, dtype) = (problem.x(), problem.pass(), problem.dtype());
        check_arguments(problem)?;
        if dtype == DType::BF16 && capability < BF16_CAPABILITY {
            return Err(Reason::DType(dtype));
        }
        // Its kernels take epsilon in the parameters' type, and divide by zero where that and the
        // variance are zero.
        let epsilon = problem.epsilon();
        if !with_element!(dtype.param(), P => P::from_f64(epsilon).to_f64() > 0.0) {
            return Err(Reason::Epsilon(epsilon));
        }
        if x.is_empty() || (pass != Pass::Inference && x.values_per_channel() == 1) {
            return Err(Reason::Declined("too few values in a channel".into()));
        }
        if let Some((arg, _)) = problem.tensors().find(|(_, layout)| !layout.same_offsets(x)) {
            return Err(Reason::Layout(arg));
        }

        let mut others = x.dims().to_vec();
        let channels = others.remove(x.channel_axis());
        let batch = others.remove(0);
        let width = others.pop().unwrap_or(1);
        let height: usize = others.iter().product();
        let (format, mode) = match x.format() {
            Some(Format::Blocked(_)) | None => return Err(Reason::Layout(Arg::X)),
            Some(_) if height * width == 1 => (Format::ChannelsFirst, Mode::PerActivation),
            Some(Format::ChannelsLast) if channels > 1 && dtype == DType::F64 => {
                (Format::ChannelsLast, Mode::Spatial)
            }
            Some(Format::ChannelsLast) if channels > 1 => (Format::ChannelsLast, Mode::Persistent),
            Some(_) => (Format::ChannelsFirst, Mode::Spatial),
        };
        let most_batch = match (pass, mode) {
            (Pass::Inference, _) => MOST_IN_INFERENCE,
            (_, Mode::PerActivation) => MOST_IN_ROW_TRAINING,
            _ => MOST_IN_SPATIAL_TRAINING,
        };
        for (what, limit, actual) in
            [("elements", MOST_ELEMENTS, x.len()), ("samples", most_batch, batch)]
        {
            if actual > limit {
                return Err(Reason::TooLarge { what, limit, actual });
            }
        }

        let fuses = pass != Pass::Inference
            && (mode, dtype) == (Mode::Persistent, DType::F16)
            && channels.is_multiple_of(4);
        let addend = [Arg::Residual, Arg::DResidual].into_iter().find(|&arg| problem.has(arg));
        let epilogue = match (problem.activation(), addend) {
            (Activation::Identity, None) => Epilogue::None,
            (Activation::Identity, Some(arg)) => return Err(Reason::Argument(arg)),
            (Activation::Relu, None) if fuses => Epilogue::Relu,
            (Activation::Relu, Some(_)) if fuses => Epilogue::AddRelu,
            (activation, _) => return Err(Reason::Activation(activation)),
        };
        let dims = [batch, channels, height, width].map(|dim| dim as i32);
        Ok(Self { dtype, dims, format, mode, epilogue })
    }
}

fn check_arguments(problem: &Problem) -> Result<(), Reason> {
    let (needed, output): (&[Arg], _) = match problem.pass() {
        Pass::Inference | Pass::Forward => (&[Arg::Scale, Arg::Shift], Arg::Y),
        Pass::Backward => (&[Arg::Scale, Arg::Dx], Arg::Dx),
        pass => return Err(Reason::Pass(pass)),
    };
    let missing = needed.iter().find(|&&arg| !problem.has(arg));
    // The two parameter gradients share one factor for their old values.
    let blends = [Arg::DScale, Arg::DShift].map(|arg| problem.access(arg));
    let objections = [
        (output, problem.in_place()),
        (Arg::UpdatedMean, problem.pass() == Pass::Inference && problem.updates()),
        (Arg::DResidual, problem.access(Arg::DResidual) == Some(Access::Accumulate)),
        (Arg::DShift, matches!(blends, [Some(one), Some(other)] if one != other)),
    ];
    let objection = objections.iter().find(|(_, applies)| *applies).map(|(arg, _)| arg);
    missing.or(objection).map_or(Ok(()), |&arg| Err(Reason::Argument(arg)))
}
