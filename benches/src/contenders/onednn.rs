//! oneDNN at its best: primitives that are made and bound once, so that a call only executes them.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use batchnorm::{Activation, Derivative, Error, OneDnn, PrimitiveKey};
use batchnorm_core::{Arg, Backend};
use batchnorm_onednn::direct::{Bindings, Operation, Primitive, Tensor};
use itertools::{Itertools, chain};

use super::calls::Calls;
use crate::job::{Buffers, EPSILON, LINE};
use crate::rows::{Epilogue, Pass, Variation};
use crate::timing::Pace;

/// How long each description of a tensor is tried for. Longer chooses more surely between close ones.
const TRIAL: Duration = Duration::from_millis(6);

/// With fewer channels, oneDNN's channels-first kernel can win on planes of one value.
const FEW_CHANNELS: usize = 8;

/// The quickest description of each batch normalization that has been tried.
static QUICKEST: LazyLock<Mutex<HashMap<PrimitiveKey, Tensor>>> = LazyLock::new(Mutex::default);

/// A layer's primitives. Each pass makes its own when it first runs, so they are tried on real data.
pub(super) struct Direct {
    buffers: Buffers,
    /// As a framework would describe the tensors.
    natural: Tensor,
    threads: usize,
    /// What the batch normalization does itself.
    fused: Activation,
    batch_mean: Block,
    batch_variance: Block,
    /// The mask of a fused ReLU, or the input of a smooth activation.
    kept: Block,
    passes: [Vec<Launch>; 4],
}

impl Calls for Direct {
    fn new(buffers: Buffers) -> Result<Option<Self>> {
        use Variation::{InPlace, Unaligned, VecAligned};
        let row = &buffers.row.clone();
        // The others vary how this library is called, or are what oneDNN's kernels do not take.
        if row.variation.is_some_and(|it| ![InPlace, Unaligned, VecAligned].contains(&it)) {
            return Ok(None);
        }
        let layout = row.layout_of(Arg::X)?;
        let natural = Tensor {
            dims: [row.shape[0], row.channels(), row.shape[2..].iter().product()],
            format: layout.format().context("the layout has no name")?,
            dtype: row.dtype,
        };
        let per_channel = || Block::new(row.channels() * size_of::<f32>());
        let mut direct = Self {
            buffers,
            natural,
            threads: OneDnn::global().threads(),
            fused: Activation::Identity,
            batch_mean: per_channel(),
            batch_variance: per_channel(),
            kept: Block::new(0),
            passes: Default::default(),
        };
        // Only training leaves a mask, and the add of a residual comes before the ReLU.
        if row.epilogue == Epilogue::Relu && row.pass != Pass::FrozenBackward {
            direct.fused = Activation::Relu;
            if !direct.key(direct.batch_norm(row.pass)).fuses_well()? {
                direct.fused = Activation::Identity;
            }
        }
        let first = row.pass.forward();
        let primitive = match Primitive::new(&direct.key(direct.batch_norm(first)), None) {
            Err(Error::Unsupported(_)) => return Ok(None),
            primitive => primitive?,
        };
        direct.kept = Block::new(match row.epilogue.activation().derivative() {
            Derivative::FromInput => layout.span() * row.dtype.size(),
            _ => primitive.workspace_bytes(),
        });
        Ok(Some(direct))
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        if !self.passes[pass as usize].is_empty() {
            return self.passes[pass as usize].iter_mut().try_for_each(Launch::run);
        }
        for (operation, addresses) in self.operations(pass) {
            let mut launch = self.launch(&self.quickest(operation, &addresses)?, &addresses)?;
            launch.run()?;
            self.passes[pass as usize].push(launch);
        }
        Ok(())
    }

    fn implementation(&mut self, pass: Pass) -> Result<String> {
        let names = self.passes[pass as usize].iter().map(|it| it.primitive.implementation());
        Ok(names.process_results(|mut names| names.join(" + "))?)
    }
}

impl Direct {
    fn key(&self, operation: Operation) -> PrimitiveKey {
        PrimitiveKey { operation, tensor: self.natural, threads: self.threads }
    }

    fn batch_norm(&self, pass: Pass) -> Operation {
        let pass = match pass {
            Pass::Inference => batchnorm::Pass::Inference,
            Pass::Forward => batchnorm::Pass::Forward,
            Pass::Backward => batchnorm::Pass::Backward,
            Pass::FrozenBackward => batchnorm::Pass::FrozenBackward,
        };
        Operation::BatchNorm { pass, epsilon: (EPSILON as f32).to_bits(), fused: self.fused }
    }

    /// The operations of a pass, each with its addresses.
    fn operations(&self, pass: Pass) -> Vec<(Operation, Vec<*mut u8>)> {
        use Arg::{
            DResidual, DScale, DShift, Dx, Dy, Mean, Residual, Scale, Shift, Variance, X, Y,
        };
        let replaced = self.buffers.row.replaced();
        let at =
            |arg| self.buffers.address(replaced.filter(|it| it.0 == arg).map_or(arg, |it| it.1));
        let (mean, variance) = match pass {
            Pass::Forward | Pass::Backward => (self.batch_mean.start, self.batch_variance.start),
            Pass::Inference | Pass::FrozenBackward => (at(Mean), at(Variance)),
        };
        let (batch_norm, kept) = (self.batch_norm(pass), self.kept.start);
        let forward = |y| (batch_norm, vec![at(X), mean, variance, at(Scale), at(Shift), y, kept]);
        let backward = |g| {
            (
                batch_norm,
                vec![at(X), mean, variance, at(Scale), g, at(Dx), at(DScale), at(DShift), kept],
            )
        };
        let activation = self.buffers.row.epilogue.activation();
        let reads_z = activation.derivative() == Derivative::FromInput;
        let masked = |z, g| {
            vec![(Operation::ActivationBackward(activation), vec![z, at(Dy), g]), backward(g)]
        };
        match (pass.is_backward(), self.buffers.row.epilogue) {
            (false, _) if self.fused == activation => vec![forward(at(Y))],
            (false, Epilogue::AddRelu) => {
                vec![forward(at(Y)), (Operation::Add(activation), vec![at(Y), at(Residual), at(Y)])]
            }
            (false, _) => {
                let keeps = reads_z && self.buffers.row.pass.is_backward();
                let z = if keeps { kept } else { at(Y) };
                vec![forward(z), (Operation::Activate(activation), vec![z, at(Y)])]
            }
            (true, _) if self.fused == activation => vec![backward(at(Dy))],
            (true, Epilogue::AddRelu) => masked(at(Y), at(DResidual)),
            (true, _) if reads_z => masked(kept, at(Dx)),
            (true, _) => masked(at(Y), at(Dx)),
        }
    }

    fn launch(&self, key: &PrimitiveKey, addresses: &[*mut u8]) -> Result<Launch> {
        let primitive = Primitive::new(key, None)?;
        ensure!(primitive.workspace_bytes() <= self.kept.bytes(), "`{key}` needs a larger mask");
        let (mut bindings, scratchpad) =
            (primitive.bindings()?, Block::new(primitive.scratchpad_bytes()));
        bindings.bind(addresses.iter().copied().chain([scratchpad.start]))?;
        Ok(Launch { primitive, bindings, _scratchpad: scratchpad })
    }

    /// Channels-last rows can be cut into samples in many ways, whose times differ up to 25-fold.
    /// This tries those that ever win.
    fn quickest(&self, operation: Operation, addresses: &[*mut u8]) -> Result<PrimitiveKey> {
        let (key, natural) = (self.key(operation), self.natural);
        let usual = natural.rebatched(self.threads);
        // A trial in place would change its own input.
        match operation {
            Operation::BatchNorm { .. } if addresses.iter().all_unique() => {}
            Operation::BatchNorm { .. } => return Ok(PrimitiveKey { tensor: usual, ..key }),
            _ => return Ok(key),
        }
        let mut known = QUICKEST.lock().expect("no trial has panicked");
        if let Some(&tensor) = known.get(&key) {
            return Ok(PrimitiveKey { tensor, ..key });
        }
        let rows = (natural.dims[1] < FEW_CHANNELS).then(|| self.buffers.row.values_per_channel());
        let others = chain([1, self.threads], rows).filter_map(|batch| natural.with_batch(batch));
        let tensors = chain([usual], others.filter(|_| natural.dims[1] > 1)).unique().collect_vec();
        let mut best = (f64::INFINITY, usual);
        for &tensor in tensors.iter().filter(|_| tensors.len() > 1) {
            let mut launch = self.launch(&PrimitiveKey { tensor, ..key }, addresses)?;
            let us = Pace::default().turn(TRIAL, |turn| turn.time(|| launch.run()))?;
            best = if us < best.0 { (us, tensor) } else { best };
        }
        known.insert(key, best.1);
        Ok(PrimitiveKey { tensor: best.1, ..key })
    }
}

/// A primitive with its memory bound.
struct Launch {
    primitive: Primitive,
    bindings: Bindings,
    _scratchpad: Block,
}

impl Launch {
    fn run(&mut self) -> Result<()> {
        // SAFETY: the addresses are the layer's buffers and blocks, which outlive its launches and
        // have the key's sizes. The key has the threads that OpenMP gives this process.
        Ok(unsafe { self.primitive.execute(&mut self.bindings) }?)
    }
}

/// Zeroed memory that starts on a cache line.
struct Block {
    start: *mut u8,
    storage: Vec<u8>,
}

impl Block {
    fn new(bytes: usize) -> Self {
        let mut storage = vec![0; bytes + LINE];
        Self { start: storage.as_mut_ptr().map_addr(|at| at.next_multiple_of(LINE)), storage }
    }

    fn bytes(&self) -> usize {
        self.storage.len() - LINE
    }
}
