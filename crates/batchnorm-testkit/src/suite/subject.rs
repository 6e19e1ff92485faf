//! A backend, and what is expected of it.

use std::fmt;

use batchnorm_core::{Backend, Problem};

use crate::cases::Hazard;
use crate::memory::Memory;
use crate::memory::allocation::HostMemory;
use crate::reference::Tolerance;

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
    pub(crate) refusals: Vec<(&'static str, Predicate<'a>)>,
    pub(crate) max_elements: usize,
    pub(crate) one_case_in: u32,
    /// Which share of each group's cases it runs, and how many shares there are.
    pub(crate) part: (usize, usize),
}

type Predicate<'a> = Box<dyn Fn(&Problem) -> bool + 'a>;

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
            part: (0, 1),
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

    /// Runs only one of `count` equal shares of each group's cases, so that threads can divide them.
    /// A share's cases are adjacent, and so tend to need the same kernels.
    pub fn part(self, index: usize, count: usize) -> Self {
        Self { part: (index, count), ..self }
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
