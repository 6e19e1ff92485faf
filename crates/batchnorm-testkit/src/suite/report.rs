//! What a run of the suite found.

use std::collections::BTreeMap;
use std::fmt;

use crate::cases::Hazard;

/// The outcome of [`Subject::run`](crate::Subject::run).
#[derive(Clone, Debug, Default)]
#[must_use = "a report fails a test only through `assert_passed`"]
#[non_exhaustive]
pub struct Report {
    /// The calls that the subject ran.
    pub calls: usize,
    /// A line for each fault, which starts with the call's problem.
    pub failures: Vec<String>,
    /// How many calls each declared refusal covered.
    pub refusals: BTreeMap<&'static str, usize>,
    /// How many calls missed the tolerance under each declared deviation.
    pub deviations: BTreeMap<Hazard, usize>,
    /// The cases that the subject's size limit or sampling left out.
    pub skipped: usize,
    /// A hash of every output's bits, to compare runs that must give the same.
    pub digest: u64,
    pub(crate) worst_y: Option<f64>,
}

impl Report {
    /// Prints the report.
    ///
    /// # Panics
    ///
    /// If anything failed, or no case was tried.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.failures.is_empty(), "{self}");
        assert!(self.calls > 0 || !self.refusals.is_empty(), "nothing was checked: {self}");
        println!("{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for failure in &self.failures {
            writeln!(f, "{failure}")?;
        }
        write!(f, "{} calls, {} failures", self.calls, self.failures.len())?;
        if self.skipped > 0 {
            write!(f, "; {} cases skipped by the size limit or sampling", self.skipped)?;
        }
        for (why, calls) in &self.refusals {
            write!(f, "; {calls} refused ({why})")?;
        }
        for (hazard, calls) in &self.deviations {
            write!(f, "; {calls} deviate ({hazard:?})")?;
        }
        Ok(())
    }
}

/// Says what a test leaves out, and why. It bypasses the test harness, which would hide it.
pub fn skip(what: impl fmt::Display) {
    use std::io::Write;
    writeln!(std::io::stderr(), "skipped {what}").expect("standard error is open");
}

/// The number in an environment variable that steers a test, or `default` if it is not set.
///
/// # Panics
///
/// If it holds anything else.
pub fn number<T: std::str::FromStr>(variable: &str, default: T) -> T {
    let parse =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number"));
    batchnorm_core::setting(variable).map_or(default, parse)
}
