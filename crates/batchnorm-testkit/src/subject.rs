//! A backend, and what is expected of it.

use std::fmt;

use batchnorm_core::{Backend, Format, Problem};
use itertools::iproduct;
use rand::{RngExt, SeedableRng};

use crate::case::{Arrangement, Case, Handover, Mode};
use crate::data::Rng;
use crate::memory::HostMemory;
use crate::trial::Trial;
use crate::{Group, Memory, Report, Tolerance, beyond, groups, number};

/// A kind of input on which a backend may [declare](Subject::deviates) that it misses its tolerance.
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

/// A backend under test. By default it must take every problem and keep the accuracy contract, in
/// host memory.
///
/// ```no_run
/// use batchnorm_core::DType;
/// use batchnorm_testkit::{Group, Hazard, Subject, Tolerance};
/// # let vendor = batchnorm_testkit::ReferenceBackend;
///
/// Subject::new(&vendor)
///     .tolerance(Tolerance { f32: 1e-4, ..Tolerance::CONTRACT })
///     .refuses("f64", |problem| problem.dtype() == DType::F64)
///     .deviates(Hazard::Offset)
///     .run(Group::DEFAULT)
///     .assert_passed();
/// ```
#[must_use]
pub struct Subject<'a> {
    pub(crate) backend: &'a dyn Backend,
    pub(crate) memory: &'a dyn Memory,
    pub(crate) tolerance: Tolerance,
    pub(crate) deviations: Vec<Hazard>,
    refusals: Vec<(&'static str, Predicate<'a>)>,
    pub(crate) max_elements: usize,
    one_case_in: u32,
}

type Predicate<'a> = Box<dyn Fn(&Problem) -> bool + 'a>;

/// How well a subject's f32 forward pass does on one hard input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Accuracy {
    /// The input, in words.
    pub input: String,
    /// Its shape.
    pub dims: Vec<usize>,
    /// Its layout.
    pub format: Format,
    /// The largest error in `y`, as a fraction of `1 + |x̂|`. `None` if the subject refuses the input
    /// or it is over the size limit; infinite if `y` is not finite.
    pub error: Option<f64>,
}

impl<'a> Subject<'a> {
    /// A subject with no exceptions.
    pub fn new(backend: &'a dyn Backend) -> Self {
        Self {
            backend,
            memory: &HostMemory,
            tolerance: Tolerance::CONTRACT,
            deviations: Vec::new(),
            refusals: Vec::new(),
            max_elements: usize::MAX,
            one_case_in: 1,
        }
    }

    /// Runs in this memory.
    pub fn memory(self, memory: &'a dyn Memory) -> Self {
        Self { memory, ..self }
    }

    /// Has this tolerance in place of the contract's.
    pub fn tolerance(self, tolerance: Tolerance) -> Self {
        Self { tolerance, ..self }
    }

    /// Must refuse the problems that `applies` picks out. Any refusal that is not declared fails.
    pub fn refuses(mut self, why: &'static str, applies: impl Fn(&Problem) -> bool + 'a) -> Self {
        self.refusals.push((why, Box::new(applies)));
        self
    }

    /// May give wrong values on this kind of input. Those cases still run, and must still leave
    /// other memory alone.
    pub fn deviates(mut self, hazard: Hazard) -> Self {
        self.deviations.push(hazard);
        self
    }

    /// Skips the cases whose tensors have more elements.
    pub fn max_elements(self, max_elements: usize) -> Self {
        Self { max_elements, ..self }
    }

    /// Runs only a seeded sample of about one case in `one_case_in`, for a slow emulator.
    pub fn sampled(self, one_case_in: u32) -> Self {
        Self { one_case_in, ..self }
    }

    /// Runs every case of `groups`, whatever fails. `BATCHNORM_SEED` changes all their random choices
    /// from those of seed 0, and `BATCHNORM_SAMPLE=n` runs only about one case in `n`.
    pub fn run(&self, groups: &[Group]) -> Report {
        let seed = number("BATCHNORM_SEED", 0);
        let one_case_in = self.one_case_in * number("BATCHNORM_SAMPLE", 1);
        let mut report = Report::default();
        for &group in groups {
            let mut rng = Rng::seed_from_u64(seed);
            for mut case in group.cases(&mut rng) {
                case.seed = rng.random::<u32>().into();
                case.name = format!("{group:?}: {}", case.name);
                if !rng.random_ratio(1, one_case_in) || case.len() > self.max_elements {
                    report.skipped += 1;
                    continue;
                }
                let mut trial = Trial { subject: self, case: &case, report: &mut report };
                match group {
                    Group::FiniteDifferences => trial.compare_differences(),
                    _ => trial.run(),
                }
            }
            if group == Group::Huge
                && let Err(error) = beyond::run(self, &mut report)
            {
                report.failures.push(format!("past 2^31 elements: {error}"));
            }
        }
        if !report.failures.is_empty() {
            eprintln!("{} fails with BATCHNORM_SEED={seed}", self.backend.name());
        }
        report
    }

    /// Measures the inputs that have broken other batch norms, channels-first and channels-last. The
    /// largest takes a few gigabytes.
    ///
    /// # Panics
    ///
    /// If a call fails in any way other than by its values.
    pub fn accuracy(&self) -> Vec<Accuracy> {
        let lenient = Tolerance { f32: f64::INFINITY, ..self.tolerance };
        let refusals = self.refusals.iter().map(|(why, applies)| (*why, Box::new(applies) as _));
        let subject = Subject {
            tolerance: lenient,
            deviations: vec![],
            refusals: refusals.collect(),
            ..*self
        };
        let measure = |(case, format): (Case, Format)| {
            let case =
                case.arranged(Arrangement::Dense(format)).mode(Mode::Batch(Handover::Nothing));
            let mut report = Report::default();
            if case.len() <= self.max_elements {
                Trial { subject: &subject, case: &case, report: &mut report }.run();
            }
            assert!(report.failures.is_empty(), "{report}");
            Accuracy { input: case.name, dims: case.dims, format, error: report.worst_y }
        };
        iproduct!(groups::notorious(), [Format::ChannelsFirst, Format::ChannelsLast])
            .map(measure)
            .collect()
    }

    /// Why `problem` should be refused, if it should.
    pub(crate) fn refusal(&self, problem: &Problem) -> Option<&'static str> {
        self.refusals.iter().find(|(_, applies)| applies(problem)).map(|&(why, _)| why)
    }
}

impl fmt::Debug for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subject({} on {})", self.backend.name(), self.memory.device())
    }
}
