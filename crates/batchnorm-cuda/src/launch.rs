//! One launch of the kernel: its scratch, a call's addresses, and queueing it.

use std::ptr::null_mut;
use std::sync::OnceLock;

use batchnorm_core::{Arg, Call, Carver, Estimator, Momentum, Problem, Reason, Result};
use cudarc::driver::sys::CUresult;

use crate::abi::{self, Addresses, LINE_BYTES, MOST_COUNTED, Params, Pointer, Validity};
use crate::compile::Module;
use crate::device::NAME;
use crate::gpu::Gpu;
use crate::plan::{Schedule, params};

/// Offsets into a launch's scratch. Any part may be empty.
#[derive(Clone, Copy, Debug)]
struct Scratch {
    /// A copy of the batch counter.
    batches_before: usize,
    validity: usize,
    /// Each team's counter.
    arrivals: usize,
    /// Each team's two tables of partial sums.
    partials: usize,
    valid_bits: usize,
    /// How many bytes from `validity` on must start as zeros.
    cleared: usize,
    bytes: usize,
}

impl Scratch {
    fn new(problem: &Problem, schedule: &Schedule) -> Self {
        let meeting = if schedule.is_cooperative() { schedule.teams } else { 0 };
        let places = meeting * 2 * schedule.shape.block_channels * (schedule.team + 1);
        let masks = usize::from(schedule.variant.masked);
        let mut carver = Carver::new(LINE_BYTES);
        let batches_before = carver.take(usize::from(problem.has(Arg::Batches)) * size_of::<u64>());
        let validity = carver.take(masks * size_of::<Validity>());
        let arrivals = carver.take(meeting * LINE_BYTES);
        let partials = carver.take(places * 2 * size_of::<f64>());
        let valid_bits = carver.take(masks * problem.x().values_per_channel().div_ceil(8));
        let cleared = if schedule.variant.pipeline { valid_bits } else { partials } - validity;
        let bytes = carver.bytes();
        Self { batches_before, validity, arrivals, partials, valid_bits, cleared, bytes }
    }
}

/// A variant on the GPU.
#[derive(Clone, Copy, Debug)]
struct Loaded {
    module: Module,
    /// Whether the driver expects the launch's blocks to fit, if they must all run at once.
    fits: bool,
}

/// A scheduled launch, lacking only a call's addresses.
#[derive(Debug)]
pub(crate) struct Launch {
    gpu: &'static Gpu,
    pub(crate) schedule: Schedule,
    template: Params,
    scratch: Scratch,
    loaded: OnceLock<Loaded>,
    /// What runs in its place once its grid has proved too large. It needs no more scratch.
    smaller: OnceLock<Box<Launch>>,
}

impl Launch {
    pub(crate) fn new(gpu: &'static Gpu, problem: &Problem, schedule: Schedule) -> Result<Self> {
        if schedule.iterations > MOST_COUNTED {
            let (what, limit, actual) = ("vectors a thread", MOST_COUNTED, schedule.iterations);
            return Err(Reason::TooLarge { what, limit, actual }.from_backend(NAME));
        }
        let (template, scratch) = (params(problem, &schedule), Scratch::new(problem, &schedule));
        Ok(Self {
            gpu,
            schedule,
            template,
            scratch,
            loaded: OnceLock::new(),
            smaller: OnceLock::new(),
        })
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    /// Compiles and loads the kernel, unless that is done.
    pub(crate) fn load(&self) -> Result<()> {
        self.loaded().map(drop)
    }

    #[inline]
    fn loaded(&self) -> Result<Loaded> {
        if let Some(&loaded) = self.loaded.get() {
            return Ok(loaded);
        }
        let (context, schedule) = (&self.gpu.context, &self.schedule);
        let module = self.gpu.modules.get(context, &schedule.variant)?;
        let (_current, api, mut each) = (context.enter()?, context.api, 0);
        let (threads, shared) = (schedule.variant.threads() as i32, schedule.shared_bytes());
        // SAFETY: the function is loaded, and it only writes the count.
        api.check("asking how many blocks fit", unsafe {
            api.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut each,
                module.batchnorm,
                threads,
                shared,
            )
        })?;
        let room = each as usize * schedule.multiprocessors;
        let fits = !schedule.is_cooperative() || schedule.blocks() <= room;
        Ok(*self.loaded.get_or_init(|| Loaded { module, fits }))
    }

    /// Queues the kernel on the call's stream, after `adjust` has seen its argument.
    ///
    /// A context may have fewer multiprocessors than its GPU, as green contexts and MPS clients do.
    /// Only a refused launch shows that. The grid is then halved until it runs, at the last as an
    /// ordinary launch.
    ///
    /// # Safety
    ///
    /// `call` must be for the problem and the scratch of this launch, its tensors must be aligned to
    /// the launch's vectors, and the addresses that `adjust` sets must be valid.
    pub(crate) unsafe fn enqueue(&self, call: &Call, adjust: impl Fn(&mut Params)) -> Result<()> {
        let (_current, mut launch) = (self.gpu.enter()?, self);
        loop {
            if launch.smaller.get().is_none() && launch.loaded()?.fits {
                let mut params = launch.params(call);
                adjust(&mut params);
                // SAFETY: the caller vouches for the call, which suits the smaller launches too.
                let status = unsafe { launch.try_enqueue(call, params) }?;
                let too_large = status == CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
                if !(too_large && launch.schedule.is_cooperative()) {
                    return self.gpu.context.api.check("launching the kernel", status);
                }
            }
            launch = match launch.smaller.get() {
                Some(smaller) => smaller,
                None => {
                    let smaller = Self::new(self.gpu, call.problem(), launch.schedule.halved())?;
                    launch.smaller.get_or_init(|| Box::new(smaller))
                }
            };
        }
    }

    /// Returns the status of the last launch. All before it touches only scratch.
    unsafe fn try_enqueue(&self, call: &Call, mut params: Params) -> Result<CUresult> {
        let (context, schedule, module) =
            (&self.gpu.context, &self.schedule, self.loaded()?.module);
        let (api, to, stream) = (context.api, params.to, call.stream().as_raw().cast());
        let (blocks, threads) = (schedule.blocks() as u32, schedule.variant.threads() as u32);
        let shared = schedule.shared_bytes() as u32;
        let mut arguments = [(&raw mut params).cast()];
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the caller vouches for the addresses, and the driver copies the argument.
        unsafe {
            let ordinary = |function, blocks, shared| {
                api.cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    arguments,
                    null_mut(),
                )
            };
            if to.batches_before.0 != 0 {
                context.copy(to.batches_before.0, to.batches.0, size_of::<u64>(), call.stream())?;
            }
            if self.scratch.cleared > 0 {
                context.clear(to.validity.0, self.scratch.cleared, call.stream())?;
            }
            if schedule.variant.masked {
                let bytes = call.problem().x().values_per_channel().div_ceil(8);
                let blocks = bytes.div_ceil(threads as usize).max(1) as u32;
                api.check("packing the mask", ordinary(module.pack_mask, blocks, 0))?;
            }
            Ok(match schedule.is_cooperative() {
                true => api.cuLaunchCooperativeKernel(
                    module.batchnorm,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    arguments,
                ),
                false => ordinary(module.batchnorm, blocks, shared),
            })
        }
    }

    /// The kernel's argument for a call.
    fn params(&self, call: &Call) -> Params {
        fn of<T>(call: &Call, arg: Arg) -> Pointer<T> {
            Pointer::new(call.address::<u8>(arg).expose_provenance() as u64)
        }
        fn within<T>(call: &Call, offset: usize) -> Pointer<T> {
            Pointer::new(of::<T>(call, Arg::Scratch).0 + offset as u64)
        }
        let (mut params, scratch) = (self.template, &self.scratch);
        params.to = Addresses {
            tensors: Arg::TENSORS.map(|arg| of(call, arg)),
            scale: of(call, Arg::Scale),
            shift: of(call, Arg::Shift),
            mean: of(call, Arg::Mean),
            variance: of(call, Arg::Variance),
            inverse_deviation: of(call, Arg::InverseDeviation),
            saved: of(call, Arg::Saved),
            moments: of(call, Arg::Moments),
            sums: of(call, Arg::GradSums),
            dscale: of(call, Arg::DScale),
            dshift: of(call, Arg::DShift),
            running: [Arg::RunningMean, Arg::RunningVariance].map(|arg| of(call, arg)),
            updated: [Arg::UpdatedMean, Arg::UpdatedVariance].map(|arg| of(call, arg)),
            batches: of(call, Arg::Batches),
            mask: of(call, Arg::Mask),
            lengths: of(call, Arg::Lengths),
            workspace: of(call, Arg::Workspace),
            batches_before: Pointer::new(0),
            validity: within(call, scratch.validity),
            arrivals: within(call, scratch.arrivals),
            partials: within(call, scratch.partials),
            valid_bits: within(call, scratch.valid_bits),
        };
        if let Some((momentum, estimator)) = call.update() {
            params.weight = momentum.weight_of_new(0);
            if momentum == Momentum::Cumulative {
                params.to.batches_before = within(call, scratch.batches_before);
            }
            params.flags |= if estimator == Estimator::Unbiased { abi::UNBIASED } else { 0 };
        }
        params
    }
}
