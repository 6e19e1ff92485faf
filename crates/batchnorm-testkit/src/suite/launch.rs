//! One call of a backend: images up, the plan run, images down.

use std::collections::HashMap;

use batchnorm_core::{Access, Arg, Backend, Buffer, BufferMut, Dy, Grad, Op, Pass, Plan, Problem};
use batchnorm_core::{ForwardRecord, Result, Running, SavedMut, SavedRef, Scalar, View, ViewMut};

use crate::cases::case::Case;
use crate::memory::image::{Image, Images};
use crate::memory::{Allocation, Memory};

/// A call's arguments on the host.
#[derive(Clone, Debug, Default)]
pub(crate) struct Arguments {
    pub(crate) images: Images,
    /// The record of the last call that gave `y`.
    pub(crate) record: ForwardRecord,
}

impl Arguments {
    /// The argument whose memory an output goes to: its own, unless it is written in place.
    pub(crate) fn holder(&self, output: Arg) -> Arg {
        match output {
            _ if self.images.contains_key(&output) => output,
            Arg::Y => Arg::X,
            Arg::Dx => Arg::Dy,
            Arg::UpdatedMean => Arg::RunningMean,
            Arg::UpdatedVariance => Arg::RunningVariance,
            _ => output,
        }
    }

    pub(crate) fn output(&self, arg: Arg) -> &Image {
        &self.images[&self.holder(arg)]
    }
}

/// A call whose arguments are on the device.
pub(crate) struct Launch<'a> {
    pass: Pass,
    case: &'a Case,
    memory: &'a dyn Memory,
    pub(crate) before: Arguments,
    allocations: HashMap<Arg, Box<dyn Allocation + 'a>>,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(
        pass: Pass,
        case: &'a Case,
        given: Arguments,
        memory: &'a dyn Memory,
    ) -> Self {
        let before = Arguments { images: Images::new(), record: given.record };
        let mut launch = Self { pass, case, memory, before, allocations: HashMap::new() };
        given.images.into_iter().for_each(|(arg, image)| launch.upload(arg, image));
        launch
    }

    pub(crate) fn problem(&self) -> Problem {
        let problem = self.op(&mut { self.before.record }).and_then(|op| op.problem());
        problem.unwrap_or_else(|error| panic!("`{}` is not a valid case: {error}", self.case.name))
    }

    /// Plans and runs the call, with poisoned scratch, and returns the arguments after it.
    pub(crate) fn run(&mut self, backend: &dyn Backend) -> Result<Arguments> {
        let plan = Plan::new(backend, &self.problem())?;
        // One byte past an aligned address, the scratch that the kernel sees ends at the guard.
        self.upload(Arg::Scratch, Image::flat(Arg::Scratch, Scalar::U8, plan.scratch_bytes(), 1));
        if self.pass == Pass::Forward && self.case.lends_workspace() {
            let offset = self.case.unaligned.into();
            let image = Image::flat(Arg::Workspace, Scalar::U8, plan.attachment_bytes(), offset);
            self.upload(Arg::Workspace, image);
        }
        let mut after = self.before.clone();
        plan.run(self.op(&mut after.record)?, self.write(Arg::Scratch))?;
        for (arg, image) in &mut after.images {
            self.allocations[arg].download(0, &mut image.whole);
        }
        Ok(after)
    }

    fn upload(&mut self, arg: Arg, image: Image) {
        let mut allocation = self.memory.allocate_around(image.whole.len(), image.range.clone());
        allocation.upload(0, &image.whole);
        self.allocations.insert(arg, allocation);
        self.before.images.insert(arg, image);
    }

    fn op<'s>(&'s self, record: &'s mut ForwardRecord) -> Result<Op<'s>> {
        use Arg::*;
        let (x, case) = (self.view(X)?, self.case);
        let replaces_dy = case.replaces_dy() && self.pass != Pass::GradSums;
        let dy = || match replaces_dy {
            true => self.view_mut(Dy).map(self::Dy::ReplaceWithDx),
            false => self.view(Dy).map(self::Dy::Keep),
        };
        let mut op = match self.pass {
            Pass::Inference if !self.has(Y) => {
                Op::inference_in_place(self.view_mut(X)?, self.read(Mean), self.read(Variance))
            }
            Pass::Inference => {
                Op::inference(x, self.view_mut(Y)?, self.read(Mean), self.read(Variance))
            }
            Pass::Forward => {
                let saved = self.has(Saved).then(|| SavedMut::lent(self.write(Saved)));
                let saved = saved.map(|saved| match self.has(Workspace) {
                    true => saved.with_workspace(self.write(Workspace)),
                    false => saved,
                });
                Op::forward(x, self.view_mut(Y)?).with(saved, Op::save)
            }
            Pass::Backward => {
                let saved = SavedRef::new(self.read(Saved), &self.before.record);
                match self.has(Workspace) {
                    true => Op::backward(x, dy()?, saved.with_workspace(self.read(Workspace))),
                    false => Op::backward(x, dy()?, saved),
                }
            }
            Pass::FrozenBackward => {
                Op::frozen_backward(x, dy()?, self.read(Mean), self.read(Variance))
            }
            Pass::Moments => Op::moments(x, self.write(Moments)),
            Pass::Apply => Op::apply(x, self.view_mut(Y)?, self.read(Moments)),
            Pass::GradSums => {
                Op::grad_sums(x, self.view(Dy)?, self.read(Moments), self.write(GradSums))
            }
            Pass::GradApply => Op::grad_apply(x, dy()?, self.read(Moments), self.read(GradSums)),
        };
        for &arg in Arg::ALL.iter().filter(|&&arg| self.has(arg)) {
            op = match arg {
                Scale => op.scale(self.read(arg)),
                Shift => op.shift(self.read(arg)),
                Residual => op.residual(self.view(arg)?),
                Y if self.pass.is_backward() => op.output(self.view(arg)?),
                Dx => op.dx(self.grad(arg, self.view_mut(arg)?)),
                DResidual => op.dresidual(self.grad(arg, self.view_mut(arg)?)),
                DScale => op.dscale(self.grad(arg, self.write(arg))),
                DShift => op.dshift(self.grad(arg, self.write(arg))),
                RunningMean => op.update(self.running()),
                _ => op,
            };
        }
        op = match self.pass {
            Pass::Moments | Pass::Backward => op,
            Pass::Inference | Pass::Forward | Pass::Apply => {
                op.epsilon(case.epsilon).activation(case.activation).record(record)
            }
            Pass::FrozenBackward | Pass::GradSums | Pass::GradApply => {
                op.matching(&self.before.record)
            }
        };
        Ok(op.stream(self.memory.stream()))
    }

    fn running(&self) -> Running<'_> {
        let (momentum, estimator) =
            self.case.update.expect("only an update has running statistics");
        let [mean, variance] =
            [Arg::UpdatedMean, Arg::UpdatedVariance].map(|arg| self.write(self.before.holder(arg)));
        let mut running = Running::new(mean, variance).momentum(momentum).estimator(estimator);
        if self.has(Arg::UpdatedMean) {
            running =
                running.starting_from(self.read(Arg::RunningMean), self.read(Arg::RunningVariance));
        }
        if self.has(Arg::Batches) { running.batches(self.write(Arg::Batches)) } else { running }
    }

    fn grad<T>(&self, arg: Arg, output: T) -> Grad<T> {
        match self.case.optional[&arg] {
            Access::Accumulate => Grad::Accumulate(output),
            _ => Grad::Write(output),
        }
    }

    fn has(&self, arg: Arg) -> bool {
        self.allocations.contains_key(&arg)
    }

    fn parts(&self, arg: Arg) -> (*mut u8, usize, Scalar) {
        let Image { scalar, range, .. } = &self.before.images[&arg];
        let address = self.allocations[&arg].address().wrapping_add(range.start);
        (address, range.len() / scalar.size(), *scalar)
    }

    fn read(&self, arg: Arg) -> Buffer<'_> {
        let (address, len, scalar) = self.parts(arg);
        // SAFETY: the argument has an uploaded allocation of its own, and an op takes it once.
        unsafe { Buffer::from_raw_parts(address, len, scalar, self.memory.device()) }
    }

    fn write(&self, arg: Arg) -> BufferMut<'_> {
        let (address, len, scalar) = self.parts(arg);
        // SAFETY: as for `read`.
        unsafe { BufferMut::from_raw_parts(address, len, scalar, self.memory.device()) }
    }

    fn view(&self, arg: Arg) -> Result<View<'_>> {
        View::new(self.read(arg), &self.before.images[&arg].array().layout)
    }

    fn view_mut(&self, arg: Arg) -> Result<ViewMut<'_>> {
        ViewMut::new(self.write(arg), &self.before.images[&arg].array().layout)
    }
}
