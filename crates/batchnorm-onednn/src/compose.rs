//! Turns a problem into a program.
//!
//! Every primitive of a program works in the one [`Working`] layout. Inputs in any other are first
//! brought into scratch, and such outputs are delivered from there.

use batchnorm_core::{
    Access, Activation, Arg, Derivative, Pass, Problem, Repack, Result, SavedArray,
};

use crate::PrimitiveKey;
use crate::key::{Operation, Tensor};
use crate::primitive::{Primitives, cached};
use crate::program::{Instruction, Place, Program, Statistics};
use crate::working::Working;

/// Whether the mask of a fused ReLU goes from forward to backward.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReluMask {
    InWorkspace,
    Unsaved,
}

pub(crate) struct Composer<'a> {
    pub(crate) problem: &'a Problem,
    pub(crate) cache: &'a Primitives,
    pub(crate) working: Working,
    pub(crate) threads: usize,
    pub(crate) program: Program,
}

/// The passes.
impl Composer<'_> {
    /// Whether the call can write or read the workspace of a fused ReLU.
    pub(crate) fn has_workspace(&self) -> Result<bool> {
        Ok(self.problem.has(Arg::Saved) && self.fusion()? == Activation::Relu)
    }

    /// The activation if the batch normalization is to do it, and otherwise none.
    fn fusion(&self) -> Result<Activation> {
        let (problem, activation) = (self.problem, self.problem.activation());
        let possible = match activation {
            _ if problem.x().is_empty() => false,
            // The add comes between the two, and its gradient between theirs.
            _ if problem.has(Arg::Residual) || problem.has(Arg::DResidual) => false,
            Activation::Relu => true,
            Activation::LeakyRelu { .. } => problem.pass() == Pass::Inference,
            _ => false,
        };
        let fuses = possible && self.batch_norm_key(problem.pass(), activation).fuses_well()?;
        Ok(if fuses { activation } else { Activation::Identity })
    }

    pub(crate) fn compose(mut self, mask: ReluMask) -> Result<Program> {
        match self.problem.pass() {
            _ if self.problem.channels() == 0 => {}
            _ if self.problem.x().is_empty() => self.empty(),
            pass if pass.is_backward() => self.backward(mask)?,
            _ => self.forward(mask)?,
        }
        Ok(self.program)
    }

    fn empty(&mut self) {
        for gradient in [Arg::DScale, Arg::DShift] {
            if self.problem.access(gradient) == Some(Access::Write) {
                self.push(Instruction::Fill { place: gradient.into(), value: 0.0 });
            }
        }
        if !self.problem.pass().is_backward() {
            let batch = self.batch_statistics();
            self.push(Instruction::Fill { place: batch.mean, value: 0.0 });
            self.push(Instruction::Fill { place: batch.variance, value: 0.0 });
            self.push(Instruction::Finish(batch));
        }
    }

    fn forward(&mut self, mask: ReluMask) -> Result<()> {
        let (pass, activation) = (self.problem.pass(), self.problem.activation());
        let x = self.input(Arg::X)?;
        let affine = [self.parameter(Arg::Scale, 1.0), self.parameter(Arg::Shift, 0.0)];
        let statistics = self.statistics();
        let plain = Normalise { pass, fused: Activation::Identity, x, statistics, affine };

        let mut batch = statistics;
        if pass == Pass::Inference && self.problem.updates() {
            // oneDNN measures a batch only while it normalises it.
            batch = self.batch_statistics();
            let (measure, unused) = (Normalise { pass: Pass::Forward, ..plain }, self.temporary());
            self.normalise(Normalise { statistics: batch, ..measure }, unused, ReluMask::Unsaved)?;
        }

        let (fused, y) = (self.fusion()?, self.output(Arg::Y));
        self.normalise(Normalise { fused, ..plain }, y, mask)?;
        if self.problem.has(Arg::Residual) {
            let residual = self.input(Arg::Residual)?;
            self.primitive(Operation::Add(activation), &[y, residual, y])?;
        } else if fused != activation {
            self.primitive(Operation::Activate(activation), &[y, y])?;
        }
        self.deliver(y, Arg::Y)?;
        if self.problem.has(Arg::Saved) || self.problem.updates() {
            self.push(Instruction::Finish(batch));
        }
        Ok(())
    }

    fn backward(&mut self, mask: ReluMask) -> Result<()> {
        let (pass, activation) = (self.problem.pass(), self.problem.activation());
        let (x, dy) = (self.input(Arg::X)?, self.input(Arg::Dy)?);
        let (scale, statistics) = (self.parameter(Arg::Scale, 1.0), self.statistics());
        let dx = self.output(Arg::Dx);

        let fused = if mask == ReluMask::InWorkspace { activation } else { Activation::Identity };
        let mut g = dy;
        if fused != activation {
            let source = match activation.derivative() {
                Derivative::FromOutput => self.input(Arg::Y)?,
                Derivative::One | Derivative::FromInput => self.recompute(x, statistics, scale)?,
            };
            // The primitives work in place, so `g` needs no memory of its own.
            g = if self.is_direct(Arg::DResidual) { Arg::DResidual.into() } else { dx };
            self.primitive(Operation::ActivationBackward(activation), &[source, dy, g])?;
        }
        self.deliver(g, Arg::DResidual)?;

        let [dscale, dshift] =
            [Arg::DScale, Arg::DShift].map(|arg| match self.problem.access(arg) {
                Some(Access::Write) => arg.into(),
                _ => self.per_channel(),
            });
        let Statistics { mean, variance } = statistics;
        let places = [x, mean, variance, scale, g, dx, dscale, dshift];
        self.batch_norm(pass, fused, &places, mask)?;
        for (gradient, total) in [(dscale, Arg::DScale), (dshift, Arg::DShift)] {
            if self.problem.access(total) == Some(Access::Accumulate) {
                self.push(Instruction::Accumulate { gradient, total });
            }
        }
        self.deliver(dx, Arg::Dx)
    }

    /// Computes again what went into the activation.
    fn recompute(&mut self, x: Place, statistics: Statistics, scale: Place) -> Result<Place> {
        let (affine, z) = ([scale, self.parameter(Arg::Shift, 0.0)], self.temporary());
        let (pass, fused) = (Pass::Inference, Activation::Identity);
        self.normalise(Normalise { pass, fused, x, statistics, affine }, z, ReluMask::Unsaved)?;
        if self.problem.has(Arg::Residual) {
            let residual = self.input(Arg::Residual)?;
            self.primitive(Operation::Add(Activation::Identity), &[z, residual, z])?;
        }
        Ok(z)
    }
}

/// The inputs of a forward primitive.
#[derive(Clone, Copy)]
struct Normalise {
    pass: Pass,
    fused: Activation,
    x: Place,
    statistics: Statistics,
    /// The scale and the shift.
    affine: [Place; 2],
}

/// Where the tensors and parameters are.
impl Composer<'_> {
    /// An input in the working layout.
    fn input(&mut self, arg: Arg) -> Result<Place> {
        let working = self.working;
        let elsewhere = self.problem.layout(arg).filter(|it| !it.same_offsets(&working.layout));
        let Some(view) = elsewhere else { return Ok(arg.into()) };
        let dense = self.temporary();
        match working.format_of(view) {
            Some(format) => {
                let reorder =
                    Operation::Reorder { to: working.tensor.format, access: Access::Write };
                let key = PrimitiveKey {
                    tensor: Tensor { format, ..working.tensor },
                    ..self.key(reorder)
                };
                self.run(key, vec![arg.into(), dense])?;
            }
            None => {
                self.program.names.push("repack".to_owned());
                self.push(Instruction::Gather {
                    repack: Repack::elements(view, &working.layout),
                    view: arg,
                    dense,
                });
            }
        }
        Ok(dense)
    }

    /// Whether a primitive can write this output where the caller wants it.
    fn is_direct(&self, arg: Arg) -> bool {
        self.problem.access(arg) == Some(Access::Write)
            && self.problem.layout(arg).is_some_and(|it| it.same_offsets(&self.working.layout))
    }

    /// Where a primitive writes an output, wanted or not, for [`Self::deliver`] to take.
    fn output(&mut self, arg: Arg) -> Place {
        if self.is_direct(arg) { arg.into() } else { self.temporary() }
    }

    /// Writes or adds a tensor in the working layout to an output, if the call has it.
    fn deliver(&mut self, dense: Place, arg: Arg) -> Result<()> {
        let problem = self.problem;
        let Some((view, access)) = problem.layout(arg).zip(problem.access(arg)) else {
            return Ok(());
        };
        match self.working.format_of(view) {
            _ if dense == arg.into() => {}
            Some(to) => self.primitive(Operation::Reorder { to, access }, &[dense, arg.into()])?,
            None => {
                self.program.names.push("repack".to_owned());
                let repack = Repack::elements(view, &self.working.layout);
                self.push(Instruction::Scatter { repack, view: arg, dense, access });
            }
        }
        if view.channels() % view.block() != 0 {
            self.push(Instruction::ClearPadding { repack: Repack::padding(view), view: arg });
        }
        Ok(())
    }

    /// The scale or the shift, or `default` for every channel.
    fn parameter(&mut self, arg: Arg, default: f32) -> Place {
        if self.problem.has(arg) {
            return arg.into();
        }
        let place = self.per_channel();
        self.push(Instruction::Fill { place, value: default });
        place
    }

    /// The statistics that normalise.
    fn statistics(&mut self) -> Statistics {
        match self.problem.has(Arg::Mean) {
            true => Statistics { mean: Arg::Mean.into(), variance: Arg::Variance.into() },
            false => self.batch_statistics(),
        }
    }

    fn batch_statistics(&mut self) -> Statistics {
        let [mean, variance] = [SavedArray::Mean, SavedArray::Variance].map(|array| {
            match self.problem.has(Arg::Saved) {
                true => Place::saved(array, self.problem.channels()),
                false => self.per_channel(),
            }
        });
        Statistics { mean, variance }
    }

    fn temporary(&mut self) -> Place {
        self.scratch(self.working.layout.span() * self.problem.dtype().size())
    }

    fn per_channel(&mut self) -> Place {
        self.scratch(self.problem.channels() * size_of::<f32>())
    }

    fn scratch(&mut self, bytes: usize) -> Place {
        Place { arg: Arg::Scratch, offset: self.program.scratch.take(bytes) }
    }
}

/// The primitives.
impl Composer<'_> {
    fn normalise(&mut self, inputs: Normalise, y: Place, mask: ReluMask) -> Result<()> {
        let Normalise { pass, fused, x, statistics, affine: [scale, shift] } = inputs;
        let places = [x, statistics.mean, statistics.variance, scale, shift, y];
        self.batch_norm(pass, fused, &places, mask)
    }

    /// Adds a batch normalization on `places` and a workspace, which may be empty.
    fn batch_norm(
        &mut self,
        pass: Pass,
        fused: Activation,
        places: &[Place],
        mask: ReluMask,
    ) -> Result<()> {
        let key = self.batch_norm_key(pass, fused);
        let bytes = cached(self.cache, &key)?.workspace_bytes();
        let workspace = match mask {
            ReluMask::Unsaved => self.scratch(bytes),
            ReluMask::InWorkspace => {
                self.program.workspace_bytes = bytes;
                Arg::Workspace.into()
            }
        };
        self.run(key, [places, &[workspace]].concat())
    }

    fn batch_norm_key(&self, pass: Pass, fused: Activation) -> PrimitiveKey {
        let epsilon = (self.problem.epsilon() as f32).to_bits();
        let tensor = self.working.tensor.rebatched(self.threads);
        PrimitiveKey { tensor, ..self.key(Operation::BatchNorm { pass, epsilon, fused }) }
    }

    fn primitive(&mut self, operation: Operation, places: &[Place]) -> Result<()> {
        self.run(self.key(operation), places.to_vec())
    }

    fn key(&self, operation: Operation) -> PrimitiveKey {
        PrimitiveKey { operation, tensor: self.working.tensor, threads: self.threads }
    }

    fn run(&mut self, key: PrimitiveKey, mut places: Vec<Place>) -> Result<()> {
        let primitive = cached(self.cache, &key)?;
        let scratchpad_bytes = primitive.scratchpad_bytes();
        places.push(self.scratch(scratchpad_bytes));
        self.program.names.push(primitive.implementation()?);
        self.push(Instruction::Primitive { key, places, scratchpad_bytes });
        Ok(())
    }

    fn push(&mut self, instruction: Instruction) {
        self.program.instructions.push(instruction);
    }
}
