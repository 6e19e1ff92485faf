//! The suite catches backends that are wrong in the ways that real ones have been.

use batchnorm_core::{Access, Activation, Arg, Backend, Call, DType, Filled, Format, Kernel};
use batchnorm_core::{Layout, Pass, Problem, Reason, Result};
use batchnorm_testkit::{Group, Hazard, ReferenceBackend, Report, Subject};

/// The reference, with a fault in its calls on f32 data.
#[derive(Clone, Copy, Debug)]
struct Faulty(fn(&Tampered));

// SAFETY: its kernel takes the problem from each call.
unsafe impl Backend for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn version(&self) -> Result<String, Reason> {
        Ok(String::new())
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        match problem.dtype() {
            DType::F32 => Ok(Box::new(*self)),
            dtype => Err(Reason::DType(dtype).from_backend(self.name())),
        }
    }
}

impl Kernel for Faulty {
    fn description(&self) -> String {
        String::new()
    }

    fn scratch_bytes(&self) -> usize {
        size_of::<f32>()
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        self.0(&Tampered(call));
        Ok(Filled::No)
    }
}

struct Tampered<'a>(&'a Call<'a>);

impl Tampered<'_> {
    fn compute(&self) -> &Problem {
        // SAFETY: the reference takes every host call, and needs no scratch.
        unsafe { ReferenceBackend.run(self.0) }.unwrap();
        self.0.problem()
    }

    /// Changes the value at `offset` of an argument, if the call has it. Returns the old one.
    fn edit(&self, arg: Arg, offset: isize, change: impl Fn(f32) -> f32) -> Option<f32> {
        let first = self.0.address::<f32>(arg);
        // SAFETY: the faults stay within an argument and the guards that the suite puts around it.
        (!first.is_null())
            .then(|| unsafe { first.offset(offset).replace(change(*first.offset(offset))) })
    }

    fn read(&self, arg: Arg, offset: usize) -> Option<f32> {
        self.edit(arg, offset as isize, |value| value)
    }

    /// The layout of a tensor that is written and not empty.
    fn written(&self, arg: Arg) -> Option<&Layout> {
        let problem = self.0.problem();
        problem.layout(arg).filter(|it| !it.is_empty() && problem.access(arg) != Some(Access::Read))
    }

    /// Computes the call, and then changes each value of an output that has no gaps or padding.
    fn map(&self, arg: Arg, change: impl Fn(f32) -> f32) {
        self.compute();
        let len = self.written(arg).filter(|it| it.span() == it.len()).map_or(0, Layout::len);
        for offset in 0..len {
            self.edit(arg, offset as isize, &change);
        }
    }
}

fn subject(backend: &Faulty) -> Subject<'_> {
    Subject::new(backend).max_elements(3000).refuses("not f32", |it| it.dtype() != DType::F32)
}

fn mentions(report: &Report, complaint: &str) -> bool {
    report.failures.iter().any(|failure| failure.contains(complaint))
}

const RELU_DROPS_NAN: Faulty = Faulty(|call| match call.0.problem().activation() {
    Activation::Relu => call.map(Arg::Y, |y| y.max(0.0)),
    _ => _ = call.compute(),
});

/// Takes the variance of a single channel as `E[x²] - E[x]²` in f32.
fn cancelling_variance(call: &Tampered) {
    let problem = call.compute();
    if problem.pass() == Pass::Forward && problem.channels() == 1 {
        let x: Vec<_> = (0..problem.x().len()).filter_map(|at| call.read(Arg::X, at)).collect();
        let mean = |power| x.iter().map(|x| x.powi(power)).sum::<f32>() / x.len() as f32;
        call.edit(Arg::Saved, 2, |_| mean(2) - mean(1) * mean(1));
    }
}

fn skipped_tail(call: &Tampered) {
    let last = call.written(Arg::Y).filter(|y| y.channels() == 33).map(|y| y.span() - 1);
    let old = last.and_then(|last| call.read(Arg::Y, last));
    call.compute();
    if let Some((last, old)) = last.zip(old) {
        call.edit(Arg::Y, last as isize, |_| old);
    }
}

fn open_at_the_kink(call: &Tampered) {
    let problem = call.compute();
    let plain = problem.is_uniform() && problem.x().span() == problem.x().len();
    if problem.activation() == Activation::Relu6 && plain && problem.has(Arg::Dy) {
        for at in (0..problem.x().len()).filter(|&at| call.read(Arg::Y, at) == Some(6.0)) {
            call.edit(Arg::DResidual, at as isize, |_| call.read(Arg::Dy, at).unwrap());
        }
    }
}

#[test]
fn each_fault_is_caught() {
    let faults: [(Group, &str, Faulty); 15] = [
        (Group::Steps, "y of channel", Faulty(|call| call.map(Arg::Y, |y| y * 1.00003))),
        (Group::FiniteDifferences, "slope", Faulty(|call| call.map(Arg::Dx, |dx| dx * 1.1))),
        (Group::Hard, "not NaN", RELU_DROPS_NAN),
        (
            Group::Hard,
            "dx of",
            Faulty(|call| call.map(Arg::Dx, |dx| if dx.is_subnormal() { 0.0 } else { dx })),
        ),
        (Group::KnownAnswers, "10000 and 10001", Faulty(cancelling_variance)),
        (Group::Sizes, "is NaN", Faulty(skipped_tail)),
        (Group::Epilogues, "dresidual of", Faulty(open_at_the_kink)),
        (
            Group::Gradients,
            "+=dshift",
            Faulty(|call| {
                call.edit(Arg::DShift, 0, |_| 0.0);
                call.compute();
            }),
        ),
        (
            Group::Updates,
            "updated_variance",
            Faulty(|call| {
                call.compute();
                call.edit(Arg::UpdatedVariance, 0, |variance| variance * 1.0001);
            }),
        ),
        (
            Group::Steps,
            "y: memory after it",
            Faulty(|call| {
                call.compute();
                call.written(Arg::Y).map(|y| call.edit(Arg::Y, y.span() as isize, |_| 0.0));
            }),
        ),
        (
            Group::Steps,
            "scratch: memory after it",
            Faulty(|call| {
                call.compute();
                call.edit(Arg::Scratch, 1, |_| 0.0);
            }),
        ),
        (
            Group::Steps,
            "scale: the input was written",
            Faulty(|call| {
                call.compute();
                call.edit(Arg::Scale, 0, |scale| -scale);
            }),
        ),
        (
            Group::Steps,
            "padding is not zero",
            Faulty(|call| {
                call.compute();
                let padded =
                    call.written(Arg::Y).filter(|y| y.format() == Some(Format::Blocked(16)));
                padded.map(|y| call.edit(Arg::Y, y.span() as isize - 1, |_| 1.0));
            }),
        ),
        (
            Group::Layouts,
            "a gap between",
            Faulty(|call| {
                call.compute();
                let stepped = call.written(Arg::Dx).filter(|dx| dx.strides().last() == Some(&2));
                stepped.map(|_| call.edit(Arg::Dx, 1, |_| 0.0));
            }),
        ),
        (Group::Steps, "it panicked", Faulty(|call| assert!(!call.compute().x().is_empty()))),
    ];
    let missed: Vec<_> = (faults.iter())
        .filter(|(group, complaint, fault)| !mentions(&subject(fault).run(&[*group]), complaint))
        .map(|(_, complaint, _)| complaint)
        .collect();
    assert!(missed.is_empty(), "no failure said {missed:?}");
}

#[test]
fn refusals_must_be_as_declared() {
    let sound = Faulty(|call| _ = call.compute());
    let report = subject(&sound).run(&[Group::Steps]);
    report.assert_passed();
    assert!(report.refusals["not f32"] > 0 && report.skipped > 0);

    assert!(mentions(&Subject::new(&sound).run(&[Group::Steps]), "has no f16 kernels"));
    let overstated = subject(&sound).refuses("no moments", |it| it.pass() == Pass::Moments);
    assert!(mentions(&overstated.run(&[Group::Steps]), "it ran, in spite of: no moments"));
}

#[test]
fn a_deviation_excuses_its_own_inputs_alone() {
    let run = |hazard| subject(&RELU_DROPS_NAN).deviates(hazard).run(&[Group::Hard]);
    let report = run(Hazard::NotFiniteActivation);
    report.assert_passed();
    assert!(report.deviations[&Hazard::NotFiniteActivation] > 0);
    assert!(mentions(&run(Hazard::NotFinite), "not NaN"));
}

#[test]
fn the_digest_and_the_accuracy_table_show_a_small_error() {
    let sound = Faulty(|call| _ = call.compute());
    let shifted = Faulty(|call| call.map(Arg::Y, |y| y + 1e-3));
    let digest = |backend| subject(backend).run(&[Group::Steps]).digest;
    assert_eq!(digest(&sound), digest(&sound));
    assert_ne!(digest(&sound), digest(&shifted));

    let first_error = |backend| subject(backend).accuracy()[0].error.unwrap();
    assert_eq!(first_error(&sound), 0.0);
    assert!((first_error(&shifted) - 0.5e-3).abs() < 1e-6);
}
