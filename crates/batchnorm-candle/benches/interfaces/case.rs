//! The rows of the table. `batchnorm-py/benches/interfaces.py` knows these variants by name.

use batchnorm::{Activation, Layout, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pass {
    Inference,
    /// Forward with the running update, then backward.
    Training,
    /// Inference, then backward.
    Frozen,
    /// The outputs and the statistics of [`BATCHES`] batches.
    Recalibration,
    /// What a framework takes to differentiate a graph that computes nothing.
    Autograd,
}

pub(crate) const BATCHES: usize = 8;

/// How a case differs from f32, channels-first, with no epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Variant {
    Plain,
    AddRelu,
    Silu,
    Half,
    ChannelsLast,
    /// The last of every five positions is padding.
    Masked,
    Synchronized,
}

pub(crate) const FEATURES: [(&str, Pass, Variant); 14] = [
    ("Inference", Pass::Inference, Variant::Plain),
    ("Inference, add and ReLU", Pass::Inference, Variant::AddRelu),
    ("Inference, bf16", Pass::Inference, Variant::Half),
    ("Inference, channels-last", Pass::Inference, Variant::ChannelsLast),
    ("Training", Pass::Training, Variant::Plain),
    ("Training, add and ReLU", Pass::Training, Variant::AddRelu),
    ("Training, SiLU", Pass::Training, Variant::Silu),
    ("Training, bf16", Pass::Training, Variant::Half),
    ("Training, channels-last", Pass::Training, Variant::ChannelsLast),
    ("Training, masked", Pass::Training, Variant::Masked),
    ("Training, synchronised on one rank", Pass::Training, Variant::Synchronized),
    ("Training, frozen statistics", Pass::Frozen, Variant::Plain),
    ("Recalibration on 8 batches", Pass::Recalibration, Variant::Plain),
    ("The framework's backward alone, of a reshape", Pass::Autograd, Variant::Plain),
];

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) dims: [usize; 4],
    pub(crate) pass: Pass,
    pub(crate) variant: Variant,
}

impl Case {
    pub(crate) fn channels(self) -> usize {
        self.dims[1]
    }

    pub(crate) fn layout(self) -> Result<Layout> {
        match self.variant {
            Variant::ChannelsLast => Layout::channels_last(&self.dims),
            _ => Layout::channels_first(&self.dims),
        }
    }

    pub(crate) fn activation(self) -> Activation {
        match self.variant {
            Variant::AddRelu => Activation::Relu,
            Variant::Silu => Activation::Silu,
            _ => Activation::Identity,
        }
    }
}
