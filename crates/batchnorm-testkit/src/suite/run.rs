//! Running groups of cases on a subject.

use batchnorm_core::Format;
use itertools::iproduct;
use rand::{RngExt, SeedableRng};

use super::trial::Trial;
use super::{Report, Subject};
use super::{beyond, number};
use crate::cases::Group;
use crate::cases::case::{Arrangement, Case, Handover, Mode};
use crate::cases::data::Rng;
use crate::cases::groups;
use crate::reference::Tolerance;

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

impl Subject<'_> {
    /// Runs every case of `groups`, whatever fails. `BATCHNORM_SEED` changes all their random choices
    /// from those of seed 0, and `BATCHNORM_SAMPLE=n` runs only about one case in `n`.
    pub fn run(&self, groups: &[Group]) -> Report {
        let seed = number("BATCHNORM_SEED", 0);
        let one_case_in = self.one_case_in * number("BATCHNORM_SAMPLE", 1);
        let mut report = Report::default();
        for &group in groups {
            let mut rng = Rng::seed_from_u64(seed);
            let (cases, (part, parts)) = (group.cases(&mut rng), self.part);
            let share = part * cases.len() / parts..(part + 1) * cases.len() / parts;
            for (index, mut case) in cases.into_iter().enumerate() {
                case.seed = rng.random::<u32>().into();
                case.name = format!("{group:?}: {}", case.name);
                let is_drawn = rng.random_ratio(1, one_case_in);
                if !share.contains(&index) {
                    continue;
                }
                if !is_drawn || case.len() > self.max_elements {
                    report.skipped += 1;
                    continue;
                }
                let mut trial = Trial { subject: self, case: &case, report: &mut report };
                if case.by_differences { trial.compare_differences() } else { trial.run() }
            }
            if (group, part) == (Group::Huge, 0)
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
}
