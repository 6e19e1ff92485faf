//! The functions that run or measure a pass.

use std::ptr::NonNull;

use batchnorm::{BufferMut, ForwardRecord, Op};

use crate::args::*;
use crate::error::{guard, invalid};
use crate::loans::required;
use crate::op::{Purpose, gives_y, saved_bytes, with_op};
use crate::{Context, Status};

/// Normalises `x` into `y` by `running_mean` and `running_variance`.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_inference(context: *const Context, args: *const Args) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(BATCHNORM_PASS_INFERENCE, context, args) }
}

/// Normalises `x` into `y` by the batch's own statistics, and updates any running ones.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_forward(context: *const Context, args: *const Args) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(BATCHNORM_PASS_FORWARD, context, args) }
}

/// The gradients of the `batchnorm_forward` call that filled `record` and `saved`. Give it that
/// call's inputs again: any that it needs and that differs from the record is an error.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_backward(context: *const Context, args: *const Args) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(BATCHNORM_PASS_BACKWARD, context, args) }
}

/// The gradients of the `batchnorm_inference` call that filled `record`, for training through a layer
/// whose statistics are frozen. Give it that call's inputs again.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_frozen_backward(
    context: *const Context,
    args: *const Args,
) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(BATCHNORM_PASS_FROZEN_BACKWARD, context, args) }
}

/// `batchnorm_backward` for a framework that kept only `batch_mean` and `batch_inverse_deviation`.
/// With no record nothing can be checked, so the other arguments must be those of the forward call.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_backward_from_statistics(
    context: *const Context,
    args: *const Args,
) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(BATCHNORM_PASS_BACKWARD_FROM_STATISTICS, context, args) }
}

/// Stores in `*sizes` how much memory a pass can use with these arguments, and runs nothing. `pass`
/// is one of the `BATCHNORM_PASS_` constants. `saved`, `workspace` and `scratch` may still be empty,
/// but all else must be as it will be in the call. To ask about a backward pass before forward has
/// run, leave `record` NULL and give forward's arguments too.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_query_sizes(
    context: *const Context,
    pass: u32,
    args: *const Args,
    sizes: *mut Sizes,
) -> Status {
    guard(|| {
        // SAFETY: the caller promises that they are null or valid.
        let (context, args) = unsafe { (context.as_ref(), args.as_ref()) };
        let (Context(context), args) = (required("context", context)?, required("args", args)?);
        let place = required("sizes", NonNull::new(sizes))?;
        if pass > BATCHNORM_PASS_BACKWARD_FROM_STATISTICS {
            invalid!("pass must be a BATCHNORM_PASS_ constant, got {pass}");
        }
        let mut record = ForwardRecord::default();
        if let Some(forward) = recorded_pass(pass) {
            let planned = |op: Op, _: Option<BufferMut>| op.planned_record();
            // SAFETY: likewise.
            record = match unsafe { args.record.as_ref() } {
                Some(&given) => given.into(),
                // SAFETY: likewise.
                None => unsafe { with_op(forward, args, Purpose::Measure, &mut record, planned) }?,
            };
        }
        let plan = |op: Op, _: Option<BufferMut>| context.plan(&op);
        // SAFETY: likewise.
        let plan = unsafe { with_op(pass, args, Purpose::Measure, &mut record, plan) }?;
        let saved = saved_bytes(plan.problem().dtype(), plan.problem().channels());
        let (workspace, scratch) = (plan.attachment_bytes(), plan.scratch_bytes());
        // SAFETY: likewise.
        unsafe { place.write(Sizes { saved, workspace, scratch }) };
        Ok(())
    })
}

/// # Safety
///
/// That of the functions above.
unsafe fn run(pass: u32, context: *const Context, args: *const Args) -> Status {
    guard(|| {
        // SAFETY: the caller promises that they are null or valid.
        let (context, args) = unsafe { (context.as_ref(), args.as_ref()) };
        let (Context(context), args) = (required("context", context)?, required("args", args)?);
        let mut record = match recorded_pass(pass) {
            // SAFETY: likewise.
            Some(_) => (*required("record", unsafe { args.record.as_ref() })?).into(),
            None => ForwardRecord::default(),
        };
        let run = |op: Op, scratch: Option<BufferMut>| match scratch {
            Some(scratch) => run_in(context, op, scratch),
            None => context.run(op),
        };
        // SAFETY: likewise.
        let result = unsafe { with_op(pass, args, Purpose::Run, &mut record, run) };
        // A call that fails half-way empties the record, since `saved` no longer matches it.
        let ran = result.as_ref().err().is_none_or(|failure| failure.status() == Status::Failed);
        if ran && gives_y(pass) && !args.record.is_null() {
            // SAFETY: likewise.
            unsafe { args.record.write(Record { words: record.to_words() }) };
        }
        result
    })
}

/// A function of its own, because an op that has been borrowed is copied when it moves on.
#[inline(never)]
fn run_in(context: &batchnorm::Context, op: Op, scratch: BufferMut) -> batchnorm::Result<()> {
    context.plan(&op)?.run(op, scratch)
}

/// The pass whose record this one reads.
fn recorded_pass(pass: u32) -> Option<u32> {
    match pass {
        BATCHNORM_PASS_BACKWARD => Some(BATCHNORM_PASS_FORWARD),
        BATCHNORM_PASS_FROZEN_BACKWARD => Some(BATCHNORM_PASS_INFERENCE),
        _ => None,
    }
}
