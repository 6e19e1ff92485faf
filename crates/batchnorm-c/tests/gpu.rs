//! Tensors on a GPU and a stream reach the CUDA backend: the emulator's, unless `BATCHNORM_TEST_GPU`
//! is set.

use std::ptr::{null, null_mut};

use batchnorm::gpu::{DeviceBuffer, Gpu};
use batchnorm_c::*;
use batchnorm_gpu_tests::Machine;
use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;

fn tensor(buffer: &DeviceBuffer<f32>, shape: &'static [i64]) -> DLTensor {
    DLTensor {
        data: buffer.address().cast(),
        device: DLDevice { device_type: 2, device_id: 0 },
        ndim: shape.len() as i32,
        dtype: DLDataType { code: 2, bits: 32, lanes: 1 },
        shape: shape.as_ptr(),
        strides: null(),
        byte_offset: 0,
    }
}

#[test]
fn a_training_step_runs_on_a_stream() -> batchnorm::Result<()> {
    let Some(_) = Machine::get() else { return Ok(()) };
    let gpu = Gpu::new(0)?;
    let (x, dy) = (gpu.upload(&[1f32, 1., 3., 3.])?, gpu.upload(&[1f32, 0., 0., 3.])?);
    let (y, dx, saved) = (gpu.zeros(4)?, gpu.zeros(4)?, gpu.zeros::<f32>(4)?);
    gpu.synchronize()?;
    let _current = gpu.enter()?;
    let stream = stream::create(StreamKind::NonBlocking).unwrap();

    let tensors = [&x, &y, &dy, &dx].map(|buffer| tensor(buffer, &[4, 1]));
    let (mut record, mut context) = (Record::default(), null_mut());
    let mut args = Args { record: &mut record, epsilon: 0., ..batchnorm_default_args() };
    [args.x, args.y, args.dy, args.dx] = tensors.each_ref().map(std::ptr::from_ref);
    (args.saved, args.stream) = (Memory { data: saved.address().cast(), bytes: 16 }, stream.cast());
    // SAFETY: the pointers are null or valid, and the buffers outlive the stream's work.
    unsafe {
        assert_eq!(batchnorm_context_create(c"cuda".as_ptr(), null(), &mut context), Status::Ok);
        // Only work that is queued on this stream is held back by its capture.
        stream::begin_capture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        assert_eq!(batchnorm_forward(context, &args), Status::Ok);
        stream::end_capture(stream).unwrap();
        assert_eq!(y.to_vec()?, [0.; 4]);

        assert_eq!(batchnorm_forward(context, &args), Status::Ok);
        assert_eq!(batchnorm_backward(context, &args), Status::Ok);
        gpu.synchronize()?;
        batchnorm_context_destroy(context);
    }
    assert_eq!([y.to_vec()?, dx.to_vec()?], [[-1., -1., 1., 1.], [0.5, -0.5, -1.5, 1.5]]);
    Ok(())
}
