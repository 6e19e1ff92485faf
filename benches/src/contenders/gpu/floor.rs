//! The floor: the driver's own copy of as many bytes as a row must read and write.

use anyhow::Result;
use batchnorm::gpu::DeviceBuffer;
use cudarc::driver::result::memcpy_dtod_async;

use super::{Launches, Mirror, OnGpu};
use crate::contenders::{Contender, Program, floor};
use crate::row::Pass;

pub(super) const FLOOR: Contender =
    Contender { program: Program::Rust(OnGpu::<Transfer>::prepare), ..floor::FLOOR };

struct Transfer([DeviceBuffer<u8>; 2]);

impl Launches for Transfer {
    type Way = ();
    const WAYS: &[()] = &[()];

    fn new(mirror: &Mirror, (): ()) -> Result<Option<Self>> {
        let half = || mirror.gpu.zeros(mirror.layer.row.traffic() / 2);
        let copy = Self([half()?, half()?]);
        // Random data, because zeros take less power to move.
        let x = mirror.layer.row.tensor_bytes();
        for start in (0..copy.0[0].len()).step_by(x) {
            let (to, from) = (copy.0[0].address() as u64, mirror.find(batchnorm::Arg::X) as u64);
            let bytes = x.min(copy.0[0].len() - start);
            // SAFETY: both ranges lie in their buffers.
            unsafe { memcpy_dtod_async(to + start as u64, from, bytes, std::ptr::null_mut()) }?;
        }
        Ok(Some(copy))
    }

    fn run(&mut self, _: Pass) -> Result<()> {
        let [from, to] = self.0.each_ref().map(|buffer| buffer.address() as u64);
        // SAFETY: the buffers have one size, and dropping them waits for the GPU.
        Ok(unsafe { memcpy_dtod_async(to, from, self.0[0].len(), std::ptr::null_mut()) }?)
    }

    fn implementation(&mut self, _: Pass) -> Result<String> {
        Ok(String::new())
    }
}
