//! cuDNN's legacy batch-norm calls, behind named arguments. Nothing else knows their signatures.

use std::ffi::c_void;

use batchnorm_core::{Access, Arg, Call, DType};

use crate::descriptors::Descriptors;
use crate::form::Epilogue;
use crate::library::{Failure, Handle};

pub(crate) type Address = *mut c_void;

/// The bytes that the extended calls need.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spaces<T> {
    pub(crate) work: T,
    /// What forward leaves for backward.
    pub(crate) reserve: T,
}

/// Which calls train.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    /// The `Ex` calls, which fuse the epilogue and have the persistent kernels.
    Extended(Spaces<(Address, usize)>),
    /// The plain calls, with the epilogue as calls of its own. They need no workspace, and nothing
    /// of forward but its statistics.
    Plain,
}

/// Forward's per-channel outputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Statistics {
    /// The running mean and variance, which are replaced by the batch's; or both null.
    pub(crate) running: [Address; 2],
    /// The mean and the inverse deviation.
    pub(crate) saved: [Address; 2],
}

/// Backward's arguments that are not simply the call's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gradients {
    /// The mean and the inverse deviation.
    pub(crate) saved: [Address; 2],
    /// Forward's shift, from which the fused kernels recompute the ReLU.
    pub(crate) shift: Address,
    pub(crate) dscale: Address,
    pub(crate) dshift: Address,
    /// Where the plain route puts `dy` after the ReLU.
    pub(crate) masked_dy: Address,
}

/// A handle with a plan's descriptors.
pub(crate) struct Calls<'a> {
    pub(crate) handle: Handle,
    pub(crate) descriptors: &'a Descriptors,
}

impl Calls<'_> {
    pub(crate) fn forward_spaces(&self) -> Result<Spaces<usize>, Failure> {
        let api = self.handle.api;
        let (d, mut work) = (self.descriptors, 0);
        let (mode, ops) = (d.form.mode.raw(), d.form.epilogue.raw());
        // SAFETY: it reads live descriptors, and writes the size.
        api.check(unsafe {
            api.cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
                self.handle.raw,
                mode,
                ops,
                d.tensor,
                d.addend(),
                d.tensor,
                d.params,
                d.relu,
                &mut work,
            )
        })?;
        Ok(Spaces { work, reserve: self.reserve_bytes()? })
    }

    pub(crate) fn backward_spaces(&self) -> Result<Spaces<usize>, Failure> {
        let api = self.handle.api;
        let (d, mut work) = (self.descriptors, 0);
        let (mode, ops) = (d.form.mode.raw(), d.form.epilogue.raw());
        // SAFETY: it reads live descriptors, and writes the size.
        api.check(unsafe {
            api.cudnnGetBatchNormalizationBackwardExWorkspaceSize(
                self.handle.raw,
                mode,
                ops,
                d.tensor,
                d.tensor,
                d.tensor,
                d.addend(),
                d.tensor,
                d.params,
                d.relu,
                &mut work,
            )
        })?;
        Ok(Spaces { work, reserve: self.reserve_bytes()? })
    }

    fn reserve_bytes(&self) -> Result<usize, Failure> {
        let api = self.handle.api;
        let (d, mut bytes) = (self.descriptors, 0);
        let (mode, ops) = (d.form.mode.raw(), d.form.epilogue.raw());
        // SAFETY: it reads live descriptors, and writes the size.
        api.check(unsafe {
            api.cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
                self.handle.raw,
                mode,
                ops,
                d.relu,
                d.tensor,
                &mut bytes,
            )
        })?;
        Ok(bytes)
    }

    /// The factors of a result and of what it is written over, in the type that cuDNN wants.
    fn factors(&self, access: Option<Access>) -> [*const c_void; 2] {
        let old = usize::from(access == Some(Access::Accumulate));
        [1, old].map(|index| match self.descriptors.form.dtype {
            DType::F64 => std::ptr::from_ref::<f64>(&const { &[0.0, 1.0] }[index]).cast(),
            _ => std::ptr::from_ref::<f32>(&const { &[0.0, 1.0] }[index]).cast(),
        })
    }

    /// # Safety
    ///
    /// `call` must be an inference call of the descriptors' form.
    #[rustfmt::skip]
    pub(crate) unsafe fn inference(&self, call: &Call) -> Result<(), Failure> {
        let api = self.handle.api;
        let (d, at, [one, zero]) = (self.descriptors, |arg| call.address(arg), self.factors(None));
        // SAFETY: the caller vouches for the addresses.
        api.check(unsafe {
            api.cudnnBatchNormalizationForwardInference(
                self.handle.raw, d.form.mode.plain(), one, zero, d.tensor, at(Arg::X), d.tensor,
                at(Arg::Y), d.params, at(Arg::Scale), at(Arg::Shift), at(Arg::Mean),
                at(Arg::Variance), call.problem().epsilon(),
            )
        })
    }

    /// # Safety
    ///
    /// `call` must be a forward call of the descriptors' form, and the other addresses must be
    /// device memory of their sizes.
    #[rustfmt::skip]
    pub(crate) unsafe fn forward(
        &self,
        call: &Call,
        route: Route,
        to: Statistics,
    ) -> Result<(), Failure> {
        let api = self.handle.api;
        let (d, at, [one, zero]) = (self.descriptors, |arg| call.address(arg), self.factors(None));
        let (handle, epsilon, y) = (self.handle.raw, call.problem().epsilon(), at(Arg::Y));
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            if let Route::Extended(Spaces { work, reserve }) = route {
                return api.check(api.cudnnBatchNormalizationForwardTrainingEx(
                    handle, d.form.mode.raw(), d.form.epilogue.raw(), one, zero, d.tensor,
                    at(Arg::X), d.addend(), at(Arg::Residual), d.tensor, y, d.params,
                    at(Arg::Scale), at(Arg::Shift), 1.0, to.running[0], to.running[1], epsilon,
                    to.saved[0], to.saved[1], d.relu, work.0, work.1, reserve.0, reserve.1,
                ));
            }
            api.check(api.cudnnBatchNormalizationForwardTraining(
                handle, d.form.mode.plain(), one, zero, d.tensor, at(Arg::X), d.tensor, y, d.params,
                at(Arg::Scale), at(Arg::Shift), 1.0, to.running[0], to.running[1], epsilon,
                to.saved[0], to.saved[1],
            ))?;
            if d.form.epilogue == Epilogue::AddRelu {
                api.check(api.cudnnAddTensor(
                    handle, one, d.tensor, at(Arg::Residual), one, d.tensor, y,
                ))?;
            }
            if d.form.epilogue != Epilogue::None {
                api.check(api.cudnnActivationForward(
                    handle, d.relu, one, d.tensor, y, zero, d.tensor, y,
                ))?;
            }
            Ok(())
        }
    }

    /// # Safety
    ///
    /// As [`Self::forward`], for a backward call.
    #[rustfmt::skip]
    pub(crate) unsafe fn backward(
        &self,
        call: &Call,
        route: Route,
        with: Gradients,
    ) -> Result<(), Failure> {
        let api = self.handle.api;
        let (d, at, problem) = (self.descriptors, |arg| call.address(arg), call.problem());
        let (handle, y, mut dy) = (self.handle.raw, at(Arg::Y), at(Arg::Dy));
        let [one, zero] = self.factors(None);
        let [_, old_dx] = self.factors(problem.access(Arg::Dx));
        let [_, old_params] =
            self.factors(problem.access(Arg::DScale).or(problem.access(Arg::DShift)));
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            if let Route::Extended(Spaces { work, reserve }) = route {
                return api.check(api.cudnnBatchNormalizationBackwardEx(
                    handle, d.form.mode.raw(), d.form.epilogue.raw(), one, old_dx, one, old_params,
                    d.tensor, at(Arg::X), d.output(), y, d.tensor, dy, d.addend(),
                    at(Arg::DResidual), d.tensor, at(Arg::Dx), d.params, at(Arg::Scale), with.shift,
                    with.dscale, with.dshift, problem.epsilon(), with.saved[0], with.saved[1],
                    d.relu, work.0, work.1, reserve.0, reserve.1,
                ));
            }
            if d.form.epilogue != Epilogue::None {
                // A ReLU's input is positive where its output is, so `y` can stand for both.
                api.check(api.cudnnActivationBackward(
                    handle, d.relu, one, d.tensor, y, d.tensor, dy, d.tensor, y, zero, d.tensor,
                    with.masked_dy,
                ))?;
                dy = with.masked_dy;
            }
            api.check(api.cudnnBatchNormalizationBackward(
                handle, d.form.mode.plain(), one, old_dx, one, old_params, d.tensor, at(Arg::X),
                d.tensor, dy, d.tensor, at(Arg::Dx), d.params, at(Arg::Scale), with.dscale,
                with.dshift, problem.epsilon(), with.saved[0], with.saved[1],
            ))
        }
    }
}
