//! The kinds of input that are hard on a batch norm.

/// A kind of input on which a backend may [declare](crate::Subject::deviates) that it misses its tolerance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Hazard {
    /// A mean far larger than the deviation, or a constant channel.
    Offset,
    /// Spikes, jumps, ramps and sparse data.
    Outlier,
    /// So many values in a channel that a plain f32 sum drifts.
    LongSum,
    /// Values whose squares or products overflow or underflow, and subnormals.
    Range,
    /// NaN or infinity in an input, with no activation.
    NotFinite,
    /// NaN or infinity on its way through an activation.
    NotFiniteActivation,
    /// A value that is on an activation's kink only once it is rounded to the stored type.
    RoundedKink,
}
