//! The safe door to a kernel.

use std::ptr::null_mut;
use std::sync::Arc;

use super::convert::Conversion;
use super::{Backend, Call, Filled, Kernel};
use crate::error::{Invalid, Reason, Result};
use crate::memory::{Buffer, BufferMut, Carver};
use crate::op::{ForwardRecord, Op, check_memory};
use crate::problem::Problem;
use crate::types::{Access, Arg, Device, Scalar, Stream, Tag, Workspace};

/// The alignment of the scratch that a kernel sees. Callers may lend any bytes: a plan asks for
/// enough to align them.
pub const SCRATCH_ALIGN: usize = 256;

/// A backend's prepared way to run one [`Problem`]. It is immutable, cheap to clone, holds no data,
/// and can run on several threads at once.
#[derive(Clone, Debug)]
pub struct Plan(Arc<Prepared>);

#[derive(Debug)]
struct Prepared {
    problem: Problem,
    backend: &'static str,
    kernel: Box<dyn Kernel>,
    scratch_bytes: usize,
    workspace: Option<Workspace>,
    writes_every_element: bool,
    conversion: Option<Conversion>,
}

/// An op together with its problem, so that a caller who looks a plan up validates only once.
#[derive(Debug)]
pub struct Checked<'op, 'a> {
    op: &'op mut Op<'a>,
    problem: Problem,
}

impl<'op, 'a> Checked<'op, 'a> {
    /// Validates `op`.
    #[inline]
    pub fn new(op: &'op mut Op<'a>) -> Result<Self> {
        Ok(Self { problem: op.problem()?, op })
    }

    /// Its problem.
    #[inline]
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The queue that its work joins.
    pub fn stream(&self) -> Stream {
        self.op.stream
    }
}

impl Plan {
    /// Asks one backend to plan `problem`.
    pub fn new(backend: &dyn Backend, problem: &Problem) -> Result<Self> {
        let refuse = |arg| Err(Reason::Argument(arg).from_backend(backend.name()));
        if let Some(mask) = problem.mask().filter(|_| !backend.takes_masks()) {
            return refuse(mask);
        }
        let mut conversion = match problem.unconverted_statistics() {
            Some(_) if problem.device() == Device::Host => Some(Conversion::new(problem)),
            Some(arg) if !backend.converts_statistics() => return refuse(arg),
            _ => None,
        };
        let mut kernel = backend.kernel(conversion.as_ref().map_or(problem, |it| &it.problem))?;
        if writes_nothing(problem) {
            kernel = Box::new(Idle);
        }
        let mut scratch = Carver::new(SCRATCH_ALIGN);
        scratch.take(kernel.scratch_bytes());
        conversion.iter_mut().for_each(|conversion| conversion.carve(&mut scratch));
        Ok(Self(Arc::new(Prepared {
            problem: problem.clone(),
            backend: backend.name(),
            writes_every_element: backend.writes_every_element(),
            conversion,
            workspace: kernel.workspace(),
            kernel,
            scratch_bytes: match scratch.bytes() {
                0 => 0,
                bytes => bytes.saturating_add(SCRATCH_ALIGN - 1),
            },
        })))
    }

    /// The problem that it runs.
    pub fn problem(&self) -> &Problem {
        &self.0.problem
    }

    /// The name of its backend.
    pub fn backend(&self) -> &'static str {
        self.0.backend
    }

    /// What the backend runs, in a few words.
    pub fn kernel(&self) -> String {
        self.0.kernel.description()
    }

    /// How many bytes of scratch [`Self::run`] needs, on the problem's device.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes
    }

    /// The size of its workspace: how many bytes to give
    /// [`SavedMut::with_workspace`](crate::SavedMut::with_workspace).
    #[doc(alias = "workspace_bytes")]
    pub fn attachment_bytes(&self) -> usize {
        self.0.workspace.map_or(0, |workspace| workspace.bytes)
    }

    /// Runs `op`, which must have this plan's problem, in `scratch`.
    pub fn run<'s>(&self, mut op: Op, scratch: impl Into<BufferMut<'s>>) -> Result<()> {
        self.run_checked(&mut Checked::new(&mut op)?, scratch.into())
    }

    /// [`Self::run`] for an op that is already validated.
    pub fn run_checked(&self, checked: &mut Checked, scratch: BufferMut) -> Result<()> {
        let Checked { op, problem } = checked;
        if *problem != self.0.problem {
            let (expected, actual) = (self.0.problem.to_string(), problem.to_string());
            return Err(Invalid::Plan { expected, actual }.into());
        }
        let mut addresses = [null_mut(); Arg::COUNT];
        for (arg, _) in problem.accesses.iter() {
            if let Some(buffer) = &op.buffers[arg as usize] {
                addresses[arg as usize] = buffer.address().cast_mut();
            }
        }
        addresses[Arg::Scratch as usize] = self.align_scratch(&scratch.0)?;
        addresses[Arg::Workspace as usize] = self.lent_workspace(op)?;
        if let Some(saved) = &mut op.saves_into {
            let [statistics, workspace] = saved.prepare(problem, self.attachment_bytes())?;
            addresses[Arg::Saved as usize] = statistics;
            if self.0.workspace.is_some() {
                addresses[Arg::Workspace as usize] = workspace;
            }
        }
        if let Some(record) = &mut op.records_into {
            // A call that fails must not leave an earlier call's record in force.
            **record = ForwardRecord::default();
        }
        if !self.0.writes_every_element {
            zero_fresh_outputs(op);
        }
        let mut converted = &*problem;
        if let Some(conversion) = self.0.conversion.as_ref() {
            if problem.channels() > 0 {
                // SAFETY: the op is validated, and the scratch has the room that was carved.
                unsafe { conversion.run(problem, &mut addresses) };
            }
            converted = &conversion.problem;
        }

        let call = Call { problem: converted, addresses, update: op.update, stream: op.stream };
        // SAFETY: the problem is the kernel's own, and the scratch and workspace are large enough.
        let filled = unsafe { self.0.kernel.run(&call) }?;
        call.count_batch();

        let workspace = self.0.workspace.filter(|_| filled == Filled::Yes);
        let tag = workspace.map_or(Tag::NONE, |workspace| workspace.tag);
        if op.saves_into.is_some() || op.records_into.is_some() {
            let record = op.make_record(problem, tag);
            if let Some(saved) = op.saves_into.take() {
                saved.complete(problem, record, call.given_moments(), |arg| op.host_bytes(arg));
                op.saves_into = Some(saved);
            }
            op.records_into.iter_mut().for_each(|place| **place = record);
        }
        Ok(())
    }

    fn align_scratch(&self, scratch: &Buffer) -> Result<*mut u8, Invalid> {
        if self.0.scratch_bytes == 0 {
            return Ok(null_mut());
        }
        check_memory(Arg::Scratch, scratch, Scalar::U8, self.0.problem.device())?;
        check_bytes(Arg::Scratch, scratch, self.0.scratch_bytes)?;
        Ok(scratch.address().cast_mut().map_addr(|address| address.next_multiple_of(SCRATCH_ALIGN)))
    }

    /// The op's workspace, if the kernel is to fill it or can read it.
    fn lent_workspace(&self, op: &Op) -> Result<*mut u8, Invalid> {
        let holds = op.forward.map_or(Tag::NONE, |record| Tag(record.workspace));
        match (&op.buffers[Arg::Workspace as usize], self.0.workspace) {
            (Some(buffer), Some(wanted)) if !op.pass.is_backward() || holds == wanted.tag => {
                check_bytes(Arg::Workspace, buffer, wanted.bytes)?;
                Ok(buffer.address().cast_mut())
            }
            _ => Ok(null_mut()),
        }
    }
}

fn zero_fresh_outputs(op: &Op) {
    for (arg, _) in op.accesses.iter().filter(|it| it.1 == Access::Write) {
        if let Some(buffer) = op.buffers[arg as usize].filter(Buffer::is_uninit) {
            // SAFETY: it was made from a mutable host slice of this size, which the op borrows.
            unsafe {
                buffer.address().cast_mut().write_bytes(0, buffer.len() * buffer.scalar().size())
            };
        }
    }
}

/// No buffer bounds the other dimensions of such a problem, so no kernel may loop over them.
fn writes_nothing(problem: &Problem) -> bool {
    let is_written = |&arg: &Arg| problem.access(arg).is_some_and(|it| it != Access::Read);
    problem.x().is_empty()
        && (problem.channels() == 0 || !Arg::ALL[Arg::TENSORS.len()..].iter().any(is_written))
}

/// Stands in for the kernel of a problem that writes nothing.
#[derive(Debug)]
struct Idle;

impl Kernel for Idle {
    fn description(&self) -> String {
        "nothing to do".into()
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, _: &Call) -> Result<Filled> {
        Ok(Filled::No)
    }
}

fn check_bytes(arg: Arg, buffer: &Buffer, expected: usize) -> Result<(), Invalid> {
    match buffer.len() {
        actual if actual < expected => Err(Invalid::Length { arg, expected, actual }),
        _ => Ok(()),
    }
}
