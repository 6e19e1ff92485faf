//! The cases of the conformance suite.

mod activations;
mod hard;
mod known;
mod layouts;
mod options;
mod pretrained;
mod random;
mod sizes;

use batchnorm_core::{Activation, DType};

use crate::cases::case::Case;
use crate::cases::data::Rng;
pub(crate) use known::notorious;

/// A part of the conformance suite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    /// Small inputs whose results are written out, and tensors with one value or none.
    KnownAnswers,
    /// Ranks, channel axes, formats, slices, broadcasts, mixed layouts, unaligned and in place.
    Layouts,
    /// The residual and each activation, on and around their kinks.
    Epilogues,
    /// Each gradient skipped, written or accumulated, and each way to hand over from forward.
    Gradients,
    /// Running statistics and the batch counter.
    Updates,
    /// The four steps on even, uneven and empty shards.
    Steps,
    /// Sizes below, at and above each power of two.
    Sizes,
    /// Tensors of up to 12 MB, which are split over threads.
    Large,
    /// Seeded shapes, strides and options.
    Random,
    /// Gradients against finite differences.
    FiniteDifferences,
    /// Inputs that are offset, spiked, huge, tiny or not finite.
    Hard,
    /// Scales, variances and data like those of pretrained networks.
    Pretrained,
    /// The activations that backward recomputes, with seeded options, NaN and finite differences.
    Activations,
    /// Uncached outputs in every type, very long sums, and more than 2³¹ elements. It needs 9 GB.
    Huge,
}

impl Group {
    /// All but [`Group::Huge`].
    pub const DEFAULT: &[Self] = &[
        Self::KnownAnswers,
        Self::Layouts,
        Self::Epilogues,
        Self::Gradients,
        Self::Updates,
        Self::Steps,
        Self::Sizes,
        Self::Large,
        Self::Random,
        Self::FiniteDifferences,
        Self::Hard,
        Self::Pretrained,
        Self::Activations,
    ];

    pub(crate) fn cases(self, rng: &mut Rng) -> Vec<Case> {
        match self {
            Self::KnownAnswers => known::answers(),
            Self::Layouts => layouts::cases(rng),
            Self::Epilogues => options::epilogues(),
            Self::Gradients => options::gradients(),
            Self::Updates => options::updates(),
            Self::Steps => options::steps(),
            Self::Sizes => sizes::boundaries(rng),
            Self::Large => sizes::large(rng),
            Self::Random => (0..600).map(|_| random::case(rng)).collect(),
            Self::FiniteDifferences => options::differentiable(&ACTIVATIONS),
            Self::Hard => hard::cases(rng),
            Self::Pretrained => pretrained::cases(rng),
            Self::Activations => activations::cases(rng),
            Self::Huge => {
                let streaming = DType::ALL.into_iter().flat_map(|dtype| sizes::streaming(dtype, 2));
                streaming.chain(known::huge()).collect()
            }
        }
    }
}

/// At least one of each [`Derivative`](batchnorm_core::Derivative). [`Group::Activations`] has the rest.
const ACTIVATIONS: [Activation; 5] = [
    Activation::Identity,
    Activation::Relu,
    Activation::Relu6,
    Activation::LeakyRelu { slope: 0.1 },
    Activation::Silu,
];
