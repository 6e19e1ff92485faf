//! The conformance suite. The emulator runs a sample of its small cases, and a real GPU all.

use std::io::{Write, stderr};
use std::thread;

use batchnorm::backend::{Access, Arg, Backend, Call, Filled, Kernel, Workspace};
use batchnorm::gpu::{Cuda, Cudnn, Gpu};
use batchnorm::{Activation, DType, Error, Format, Pass, Problem, Reason, Result};
use batchnorm_gpu_tests::{Machine, skip};
use batchnorm_testkit::{Group, Hazard, Report, Subject, Tolerance};
use rayon::prelude::*;

use crate::device::Queue;
use crate::{in_teams, on_gpu, pipelined_in_teams};

/// The largest tensors that the emulator is given by default.
const SMALL: usize = 70_000;

/// Runs parts of `groups` side by side. On a real GPU most of the time goes into compiling about a
/// thousand variants, over half of them for one group.
fn run(
    gpu: &'static Gpu,
    backend: &dyn Backend,
    groups: &[Group],
    adjust: impl Fn(Subject) -> Subject + Sync,
) -> Vec<Report> {
    let is_real = Machine::get() == Some(Machine::Real);
    let (count, test) = (if is_real { 16 } else { 2 }, thread::current());
    let parts = Vec::from_iter(groups.iter().flat_map(|&it| (0..count).map(move |at| (it, at))));
    let run = |(group, index)| {
        let queue = Queue::new(gpu);
        let report = adjust(Subject::new(backend).memory(&queue).part(index, count)).run(&[group]);
        if is_real {
            // Past the capture of its output, so that a run that is cut off says how far it got.
            let name = test.name().unwrap_or_default();
            let _ = writeln!(stderr(), "[{}/{count} of {group:?}] {name}: {report}", index + 1);
        }
        report
    };
    let mut reports: Vec<_> = parts.into_par_iter().with_max_len(1).map(run).collect();
    // A size limit can leave nothing of a group.
    reports.retain(|report| report.calls + report.failures.len() > 0);
    assert!(!reports.is_empty());
    reports.iter().for_each(Report::assert_passed);
    reports
}

fn sample(subject: Subject, one_case_in: u32) -> Subject {
    subject.max_elements(SMALL).sampled(one_case_in)
}

#[test]
fn general_kernel_keeps_the_contract() {
    on_gpu(|machine, gpu| {
        run(gpu, &Cuda::new(), Group::DEFAULT, |subject| match machine {
            Machine::Emulated => sample(subject, 3),
            Machine::Real => subject,
        });
    });
}

#[test]
fn general_teams_keep_the_contract() {
    on_gpu(|_, gpu| drop(run(gpu, &in_teams(|_| {}), Group::DEFAULT, |it| sample(it, 7))));
}

#[test]
fn general_teams_that_sum_in_two_stages_and_keep_nothing_on_chip_keep_the_contract() {
    let backend = in_teams(|tuning| (tuning.most_partials, tuning.l1_bytes) = (0, usize::MAX));
    on_gpu(|_, gpu| drop(run(gpu, &backend, Group::DEFAULT, |it| sample(it, 11))));
}

/// The pipeline where it runs a problem. It refuses the others, so that no time goes into them.
#[derive(Debug)]
struct PipelineAlone(Cuda);

impl PipelineAlone {
    fn declines(&self, problem: &Problem) -> bool {
        !self.0.kernel(problem).unwrap().description().starts_with("pipeline")
    }

    fn conforms(&self, gpu: &'static Gpu, adjust: impl Fn(Subject) -> Subject + Sync) {
        let reports = run(gpu, self, Group::DEFAULT, |subject| {
            let alone = Self(self.0);
            adjust(subject).refuses("the general kernel's", move |it| alone.declines(it))
        });
        assert!(reports.iter().map(|report| report.calls).sum::<usize>() > 100);
    }
}

// SAFETY: its kernels are those of `Cuda`.
unsafe impl Backend for PipelineAlone {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn version(&self) -> Result<String, Reason> {
        self.0.version()
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        match self.declines(problem) {
            true => Err(Reason::Pass(problem.pass()).from_backend(self.name())),
            false => self.0.kernel(problem),
        }
    }
}

#[test]
fn pipeline_keeps_the_contract() {
    on_gpu(|machine, gpu| {
        PipelineAlone(Cuda::new().pipelined()).conforms(gpu, |subject| match machine {
            Machine::Emulated => sample(subject, 2),
            Machine::Real => subject,
        });
    });
}

#[test]
fn pipeline_teams_keep_the_contract() {
    on_gpu(|_, gpu| PipelineAlone(pipelined_in_teams(|_| {})).conforms(gpu, |it| sample(it, 3)));
}

/// The emulator changes the order of its threads from one launch to the next.
#[test]
fn every_run_gives_the_same_bits() {
    on_gpu(|_, gpu| {
        let digests = || {
            let groups = [Group::Sizes, Group::Random, Group::Hard];
            let reports = run(gpu, &in_teams(|_| {}), &groups, |it| sample(it, 40));
            Vec::from_iter(reports.iter().map(|report| report.digest))
        };
        assert_eq!(digests(), digests());
    });
}

/// Small enough to run under compute-sanitizer.
#[test]
fn a_few_cases_of_each_kind_pass() {
    on_gpu(|machine, gpu| {
        run(gpu, &pipelined_in_teams(|_| {}), Group::DEFAULT, |it| sample(it, 100));
        run(gpu, &Cuda::new(), Group::DEFAULT, |it| sample(it, 150));
        run(gpu, &in_teams(|it| it.most_partials = 64), Group::DEFAULT, |it| sample(it, 100));
        run_cudnn(machine, gpu, |it| sample(it, 20));
    });
}

#[test]
#[ignore = "takes minutes on the emulator"]
fn our_kernels_keep_the_contract_on_every_case_that_fits() {
    on_gpu(|machine, gpu| {
        let groups = if machine == Machine::Real { &[Group::Huge] } else { Group::DEFAULT };
        run(gpu, &Cuda::new(), groups, |subject| subject);
        run(gpu, &in_teams(|_| {}), Group::DEFAULT, |subject| subject.max_elements(1 << 20));
        PipelineAlone(pipelined_in_teams(|_| {})).conforms(gpu, |it| it.max_elements(1 << 22));
        if machine == Machine::Emulated {
            skip("its longest sums and its tensor of over 2^31 elements need a real GPU");
        }
    });
}

#[test]
fn cudnn_runs_or_refuses_each_case() {
    on_gpu(|machine, gpu| {
        let reports = run_cudnn(machine, gpu, |subject| match machine {
            Machine::Emulated => sample(subject, 1),
            Machine::Real => subject,
        });
        assert!(reports.iter().map(|report| report.calls).sum::<usize>() > 1000);
    });
}

/// The emulator's second GPU needs PTX, plain allocations and cuDNN's plain calls.
#[test]
fn both_backends_conform_on_a_second_gpu() {
    on_gpu(|machine, _| {
        let Ok(gpu) = Gpu::new(1) else { return skip("there is one GPU") };
        run(gpu, &in_teams(|_| {}), Group::DEFAULT, |it| sample(it, 100));
        run_cudnn(machine, gpu, |it| sample(it, 2));
    });
}

/// The emulator's cuDNN computes nothing, so there the suite checks all but the values.
fn run_cudnn(
    machine: Machine,
    gpu: &'static Gpu,
    adjust: impl Fn(Subject) -> Subject + Sync,
) -> Vec<Report> {
    let any = f64::INFINITY;
    let emulated = machine == Machine::Emulated;
    let mut groups = Group::DEFAULT.to_vec();
    groups.retain(|&group| !emulated || group != Group::FiniteDifferences);
    run(gpu, &PreferredCudnn, &groups, |subject| match adjust(as_cudnn(subject)) {
        subject if emulated => {
            subject.tolerance(Tolerance { f32: any, f64: any, f16: any, bf16: any })
        }
        subject => subject,
    })
}

/// cuDNN, with our kernel behind it for the calls that it refuses for their addresses. The suite
/// can only be told of refusals that follow from the problem.
#[derive(Debug)]
struct PreferredCudnn;

#[derive(Debug)]
struct Preferred([Box<dyn Kernel>; 2]);

// SAFETY: both kernels are made from the problem given.
unsafe impl Backend for PreferredCudnn {
    fn name(&self) -> &'static str {
        Cudnn::new().name()
    }

    fn version(&self) -> Result<String, Reason> {
        Cudnn::new().version()
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(Preferred([Cudnn::new().kernel(problem)?, Cuda::new().kernel(problem)?])))
    }
}

impl Kernel for Preferred {
    fn description(&self) -> String {
        self.0[0].description()
    }

    fn scratch_bytes(&self) -> usize {
        self.0[0].scratch_bytes().max(self.0[1].scratch_bytes())
    }

    fn workspace(&self) -> Option<Workspace> {
        self.0[0].workspace()
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        // SAFETY: the scratch suits both. The suite misaligns x along with all else, and then our
        // kernel leaves cuDNN's workspace alone.
        unsafe {
            match self.0[0].run(call) {
                Err(Error::Unsupported(_))
                    if !call.address::<u8>(Arg::X).addr().is_multiple_of(16) =>
                {
                    self.0[1].run(call)
                }
                outcome => outcome,
            }
        }
    }
}

/// What cuDNN lacks, and how far its values may be off.
fn as_cudnn(subject: Subject) -> Subject {
    let hazards = [
        Hazard::Offset,
        Hazard::Outlier,
        Hazard::LongSum,
        Hazard::Range,
        Hazard::NotFinite,
        Hazard::NotFiniteActivation,
        Hazard::RoundedKink,
    ];
    let lacks = |problem: &Problem, args: &[Arg]| !args.iter().all(|&arg| problem.has(arg));
    hazards
        .into_iter()
        .fold(subject, Subject::deviates)
        // Unfused, an f16 residual is added to a value that is already rounded.
        .tolerance(Tolerance { f32: 1e-4, f64: 1e-9, f16: 1e-3, bf16: 1e-3 })
        .refuses("the pass", |it| {
            !matches!(it.pass(), Pass::Inference | Pass::Forward | Pass::Backward)
        })
        .refuses("in place", Problem::in_place)
        .refuses("an update in inference", |it| it.pass() == Pass::Inference && it.updates())
        .refuses("an epsilon that rounds to 0", |it| match it.dtype() {
            DType::F64 => it.epsilon() == 0.0,
            _ => it.epsilon() as f32 == 0.0,
        })
        .refuses("too few values", |it| {
            it.x().is_empty() || (it.pass() != Pass::Inference && it.x().values_per_channel() == 1)
        })
        .refuses("an absent argument", move |it| {
            lacks(it, &[Arg::Scale, if it.pass().is_backward() { Arg::Dx } else { Arg::Shift }])
        })
        .refuses("accumulation", |it| {
            let mixed = it.access(Arg::DScale) != it.access(Arg::DShift);
            it.access(Arg::DResidual) == Some(Access::Accumulate)
                || (mixed && it.has(Arg::DScale) && it.has(Arg::DShift))
        })
        .refuses("the layout", |it| {
            !it.is_uniform() || matches!(it.x().format(), None | Some(Format::Blocked(_)))
        })
        .refuses("the epilogue", |it| match it.activation() {
            Activation::Identity => it.has(Arg::Residual) || it.has(Arg::DResidual),
            Activation::Relu => {
                it.pass() == Pass::Inference
                    || (it.dtype(), it.x().format()) != (DType::F16, Some(Format::ChannelsLast))
                    || !it.channels().is_multiple_of(4)
                    || it.x().values_per_channel() == batch(it)
            }
            _ => true,
        })
        .refuses("the size", |it| {
            let most = match it.pass() {
                Pass::Inference => 65_535,
                _ if it.x().values_per_channel() == batch(it) => 131_070,
                _ => 880_801,
            };
            batch(it) > most || it.x().len() > (1 << 31) - 1024
        })
}

fn batch(problem: &Problem) -> usize {
    problem.x().dims()[usize::from(problem.x().channel_axis() == 0)]
}
