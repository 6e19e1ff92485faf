//! The functions that run or measure a pass.

use std::ptr::NonNull;

use batchnorm::ForwardRecord;

use crate::args::*;
use crate::error::guard;
use crate::loans::required;
use crate::op::{Builder, Purpose, saved_bytes};
use crate::{Context, Status};

/// Normalises `x` into `y` by `running_mean` and `running_variance`.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_inference(context: *const Context, args: *const Args) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(context, BATCHNORM_PASS_INFERENCE, args) }
}

/// Normalises `x` into `y` by the batch's own statistics, and updates any running ones.
///
/// # Safety
///
/// Each pointer, here and in `args`, is NULL or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_forward(context: *const Context, args: *const Args) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { run(context, BATCHNORM_PASS_FORWARD, args) }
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
    unsafe { run(context, BATCHNORM_PASS_BACKWARD, args) }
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
    unsafe { run(context, BATCHNORM_PASS_FROZEN_BACKWARD, args) }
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
    unsafe { run(context, BATCHNORM_PASS_BACKWARD_FROM_STATISTICS, args) }
}

/// Stores in `*sizes` how much memory a pass can use with these arguments, and runs nothing. `pass`
/// is one of the `BATCHNORM_PASS_` constants. `saved`, `workspace` and `scratch` may still be empty,
/// but all else must be as it will be in the call.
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
        // SAFETY: likewise.
        let builder = unsafe { Builder::new(args, Purpose::Measure) }?;
        let plan =
            builder.with_op(pass, &mut ForwardRecord::default(), |op, _| context.plan(&op))?;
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
unsafe fn run(context: *const Context, pass: u32, args: *const Args) -> Status {
    guard(|| {
        // SAFETY: the caller promises that they are null or valid.
        let (context, args) = unsafe { (context.as_ref(), args.as_ref()) };
        let (Context(context), args) = (required("context", context)?, required("args", args)?);
        // SAFETY: likewise.
        let builder = unsafe { Builder::new(args, Purpose::Run) }?;
        let mut record = ForwardRecord::default();
        let result = builder.with_op(pass, &mut record, |op, scratch| match scratch {
            Some(scratch) => context.plan(&op)?.run(op, scratch),
            None => context.run(op),
        });
        // A call that fails half-way empties the record, since `saved` no longer matches it.
        let ran = result.as_ref().err().is_none_or(|failure| failure.status == Status::Failed);
        let fills_record = matches!(pass, BATCHNORM_PASS_INFERENCE | BATCHNORM_PASS_FORWARD);
        if ran && fills_record && !args.record.is_null() {
            // SAFETY: likewise.
            unsafe { args.record.write(Record { words: record.to_words() }) };
        }
        result
    })
}
