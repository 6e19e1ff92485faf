//! A planned problem: where its temporaries go, and which calls run it.

use std::ptr::null_mut;

use batchnorm_core::{Access, Arg, Call, Carver, Error, Filled, Kernel, Pass, Problem, Reason};
use batchnorm_core::{Result, SCRATCH_ALIGN, SavedArray, Tag, Workspace};
use batchnorm_cuda::Gpu;
use batchnorm_cuda::vendor::{self, Measured, Recorder};

use crate::api::Api;
use crate::calls::{Address, Calls, Gradients, Route, Spaces, Statistics};
use crate::descriptors::Descriptors;
use crate::form::{Epilogue, Form, Mode};
use crate::library::{Failure, Handle, NAME};

/// The widest load of cuDNN's kernels. It does not check their addresses, and a misaligned access
/// ends all work in the context.
const ALIGN: usize = 16;

/// The caller's per-channel arrays that cuDNN is given.
const ARRAYS: [Arg; 6] =
    [Arg::Scale, Arg::Shift, Arg::Mean, Arg::Variance, Arg::DScale, Arg::DShift];

/// Offsets into scratch, after the recorder's part.
#[derive(Clone, Copy, Debug)]
struct Scratch {
    /// Four per-channel arrays, in a row.
    arrays: [usize; 4],
    work: usize,
    /// Forward's reserve, if the call has no workspace; or the plain backward's `dy` behind the ReLU.
    spare: usize,
    end: usize,
}

#[derive(Debug)]
pub(crate) struct CudnnKernel {
    api: &'static Api,
    gpu: &'static Gpu,
    descriptors: Descriptors,
    spaces: Spaces<usize>,
    scratch: Scratch,
    /// For a forward call whose statistics are wanted.
    recorder: Option<Recorder>,
    /// cuDNN's reserve, then a copy of the shift, which backward is not given.
    workspace: Option<Workspace>,
    array_bytes: usize,
}

impl CudnnKernel {
    pub(crate) fn new(
        api: &'static Api,
        gpu: &'static Gpu,
        problem: &Problem,
        form: Form,
    ) -> Result<Self> {
        let descriptors = Descriptors::new(api, form).map_err(Failure::into_refusal)?;
        let calls = Calls { handle: Handle::take(api, gpu)?, descriptors: &descriptors };
        let (pass, dtype) = (problem.pass(), problem.dtype());
        let spaces = match pass {
            Pass::Inference => Ok(Spaces::default()),
            Pass::Forward => calls.forward_spaces(),
            _ => calls.backward_spaces(),
        };
        let spaces = spaces.map_err(Failure::into_refusal)?;
        let records = pass == Pass::Forward && (problem.has(Arg::Saved) || problem.updates());
        let recorder = records.then(|| Recorder::new(gpu, problem)).transpose().map_err(as_ours)?;

        let array_bytes = problem.channels() * dtype.param().size();
        let spare_bytes = match (pass, form.epilogue) {
            (Pass::Forward, _) => spaces.reserve,
            (_, Epilogue::Relu) => problem.x().len() * dtype.size(),
            _ => 0,
        };
        let mut carver = Carver::new(SCRATCH_ALIGN);
        carver.take(recorder.as_ref().map_or(0, Recorder::scratch_bytes));
        let mut place = |bytes| carver.take(bytes);
        let arrays = [if pass == Pass::Inference { 0 } else { array_bytes }; 4].map(&mut place);
        let (work, spare) = (place(spaces.work), place(spare_bytes));

        let hands_over = spaces.work > 0 && (spaces.reserve > 0 || form.epilogue != Epilogue::None);
        let workspace = (hands_over && problem.has(Arg::Saved)).then(|| Workspace {
            bytes: spaces.reserve.next_multiple_of(ALIGN) + array_bytes,
            tag: Tag::of((NAME, form)),
        });
        let scratch = Scratch { arrays, work, spare, end: carver.bytes() };
        Ok(Self { api, gpu, descriptors, spaces, scratch, recorder, workspace, array_bytes })
    }

    /// The extended route with this reserve, if cuDNN asked for work space. Without one its
    /// extended calls are the plain ones, and fuse nothing.
    fn route(&self, call: &Call, reserve: Address) -> Route {
        if self.spaces.work == 0 {
            return Route::Plain;
        }
        let reserve = if self.spaces.reserve == 0 { null_mut() } else { reserve };
        Route::Extended(Spaces {
            work: (scratch(call, self.scratch.work), self.spaces.work),
            reserve: (reserve, self.spaces.reserve),
        })
    }

    /// The reserve and the shift in the call's workspace, if it has one that cuDNN can use.
    fn lent(&self, call: &Call) -> Option<[Address; 2]> {
        let start: Address = call.address(Arg::Workspace);
        let shift = start.wrapping_byte_add(self.spaces.reserve.next_multiple_of(ALIGN));
        (!start.is_null() && is_aligned(start)).then_some([start, shift])
    }

    unsafe fn forward(&self, calls: &Calls, call: &Call) -> Result<Filled> {
        let [mean, variance, saved @ ..] = self.scratch.arrays.map(|at| scratch(call, at));
        let lent = self.lent(call);
        let reserve = lent.map_or(scratch(call, self.scratch.spare), |[reserve, _]| reserve);
        let route = self.route(call, reserve);
        let running = if self.recorder.is_some() { [mean, variance] } else { [null_mut(); 2] };
        let stream = call.stream();
        // SAFETY: the call is this kernel's, and the other addresses are its scratch and
        // workspace.
        unsafe {
            if self.recorder.is_some() {
                // cuDNN gives the variance only by blending it into a running one, and a weight of
                // zero would not get rid of a NaN there.
                let bytes = self.scratch.arrays[2] - self.scratch.arrays[0];
                vendor::clear(self.gpu, mean.cast(), bytes, stream)?;
            }
            calls.forward(call, route, Statistics { running, saved })?;
            if let Some(recorder) = &self.recorder {
                recorder.run(
                    call,
                    Measured { mean: mean.cast(), unbiased_variance: variance.cast() },
                )?;
            }
            let (Route::Extended(_), Some([_, copy])) = (route, lent) else {
                return Ok(Filled::No);
            };
            vendor::copy(
                self.gpu,
                copy.cast(),
                call.address(Arg::Shift),
                self.array_bytes,
                stream,
            )?;
        }
        Ok(Filled::Yes)
    }

    unsafe fn backward(&self, calls: &Calls, call: &Call) -> Result<(), Failure> {
        let problem = call.problem();
        let or_scratch =
            |arg, at| if problem.has(arg) { call.address(arg) } else { scratch(call, at) };
        let saved = [SavedArray::Mean, SavedArray::InverseDeviation].map(|array| {
            let start: Address = call.address(Arg::Saved);
            start.wrapping_byte_add(array as usize * self.array_bytes)
        });
        let lent = self.lent(call);
        let [reserve, shift] = lent.unwrap_or([null_mut(); 2]);
        // The persistent kernels are not documented to blend, and load statistics as vectors.
        let adds = [Arg::Dx, Arg::DScale, Arg::DShift].map(|arg| problem.access(arg));
        let persists = !adds.contains(&Some(Access::Accumulate))
            && saved.into_iter().all(is_aligned)
            && lent.is_some() == self.workspace.is_some();
        let route = if persists { self.route(call, reserve) } else { Route::Plain };
        let gradients = Gradients {
            saved,
            shift,
            dscale: or_scratch(Arg::DScale, self.scratch.arrays[0]),
            dshift: or_scratch(Arg::DShift, self.scratch.arrays[1]),
            masked_dy: or_scratch(Arg::DResidual, self.scratch.spare),
        };
        // SAFETY: the call is this kernel's, and the other addresses are its scratch and
        // workspace.
        unsafe { calls.backward(call, route, gradients) }
    }
}

impl Kernel for CudnnKernel {
    fn description(&self) -> String {
        let Form { mode, epilogue, dims, .. } = self.descriptors.form;
        let (mode, joint) = match (mode, self.spaces.work) {
            (Mode::Persistent, 1..) => ("persistent", "fusing"),
            (Mode::PerActivation, _) => ("per-activation", "then"),
            _ => ("spatial", "then"),
        };
        match epilogue {
            Epilogue::None => format!("{mode} mode on {dims:?}"),
            Epilogue::Relu => format!("{mode} mode on {dims:?}, {joint} relu"),
            Epilogue::AddRelu => format!("{mode} mode on {dims:?}, {joint} add and relu"),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.end
    }

    fn workspace(&self) -> Option<Workspace> {
        self.workspace
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        let mut given = Arg::TENSORS.into_iter().chain(ARRAYS);
        if let Some(arg) = given.find(|&arg| !is_aligned(call.address(arg))) {
            let why = format!("{arg} is not aligned to {ALIGN} bytes");
            return Err(Reason::Declined(why).from_backend(NAME));
        }
        let handle = Handle::take(self.api, self.gpu)?.on(call.stream())?;
        let calls = Calls { handle, descriptors: &self.descriptors };
        // SAFETY: the call is for the problem that the descriptors and the scratch were made for.
        unsafe {
            match call.problem().pass() {
                Pass::Inference => calls.inference(call)?,
                Pass::Forward => return self.forward(&calls, call),
                _ => self.backward(&calls, call)?,
            }
        }
        Ok(Filled::No)
    }
}

fn scratch(call: &Call, offset: usize) -> Address {
    call.address::<u8>(Arg::Scratch).wrapping_add(offset).cast()
}

fn is_aligned(address: Address) -> bool {
    address.addr().is_multiple_of(ALIGN)
}

/// If our own kernel cannot run here, it is this backend that must refuse.
fn as_ours(error: Error) -> Error {
    match error {
        Error::Unsupported(mut refusals) => refusals.remove(0).reason.from_backend(NAME),
        other => other,
    }
}
