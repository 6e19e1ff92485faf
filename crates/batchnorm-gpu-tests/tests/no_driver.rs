//! The GPU backends as the machine finds them, with no emulator.

use batchnorm::gpu::Gpu;
use batchnorm::{
    Buffer, BufferMut, Context, DType, Device, Error, Layout, Op, Reason, View, ViewMut,
};

#[test]
fn with_no_driver_both_backends_say_so_and_nothing_panics() {
    if Gpu::new(0).is_ok() {
        return batchnorm_gpu_tests::skip("this machine has a GPU");
    }
    let (layout, address) =
        (Layout::channels_first(&[2, 1]).unwrap(), std::ptr::without_provenance_mut(256));
    // SAFETY: there is no such device, so nothing can touch the memory.
    let (x, y) = unsafe {
        (
            Buffer::from_raw_parts(address, 2, DType::F32, Device::Cuda(0)),
            BufferMut::from_raw_parts(address, 2, DType::F32, Device::Cuda(0)),
        )
    };
    let op = Op::forward(View::new(x, &layout).unwrap(), ViewMut::new(y, &layout).unwrap());
    let Err(Error::Unsupported(refusals)) = batchnorm::run(op) else {
        panic!("it was not refused")
    };
    for name in ["cuda", "cudnn"] {
        let reason = &refusals.iter().find(|it| it.backend == name).unwrap().reason;
        assert!(matches!(reason, Reason::Unavailable(_)), "{reason}");
        let backends = Context::global().unwrap().backends();
        assert_eq!(
            backends.iter().find(|it| it.name == name).unwrap().version.as_ref(),
            Err(reason)
        );
        println!("{name} {reason}");
    }
}
