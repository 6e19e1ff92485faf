//! The safe door to a kernel.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::op::Receiver;
use crate::saved::Origin;
use crate::validate::check_memory;
use crate::{Access, Problem, Reason, Result, Scalar, Tag};
use crate::{Arg, Attached, Attachment, Backend, Buffer, BufferMut, Call, Invalid, Kernel, Op};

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
    attachment: Option<Attachment>,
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
    pub fn stream(&self) -> crate::Stream {
        self.op.stream
    }
}

impl Plan {
    /// Asks one backend to plan `problem`.
    pub fn new(backend: &dyn Backend, problem: &Problem) -> Result<Self> {
        if let Some(padding) = problem.padding().filter(|_| !backend.takes_masks()) {
            return Err(Reason::Argument(padding).from_backend(backend.name()));
        }
        let kernel = backend.kernel(problem)?;
        let kernel = if writes_nothing(problem) { Box::new(Idle) } else { kernel };
        let scratch_bytes = match kernel.scratch_bytes() {
            0 => 0,
            bytes => bytes.saturating_add(SCRATCH_ALIGN - 1),
        };
        Ok(Self(Arc::new(Prepared {
            problem: problem.clone(),
            backend: backend.name(),
            attachment: kernel.attachment(),
            kernel,
            scratch_bytes,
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

    /// How many bytes to give [`SavedMut::lent_with_attachment`](crate::SavedMut::lent_with_attachment).
    pub fn attachment_bytes(&self) -> usize {
        self.0.attachment.map_or(0, |attachment| attachment.bytes)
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
        let address = |index: usize| match (&op.buffers[index], problem.accesses[index]) {
            (Some(buffer), Some(_)) => buffer.address().cast_mut(),
            _ => null_mut(),
        };
        let mut addresses = std::array::from_fn(address);
        addresses[Arg::Scratch as usize] = self.align_scratch(&scratch.0)?;
        addresses[Arg::Attachment as usize] = self.lent_attachment(op)?;
        match &mut op.receiver {
            Some(Receiver::Saved(saved)) => {
                let [statistics, attachment] = saved.prepare(problem, self.attachment_bytes())?;
                addresses[Arg::Saved as usize] = statistics;
                if self.0.attachment.is_some() {
                    addresses[Arg::Attachment as usize] = attachment;
                }
            }
            Some(Receiver::Tag(tag)) => **tag = Tag::NONE,
            None => {}
        }

        let call = Call { problem, addresses, update: op.update, stream: op.stream };
        // SAFETY: the problem is the kernel's own, and the scratch and attachment are large enough.
        let attached = unsafe { self.0.kernel.run(&call) }?;
        call.count_batch();

        let filled = self.0.attachment.filter(|_| attached == Attached::Yes);
        let tag = filled.map_or(Tag::NONE, |attachment| attachment.tag);
        match &mut op.receiver {
            Some(Receiver::Saved(saved)) => {
                (saved.tag, saved.origin) = (tag, Some(Origin::of(&call)));
            }
            Some(Receiver::Tag(receiver)) => **receiver = tag,
            None => {}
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

    /// The op's attachment, if the kernel is to fill it or can read it.
    fn lent_attachment(&self, op: &Op) -> Result<*mut u8, Invalid> {
        match (&op.buffers[Arg::Attachment as usize], self.0.attachment) {
            (Some(buffer), Some(wanted)) if !op.pass.is_backward() || op.tag == wanted.tag => {
                check_bytes(Arg::Attachment, buffer, wanted.bytes)?;
                Ok(buffer.address().cast_mut())
            }
            _ => Ok(null_mut()),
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

    unsafe fn run(&self, _: &Call) -> Result<Attached> {
        Ok(Attached::No)
    }
}

fn check_bytes(arg: Arg, buffer: &Buffer, expected: usize) -> Result<(), Invalid> {
    match buffer.len() {
        actual if actual < expected => Err(Invalid::Length { arg, expected, actual }),
        _ => Ok(()),
    }
}
