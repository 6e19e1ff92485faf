//! One case on one subject: its calls in order, each of them checked.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};

use batchnorm_core::{Access, Arg, Derivative, Error, GradSums, Moments, Pass, Problem};
use itertools::Itertools;

use super::inputs::Shard;
use super::launch::{Arguments, Launch};
use super::{Report, Subject};
use crate::cases::case::{Case, GRADIENTS, Handover, Mode};
use crate::memory::allocation::HostMemory;
use crate::reference::contract::{Expected, Rounding};
use crate::reference::{Audit, ReferenceBackend};

pub(crate) struct Trial<'a> {
    pub(crate) subject: &'a Subject<'a>,
    pub(crate) case: &'a Case,
    pub(crate) report: &'a mut Report,
}

impl Trial<'_> {
    pub(crate) fn run(&mut self) {
        match self.case.mode {
            Mode::Batch(Handover::Nothing) => drop(self.forward()),
            Mode::Batch(_) | Mode::Given => {
                let known = self.forward();
                self.backward(&known);
            }
            Mode::Steps(cuts) => self.steps(cuts),
        }
    }

    /// Runs the forward pass. Returns what backward takes from it.
    pub(crate) fn forward(&mut self) -> Arguments {
        let (shard, nothing) = (Shard::whole(self.case), Arguments::default());
        let pass = self.passes()[0];
        let mut known = match self.case.mode {
            Mode::Batch(Handover::Foreign) => self.stand_in(pass, shard.arguments(pass, &nothing)),
            Mode::Batch(Handover::From(arrangement)) => {
                let other = self.case.clone().arranged(arrangement);
                let mut after = self.call(pass, &Shard::whole(&other), &nothing);
                after.images.retain(|&arg, _| arg == Arg::Y || !Arg::TENSORS.contains(&arg));
                after
            }
            _ => self.call(pass, &shard, &nothing),
        };
        if self.case.activation.derivative() == Derivative::FromOutput {
            let y = known.output(Arg::Y);
            // A fresh copy is in backward's layout, and has poison in its padding again.
            let y = shard.poisoned(Arg::Y).filled(|channel| y.read(channel));
            known.images.insert(Arg::Y, y);
        }
        if self.case.in_place {
            known.images.remove(&Arg::X);
        }
        known
    }

    pub(crate) fn backward(&mut self, known: &Arguments) -> Arguments {
        self.call(self.passes()[1], &Shard::whole(self.case), known)
    }

    pub(crate) fn passes(&self) -> [Pass; 2] {
        match self.case.mode {
            Mode::Given => [Pass::Inference, Pass::FrozenBackward],
            _ => [Pass::Forward, Pass::Backward],
        }
    }

    fn steps(&mut self, cuts: &[f64]) {
        let (case, rows) = (self.case, self.case.dims[0]);
        let inner = cuts.iter().map(|cut| (cut * rows as f64).round() as usize);
        let bounds = [0].into_iter().chain(inner).chain([rows]);
        let mut shards: Vec<_> = (bounds.tuple_windows())
            .map(|(start, end)| (Shard { case, rows: start..end }, Arguments::default()))
            .collect();
        for pass in [Pass::Moments, Pass::Apply, Pass::GradSums, Pass::GradApply] {
            for (shard, known) in &mut shards {
                let after = self.call(pass, shard, known);
                known.images.extend(after.images);
                // A backend that has damaged the scale has been reported, and the case goes on.
                known.record = after.record.allow_changed_parameters();
            }
            match pass {
                Pass::Moments => exchange(&mut shards, Arg::Moments, Moments::merge),
                Pass::GradSums => exchange(&mut shards, Arg::GradSums, GradSums::merge),
                _ => {}
            }
        }
    }

    /// Runs and checks one call. If the subject does not run it, the reference does, so that the
    /// later calls have their inputs.
    pub(crate) fn call(&mut self, pass: Pass, shard: &Shard, known: &Arguments) -> Arguments {
        let subject = self.subject;
        let mut launch = Launch::new(pass, self.case, shard.arguments(pass, known), subject.memory);
        let problem = launch.problem();
        let outcome = catch_unwind(AssertUnwindSafe(|| launch.run(subject.backend)));
        match (outcome, subject.refusal(&problem)) {
            (Ok(Ok(after)), None) => {
                self.report.calls += 1;
                self.check_memory(&problem, &launch.before, &after);
                self.check_values(&problem, &launch.before, &after);
                return after;
            }
            (Ok(Ok(_)), Some(why)) => self.fail(&problem, format!("it ran, in spite of: {why}")),
            (Ok(Err(Error::Unsupported(_))), Some(why)) => {
                *self.report.refusals.entry(why).or_default() += 1;
            }
            (Ok(Err(error)), _) => self.fail(&problem, error),
            (Err(_), _) => self.fail(&problem, "it panicked"),
        }
        self.stand_in(pass, launch.before)
    }

    fn stand_in(&self, pass: Pass, arguments: Arguments) -> Arguments {
        let mut launch = Launch::new(pass, self.case, arguments, &HostMemory);
        launch.run(&ReferenceBackend).expect("the reference takes every host problem")
    }

    fn check_memory(&mut self, problem: &Problem, before: &Arguments, after: &Arguments) {
        let mut written: Vec<_> = outputs(problem).map(|arg| after.holder(arg)).collect();
        written.extend([Arg::Scratch, Arg::Batches]);
        written.extend((problem.pass() == Pass::Forward).then_some(Arg::Workspace));
        for arg in Arg::ALL.iter().filter(|arg| after.images.contains_key(arg)) {
            let (old, new) = (&before.images[arg], &after.images[arg]);
            let damage = match written.contains(arg) {
                true => new.damage(old),
                false => (new.whole != old.whole).then_some("the input was written"),
            };
            if let Some(damage) = damage {
                self.fail(problem, format!("{arg}: {damage}"));
            }
        }
        if let Some(old) = before.images.get(&Arg::Batches) {
            let has_values = match before.images.get(&Arg::Moments) {
                Some(moments) => moments.values().first().is_some_and(|&count| count > 0.0),
                None => !problem.x().is_empty(),
            };
            let expected = old.count() + u64::from(has_values);
            let actual = after.images[&Arg::Batches].count();
            if actual != expected {
                self.fail(problem, format!("the batch counter is {actual}, not {expected}"));
            }
        }
    }

    fn check_values(&mut self, problem: &Problem, before: &Arguments, after: &Arguments) {
        if outputs(problem).next().is_none() {
            return;
        }
        let mut audit = Audit::new(problem);
        for (&arg, image) in &before.images {
            audit = audit.input(arg, image.bytes());
        }
        let mut digest = DefaultHasher::new();
        self.report.digest.hash(&mut digest);
        for arg in outputs(problem) {
            audit = audit.output(arg, after.output(arg).bytes());
            after.output(arg).bytes().hash(&mut digest);
        }
        self.report.digest = digest.finish();
        if let Some((momentum, estimator)) = self.case.update.filter(|_| problem.updates()) {
            let batches = before.images.get(&Arg::Batches).map_or(0, |image| image.count());
            audit = audit.update(momentum.weight_of_new(batches), estimator);
        }

        let tolerance = self.subject.tolerance.of(problem.dtype());
        let mut misses = Vec::new();
        for worst in audit.worst(0..problem.channels()) {
            if worst.arg == Arg::Y {
                self.report.worst_y = Some(worst.error.max(self.report.worst_y.unwrap_or(0.0)));
            }
            misses.extend((worst.error > tolerance).then(|| worst.to_string()));
        }
        for &(arg, answer) in self.case.answers.iter().filter(|it| outputs(problem).contains(&it.0))
        {
            let (actual, dtype) = (after.output(arg).values(), after.output(arg).array().dtype);
            // Answers are written with six digits.
            let close = |(&actual, &value): (&f64, &f64)| {
                let expected = Expected { value, size: value.abs().max(1.0) };
                expected.error(actual, Rounding::to(dtype)) <= tolerance.max(1e-5)
            };
            if !actual.iter().zip(answer.iter().cycle()).all(close) {
                misses.push(format!(
                    "{arg} starts {:?}, not {answer:?}",
                    &actual[..actual.len().min(4)]
                ));
            }
        }
        match self.case.hazard.filter(|hazard| self.subject.deviations.contains(hazard)) {
            _ if misses.is_empty() => {}
            Some(hazard) => *self.report.deviations.entry(hazard).or_default() += 1,
            None => self.fail(problem, misses.join("; ")),
        }
    }

    pub(crate) fn fail(&mut self, call: &dyn std::fmt::Display, what: impl std::fmt::Display) {
        let Case { name, seed, hazard, unaligned, mode, .. } = self.case;
        let mut label = format!("{name}, seed {seed}, {mode:?}");
        label.extend(unaligned.then_some(", unaligned"));
        label.extend(hazard.map(|hazard| format!(", Hazard::{hazard:?}")));
        self.report.failures.push(format!("{call} [{label}]: {what}"));
    }
}

/// The floating-point arguments that a call writes.
fn outputs(problem: &Problem) -> impl Iterator<Item = Arg> {
    let written = |arg: &Arg| match problem.access(*arg) {
        Some(Access::Write) => true,
        Some(Access::Accumulate) => GRADIENTS.contains(arg),
        Some(Access::Read) | None => false,
    };
    Arg::ALL.iter().copied().filter(written)
}

/// Gives every shard the merged entries of all.
fn exchange<R: bytemuck::Pod>(shards: &mut [(Shard, Arguments)], arg: Arg, merge: fn(R, R) -> R) {
    let (first, _) = &shards[0];
    let merged = first.poisoned(arg).filled(|channel| {
        let entry = |known: &Arguments| bytemuck::cast_slice(&known.images[&arg].read(channel))[0];
        let all = shards.iter().map(|(_, known)| entry(known)).fold(R::zeroed(), merge);
        bytemuck::cast_slice(&[all]).to_vec()
    });
    for (_, known) in shards {
        known.images.insert(arg, merged.clone());
    }
}
