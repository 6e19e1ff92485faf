//! The reference, behind the backend trait.

use std::slice;

use batchnorm_core::{Arg, Backend, Call, Device, Filled, Kernel, Problem, Reason, Result};

use super::array::Array;
use super::passes::{Blend, Channel, settle_remainder};

/// A slow host backend that stores the reference's values. The suite lets it stand in for a forward
/// pass that a subject refuses.
///
/// It borrows each argument's whole span, so the gaps of a view must be initialised, and nobody
/// else's.
#[derive(Clone, Copy, Debug)]
pub struct ReferenceBackend;

// SAFETY: its kernel takes the problem from each call.
unsafe impl Backend for ReferenceBackend {
    fn name(&self) -> &'static str {
        "reference"
    }

    fn version(&self) -> Result<String, Reason> {
        Ok(env!("CARGO_PKG_VERSION").into())
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        match problem.device() {
            Device::Host => Ok(Box::new(Self)),
            device => Err(Reason::Device(device).from_backend(self.name())),
        }
    }
}

impl Kernel for ReferenceBackend {
    fn description(&self) -> String {
        "compensated f64".into()
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        let problem = call.problem();
        // SAFETY: it is null or a host `u64`.
        let batches = unsafe { call.address::<u64>(Arg::Batches).as_ref() }.copied().unwrap_or(0);
        let blend = call.update().map(|(momentum, estimator)| Blend {
            weight_of_new: momentum.weight_of_new(batches),
            estimator,
        });
        for channel in 0..problem.channels() {
            let read = |arg| {
                let array = Array::of(problem, arg);
                // SAFETY: the reference reads only arguments that the call has, and no other borrow
                // of them is live.
                let bytes = unsafe { slice::from_raw_parts(call.address(arg), array.bytes()) };
                array.read(bytes, channel)
            };
            for (arg, mut expected) in (Channel { problem, blend, read: &read }).outputs() {
                let array = Array::of(problem, arg);
                // SAFETY: the call writes this argument, and the borrows for reading have ended.
                let bytes = unsafe { slice::from_raw_parts_mut(call.address(arg), array.bytes()) };
                let mut values: Vec<_> = expected.iter().map(|it| it.value).collect();
                array.write(bytes, channel, &values);
                if matches!(arg, Arg::Saved | Arg::Moments) {
                    settle_remainder(arg, &mut expected, &array.read(bytes, channel));
                    values = expected.iter().map(|it| it.value).collect();
                    array.write(bytes, channel, &values);
                }
                if channel == 0 {
                    values.fill(0.0);
                    array.padding().for_each(|lane| array.write(bytes, lane, &values));
                }
            }
        }
        Ok(Filled::No)
    }
}
