//! Choosing a backend, and remembering the plans that it makes.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use batchnorm_core::{Backend, Cache, CacheStats, Checked, Error, Op, Plan, Problem, Reason};
use batchnorm_core::{Refusal, Result};

use crate::{registry, scratch};

/// Room for every layer and pass of several large networks. A plan takes about a kilobyte.
const DEFAULT_CACHE_CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

const BACKEND_VARIABLE: &str = "BATCHNORM_BACKEND";

static GLOBAL: OnceLock<Result<Context>> = OnceLock::new();

/// An ordered list of backends and a cache of their plans. The first backend to accept a problem
/// runs it. Threads can share a context.
///
/// ```
/// use batchnorm::{Context, Layout, Native, Op, Serial, View, ViewMut};
///
/// let context = Context::builder().backend(Native::new().with_executor(Serial)).build()?;
/// let layout = Layout::channels_first(&[2, 1])?;
/// let (x, mut y) = ([1f64, 3.], [0f64; 2]);
/// context.run(Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?).epsilon(0.0))?;
/// assert_eq!(y, [-1., 1.]);
/// assert_eq!(context.cache_stats().len, 1);
/// # Ok::<(), batchnorm::Error>(())
/// ```
#[derive(Debug)]
pub struct Context {
    backends: Vec<Arc<dyn Backend>>,
    plans: Cache<Problem, Cached>,
    is_installed: bool,
}

/// A plan, and what its backend baked into it besides the problem.
#[derive(Clone)]
struct Cached {
    plan: Plan,
    backend: usize,
    threads: usize,
}

impl Context {
    /// Starts from the default: every compiled backend, or only the one that `BATCHNORM_BACKEND`
    /// names.
    pub fn builder() -> ContextBuilder {
        ContextBuilder {
            added: Vec::new(),
            preferred: None,
            only: None,
            cache_capacity: DEFAULT_CACHE_CAPACITY,
        }
    }

    /// The context of [`run`](crate::run) and of the layers: the default one, made on first use,
    /// unless another was [installed](Self::install). It fails if `BATCHNORM_BACKEND` or
    /// `BATCHNORM_ISA` is wrong.
    #[inline]
    pub fn global() -> Result<&'static Self> {
        GLOBAL.get_or_init(|| Self::builder().build()).as_ref().map_err(Error::clone)
    }

    /// Makes this the [global](Self::global) context. That works only before the first use of it.
    pub fn install(self) -> Result<()> {
        let installed = GLOBAL.set(Ok(Self { is_installed: true, ..self }));
        installed.map_err(|_| batchnorm_core::Invalid::GlobalInUse.into())
    }

    /// The context that the program has [installed](Self::install), if it has. An adapter whose
    /// default is a context of its own lets this one come first.
    #[inline]
    pub fn installed() -> Option<&'static Self> {
        GLOBAL.get()?.as_ref().ok().filter(|context| context.is_installed)
    }

    /// Validates, plans and runs a call, in scratch that this thread keeps, or on a GPU its stream.
    pub fn run(&self, mut op: Op) -> Result<()> {
        let mut checked = Checked::new(&mut op)?;
        let plan = self.plan_problem(checked.problem())?;
        match run_in_own_scratch(&plan, &mut checked) {
            Err(Error::Unsupported(refusals)) => {
                self.run_after(plan.backend(), &mut checked, refusals)
            }
            result => result,
        }
    }

    /// Goes on down the list, after a kernel has refused a call for what no plan can know, such as
    /// the alignment of its addresses.
    #[cold]
    fn run_after(
        &self,
        refuser: &str,
        checked: &mut Checked,
        mut refusals: Vec<Refusal>,
    ) -> Result<()> {
        for backend in self.backends.iter().skip_while(|it| it.name() != refuser).skip(1) {
            let Some(plan) = ask(&**backend, checked.problem(), &mut refusals)? else { continue };
            match run_in_own_scratch(&plan, checked) {
                Err(Error::Unsupported(more)) => refusals.extend(more),
                result => return result,
            }
        }
        Err(Error::Unsupported(refusals))
    }

    /// Validates and plans a call. The plan runs every op that has the same [`Problem`].
    pub fn plan(&self, op: &Op) -> Result<Plan> {
        self.plan_problem(&op.problem()?)
    }

    #[inline]
    fn plan_problem(&self, problem: &Problem) -> Result<Plan> {
        match self.plans.get(problem) {
            Some(cached) if cached.threads == self.backends[cached.backend].threads() => {
                Ok(cached.plan)
            }
            _ => self.choose(problem),
        }
    }

    #[cold]
    fn choose(&self, problem: &Problem) -> Result<Plan> {
        let mut refusals = Vec::new();
        for (index, backend) in self.backends.iter().enumerate() {
            let threads = backend.threads();
            if let Some(plan) = ask(&**backend, problem, &mut refusals)? {
                log::debug!("{problem}: {}", Verdicts(std::slice::from_ref(&plan), &refusals));
                let cached = Cached { plan: plan.clone(), backend: index, threads };
                self.plans.insert(problem.clone(), cached);
                return Ok(plan);
            }
        }
        Err(Error::Unsupported(refusals))
    }

    /// Asks every backend about a call, without running or caching it.
    pub fn explain(&self, op: &Op) -> Result<Explanation> {
        let problem = op.problem()?;
        let (mut accepted, mut refused) = (Vec::new(), Vec::new());
        for backend in &self.backends {
            accepted.extend(ask(&**backend, &problem, &mut refused)?);
        }
        Ok(Explanation { problem, accepted, refused })
    }

    /// The backends, in the order in which they are asked.
    pub fn backends(&self) -> Vec<BackendInfo> {
        let describe =
            |it: &Arc<dyn Backend>| BackendInfo { name: it.name(), version: it.version() };
        self.backends.iter().map(describe).collect()
    }

    /// The plan cache's size and counts.
    pub fn cache_stats(&self) -> CacheStats {
        self.plans.stats()
    }

    /// The problems that have a cached plan, the most recently used first.
    pub fn cached_problems(&self) -> Vec<Problem> {
        self.plans.keys()
    }

    /// Forgets every plan.
    pub fn clear_cache(&self) {
        self.plans.clear();
    }
}

#[inline]
fn run_in_own_scratch(plan: &Plan, checked: &mut Checked) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let batchnorm_core::Device::Cuda(ordinal) = checked.problem().device() {
        let (gpu, stream) = (crate::gpu::Gpu::new(ordinal)?, checked.stream());
        let run = |scratch: batchnorm_core::BufferMut| plan.run_checked(checked, scratch);
        return gpu.with_scratch(stream, plan.scratch_bytes(), run);
    }
    scratch::with_host(plan.scratch_bytes(), |scratch| plan.run_checked(checked, scratch))
}

/// The backend's plan, or `None` with its refusal added to `refusals`.
fn ask(
    backend: &dyn Backend,
    problem: &Problem,
    refusals: &mut Vec<Refusal>,
) -> Result<Option<Plan>> {
    match Plan::new(backend, problem) {
        Err(Error::Unsupported(more)) => {
            refusals.extend(more);
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Sets up a [`Context`].
#[derive(Debug)]
#[must_use]
pub struct ContextBuilder {
    added: Vec<Arc<dyn Backend>>,
    preferred: Option<String>,
    only: Option<String>,
    cache_capacity: NonZeroUsize,
}

impl ContextBuilder {
    /// Uses this in place of the backend of the same name, or else adds it last.
    pub fn backend(mut self, backend: impl Backend + 'static) -> Self {
        self.added.push(Arc::new(backend));
        self
    }

    /// Asks this backend first, and the others for what it refuses.
    pub fn prefer(self, name: impl Into<String>) -> Self {
        Self { preferred: Some(name.into()), ..self }
    }

    /// Uses this backend alone, whatever `BATCHNORM_BACKEND` says: what it refuses is an error.
    pub fn only(self, name: impl Into<String>) -> Self {
        Self { only: Some(name.into()), ..self }
    }

    /// Keeps at most this many plans. The default is 1024.
    pub fn cache_capacity(self, cache_capacity: NonZeroUsize) -> Self {
        Self { cache_capacity, ..self }
    }

    /// Makes the context. It fails on a backend name that is unknown or not compiled in.
    pub fn build(self) -> Result<Context> {
        let mut backends = registry::compiled()?;
        for added in self.added {
            match backends.iter_mut().find(|backend| backend.name() == added.name()) {
                Some(backend) => *backend = added,
                None => backends.push(added),
            }
        }
        if let Some(name) = &self.preferred {
            let position = registry::position(&backends, name, "the preferred backend")?;
            backends[..=position].rotate_right(1);
        }
        let only = match self.only {
            Some(name) => Some((name, "the backend")),
            None => batchnorm_core::setting(BACKEND_VARIABLE).map(|name| (name, BACKEND_VARIABLE)),
        };
        if let Some((name, setting)) = only {
            backends = vec![backends.remove(registry::position(&backends, &name, setting)?)];
        }
        Ok(Context { backends, plans: Cache::new(self.cache_capacity), is_installed: false })
    }
}

/// A backend of a [`Context`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BackendInfo {
    /// The name that selects it.
    pub name: &'static str,
    /// The version of what it runs on, or why it cannot run on this machine.
    pub version: Result<String, Reason>,
}

/// What each backend said to a problem. It displays as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The problem.
    pub problem: Problem,
    /// The plans of those that accept it, in order. The first would run.
    pub accepted: Vec<Plan>,
    /// The reasons of the others.
    pub refused: Vec<Refusal>,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.problem, Verdicts(&self.accepted, &self.refused))
    }
}

struct Verdicts<'a>(&'a [Plan], &'a [Refusal]);

impl fmt::Display for Verdicts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(accepted, refused) = self;
        match accepted.first() {
            Some(plan) => write!(f, "{} runs it ({})", plan.backend(), plan.kernel())?,
            None => f.write_str("no backend runs it")?,
        }
        for plan in accepted.iter().skip(1) {
            write!(f, "; {} could too ({})", plan.backend(), plan.kernel())?;
        }
        refused.iter().try_for_each(|refusal| write!(f, "; {refusal}"))
    }
}
