//! What a plan checks before it lets a kernel run, and what it hands that kernel.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use batchnorm_core::{
    Arg, Backend, BufferMut, Call, Error, Filled, Invalid, Kernel, Layout, Op, Workspace,
};
use batchnorm_core::{ForwardRecord, GradSums, Moments, Split, Tag, View, ViewMut};
use batchnorm_core::{
    Plan, Problem, Reason, Result, Running, SCRATCH_ALIGN, Saved, SavedMut, SavedRef,
};

const SCRATCH_BYTES: usize = 100;
const WORKSPACE_BYTES: usize = 10;

/// Computes nothing, and notes the scratch and the workspace of its last call.
#[derive(Clone, Debug)]
struct Probe {
    tag: Tag,
    outcome: Result<Filled>,
    seen: Arc<Mutex<Option<[usize; 2]>>>,
}

impl Probe {
    fn new(format: &str, outcome: Result<Filled>) -> Self {
        Self { tag: Tag::of(format), outcome, seen: Arc::default() }
    }

    /// Runs `op`. Returns whether the kernel got a workspace.
    fn try_op(&self, op: Op) -> Result<bool> {
        let plan = Plan::new(self, &op.problem()?)?;
        plan.run(op, &mut vec![0u8; plan.scratch_bytes()])?;
        Ok(self.seen().is_some_and(|[_, workspace]| workspace != 0))
    }

    fn seen(&self) -> Option<[usize; 2]> {
        self.seen.lock().unwrap().take()
    }
}

// SAFETY: its kernel takes the problem from each call.
unsafe impl Backend for Probe {
    fn name(&self) -> &'static str {
        "probe"
    }

    fn version(&self) -> Result<String, Reason> {
        Ok(String::new())
    }

    fn kernel(&self, _: &Problem) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.clone()))
    }
}

impl Kernel for Probe {
    fn description(&self) -> String {
        String::new()
    }

    fn scratch_bytes(&self) -> usize {
        SCRATCH_BYTES
    }

    fn workspace(&self) -> Option<Workspace> {
        Some(Workspace { bytes: WORKSPACE_BYTES, tag: self.tag })
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        let addresses = [Arg::Scratch, Arg::Workspace].map(|arg| call.address::<u8>(arg).addr());
        *self.seen.lock().unwrap() = Some(addresses);
        self.outcome.clone()
    }
}

fn forward<'a>(layout: &'a Layout, y: &'a mut [f32]) -> Op<'a> {
    Op::forward(View::new(&[0f32; 4], layout).unwrap(), ViewMut::new(y, layout).unwrap())
}

#[test]
fn any_scratch_of_the_stated_size_holds_an_aligned_part() -> Result<()> {
    let (layout, mut y, probe) =
        (Layout::channels_first(&[4, 1])?, [0.; 4], Probe::new("a", Ok(Filled::No)));
    let plan = Plan::new(&probe, &forward(&layout, &mut y).problem()?)?;
    let (expected, mut memory) = (plan.scratch_bytes(), vec![0u8; 1000]);
    for start in 0..SCRATCH_ALIGN {
        let lent = &mut memory[start..][..expected];
        let bounds = lent.as_ptr_range();
        plan.run(forward(&layout, &mut y), lent)?;
        let [scratch, _] = probe.seen().unwrap();
        assert!(scratch % SCRATCH_ALIGN == 0 && scratch >= bounds.start.addr());
        assert!(scratch + SCRATCH_BYTES <= bounds.end.addr());
    }
    let short = plan.run(forward(&layout, &mut y), &mut memory[..expected - 1]);
    assert_eq!(
        short,
        Err(Invalid::Length { arg: Arg::Scratch, expected, actual: expected - 1 }.into())
    );
    let floats = plan.run(forward(&layout, &mut y), &mut [0f32; 1000]);
    assert!(matches!(floats, Err(Error::Invalid(Invalid::Type { arg: Arg::Scratch, .. }))));
    assert_eq!(probe.seen(), None);
    Ok(())
}

#[test]
fn a_plan_runs_its_own_problem_alone() -> Result<()> {
    let (layout, mut y, probe) =
        (Layout::channels_first(&[1, 2, 2])?, [0.; 4], Probe::new("a", Ok(Filled::No)));
    let plan = Plan::new(&probe, &forward(&layout, &mut y).problem()?)?;
    let run = |op| plan.run(op, &mut [0u8; 1000]);
    let (smaller, mut others) = (Layout::channels_first(&[1, 2, 1])?, [y; 3]);
    let [first, second, third] = &mut others;
    for op in [
        forward(&smaller, first),
        forward(&layout, second).epsilon(1e-6),
        forward(&layout, third).scale(&[1f32; 2]),
    ] {
        let Err(Error::Invalid(Invalid::Plan { expected, actual })) = run(op) else { panic!() };
        assert_ne!(expected, actual);
    }
    assert_eq!(probe.seen(), None);
    // Frameworks give an axis of size 1 any stride.
    let twin = Layout::strided(&[1, 2, 2], &[77, 2, 1], 1)?;
    plan.run(forward(&twin, &mut y), &mut [0u8; 1000])
}

#[test]
fn a_workspace_reaches_only_a_kernel_with_its_tag() -> Result<()> {
    let (layout, mut y, mut saved) = (Layout::channels_first(&[4, 1])?, [0.; 4], Saved::new());
    let x = View::new(&[0f32; 4], &layout)?;
    let (filling, stranger) = (Probe::new("a", Ok(Filled::Yes)), Probe::new("b", Ok(Filled::Yes)));
    assert!(filling.try_op(forward(&layout, &mut y).save(&mut saved))?);
    assert!(filling.try_op(Op::backward(x, x, &saved))?);
    assert!(!stranger.try_op(Op::backward(x, x, &saved))?);
    // A later forward call that fills none must not leave the old one in force.
    Probe::new("a", Ok(Filled::No)).try_op(forward(&layout, &mut y).save(&mut saved))?;
    assert!(!filling.try_op(Op::backward(x, x, &saved))?);

    let (mut statistics, mut bytes, mut record) =
        ([0f32; 4], [0u8; WORKSPACE_BYTES], ForwardRecord::default());
    let short =
        Err(Invalid::Length { arg: Arg::Workspace, expected: WORKSPACE_BYTES, actual: 1 }.into());
    for (len, expected) in [(WORKSPACE_BYTES, Ok(true)), (1, short)] {
        let lent = SavedMut::lent(&mut statistics).with_workspace(&mut bytes[..len]);
        assert_eq!(
            filling.try_op(forward(&layout, &mut y).save(lent).record(&mut record)),
            expected
        );
        let lent = SavedRef::new(&statistics, &record).with_workspace(&bytes[..len]);
        assert_eq!(filling.try_op(Op::backward(x, x, lent)), expected);
    }
    Ok(())
}

#[test]
fn a_failed_kernel_saves_nothing_and_counts_no_batch() -> Result<()> {
    let (layout, mut y, mut saved) = (Layout::channels_first(&[4, 1])?, [0.; 4], Saved::new());
    let (mut mean, mut variance, mut batches) = ([0f32], [1f32], 0);
    let mut record = ForwardRecord::default();
    let failure = Error::Backend { backend: "probe", message: "lost".into() };
    for outcome in [Ok(Filled::Yes), Err(failure)] {
        let running = Running::new(&mut mean, &mut variance).batches(&mut batches);
        let op = forward(&layout, &mut y).update(running).save(&mut saved).record(&mut record);
        assert_eq!(Probe::new("a", outcome.clone()).try_op(op).err(), outcome.err());
        assert_eq!(batches, 1);
    }
    let x = View::new(&y, &layout)?;
    assert_eq!(record, ForwardRecord::default());
    let stale = Op::backward(x, x, &saved).problem();
    assert!(matches!(stale, Err(Error::Invalid(Invalid::Missing { arg: Arg::Saved, .. }))));
    Ok(())
}

#[test]
fn a_split_forward_saves_the_moments_that_it_normalised_by() -> Result<()> {
    let (layout, mut y, mut saved) = (Layout::channels_first(&[4, 1])?, [0.; 4], Saved::new());
    let merged = [Moments { count: 8.0, mean: 1.0, remainder: 0.0, variance: 2.0 }];
    let mut split = Split::<Moments>::new(forward(&layout, &mut y).save(&mut saved))?;
    Probe::new("a", Ok(Filled::Yes)).try_op(split.second(&merged))?;
    drop(split);
    assert_eq!(saved.moments(), Some(&merged[..]));

    // No step has filled the arrays that a whole backward pass would read.
    let x = View::new(&y, &layout)?;
    let whole = Op::backward(x, x, &saved).problem();
    assert!(matches!(whole, Err(Error::Invalid(Invalid::Missing { arg: Arg::Saved, .. }))));
    assert!(Split::<GradSums>::new(Op::backward(x, x, &saved)).is_ok());
    Ok(())
}

#[test]
fn a_split_refuses_an_argument_that_both_steps_would_drop() -> Result<()> {
    let (layout, mut y, mut saved) = (Layout::channels_first(&[4, 1])?, [0.; 4], Saved::new());
    let mut split = Split::<Moments>::new(forward(&layout, &mut y).save(&mut saved))?;
    Probe::new("a", Ok(Filled::Yes)).try_op(split.second(&[Moments::default()]))?;
    split.finish();

    // The second step would take the other one's blank workspace for forward's.
    let (x, mut other) = (View::new(&y, &layout)?, Saved::new());
    let split = Split::<GradSums>::new(Op::backward(x, x, &saved).save(&mut other));
    assert!(matches!(split, Err(Error::Invalid(Invalid::Unexpected { arg: Arg::Saved, .. }))));
    Ok(())
}

#[test]
fn fresh_memory_is_zeroed_for_a_backend_that_may_not_write_it() -> Result<()> {
    let (layout, mut y) = (Layout::channels_first(&[4, 1])?, [MaybeUninit::new(7f32); 4]);
    // SAFETY: forward does not read its output.
    let output = ViewMut::new(unsafe { BufferMut::from_uninit(&mut y) }, &layout)?;
    Probe::new("a", Ok(Filled::No)).try_op(Op::forward(View::new(&[1f32; 4], &layout)?, output))?;
    // SAFETY: they were initialised above.
    assert_eq!(y.map(|value| unsafe { value.assume_init() }), [0.; 4]);
    Ok(())
}
