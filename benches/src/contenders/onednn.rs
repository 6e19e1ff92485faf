//! oneDNN at its best: primitives that are made and bound once, so that a call only executes them.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use batchnorm::{Activation, Arg, Backend, Error, OneDnn, PrimitiveKey};
use batchnorm_onednn::direct::{Bindings, Operation, Primitive, Tensor};
use itertools::{Itertools, chain};

use super::{Calls, Contender, Program, Role, Sequence};
use crate::arena::Memory;
use crate::job::{EPSILON, LINE, Layer};
use crate::row::{Epilogue, Pass, Variation};
use crate::timing::Budget;

pub(super) const ONEDNN: Contender = Contender {
    name: "onednn",
    role: Role::Peer,
    program: Program::Rust(|job, memory| Sequence::<Direct>::prepare(job, memory)),
    // A spinning thread that shares a core with a working one halves its speed.
    environment: &[("OMP_PROC_BIND", "true")],
};

/// How long each description of a tensor is tried for. Longer chooses more surely between close ones.
const TRIAL: Duration = Duration::from_millis(6);

/// With fewer channels, oneDNN's channels-first kernel can win on planes of one value.
const FEW_CHANNELS: usize = 8;

/// The quickest description of each batch normalization that has been tried.
static QUICKEST: LazyLock<Mutex<HashMap<PrimitiveKey, Tensor>>> = LazyLock::new(Mutex::default);

/// A layer's primitives. Each pass makes its own when it first runs, so they are tried on real data.
struct Direct<'m> {
    layer: Layer,
    memory: &'m Memory,
    /// As a framework would describe the tensors.
    natural: Tensor,
    threads: usize,
    /// What the batch normalization does itself.
    fused: Activation,
    batch_mean: Block,
    batch_variance: Block,
    /// The mask of a fused ReLU, or the input of a SiLU.
    kept: Block,
    passes: [Vec<Launch>; 4],
}

impl<'m> Calls<'m> for Direct<'m> {
    fn new(layer: &Layer, memory: &'m Memory) -> Result<Option<Self>> {
        let row = &layer.row;
        // These vary how this library is called, or are views that oneDNN's kernels do not take.
        use Variation::{Allocating, ChannelSlice, Crop, FirstCall, MixedLayouts};
        if matches!(
            row.variation,
            Some(Allocating | FirstCall | ChannelSlice | Crop | MixedLayouts)
        ) {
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
            layer: layer.clone(),
            memory,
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
        let first = row.pass.differentiates().unwrap_or(row.pass);
        let primitive = match Primitive::new(&direct.key(direct.batch_norm(first)), None) {
            Err(Error::Unsupported(_)) => return Ok(None),
            primitive => primitive?,
        };
        direct.kept = Block::new(match row.epilogue {
            Epilogue::Silu => layout.span() * row.dtype.size(),
            _ => primitive.workspace_bytes(),
        });
        Ok(Some(direct))
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        if !self.passes[pass as usize].is_empty() {
            return self.passes[pass as usize].iter_mut().try_for_each(Launch::run);
        }
        for (operation, addresses) in self.steps(pass) {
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

impl Direct<'_> {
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
    fn steps(&self, pass: Pass) -> Vec<(Operation, Vec<*mut u8>)> {
        use Arg::{
            DResidual, DScale, DShift, Dx, Dy, Mean, Residual, Scale, Shift, Variance, X, Y,
        };
        let at =
            |arg| self.layer.place(arg).map_or(std::ptr::null_mut(), |it| self.memory.address(it));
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
        let activation = self.layer.row.epilogue.activation();
        let gated =
            |gate, g| vec![(Operation::Gate(activation), vec![gate, at(Dy), g]), backward(g)];
        match (pass.is_backward(), self.layer.row.epilogue) {
            (false, _) if self.fused == activation => vec![forward(at(Y))],
            (false, Epilogue::AddRelu) => {
                vec![forward(at(Y)), (Operation::Add(activation), vec![at(Y), at(Residual), at(Y)])]
            }
            (false, epilogue) => {
                let keeps = epilogue == Epilogue::Silu && self.layer.row.pass.is_backward();
                let z = if keeps { kept } else { at(Y) };
                vec![forward(z), (Operation::Activate(activation), vec![z, at(Y)])]
            }
            (true, _) if self.fused == activation => vec![backward(at(Dy))],
            (true, Epilogue::AddRelu) => gated(at(Y), at(DResidual)),
            (true, Epilogue::Silu) => gated(kept, at(Dx)),
            (true, _) => gated(at(Y), at(Dx)),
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
        let rows = (natural.dims[1] < FEW_CHANNELS).then(|| self.layer.row.values_per_channel());
        let others = chain([1, self.threads], rows).filter_map(|batch| natural.with_batch(batch));
        let tensors = chain([usual], others.filter(|_| natural.dims[1] > 1)).unique().collect_vec();
        let mut best = (f64::INFINITY, usual);
        for &tensor in tensors.iter().filter(|_| tensors.len() > 1) {
            let mut launch = self.launch(&PrimitiveKey { tensor, ..key }, addresses)?;
            for batch in Budget::new(TRIAL).sample(|| launch.run())?.0 {
                if batch.seconds / (batch.calls as f64) < best.0 {
                    best = (batch.seconds / batch.calls as f64, tensor);
                }
            }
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
