//! Which threads the layer runs on. The test has the process, and so the global context, to itself.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use batchnorm::{Context, Executor, Native};
use batchnorm_candle::batch_norm;
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};

static CALLS: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
struct Counting;

impl Executor for Counting {
    fn workers(&self) -> usize {
        2
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        CALLS.fetch_add(1, Relaxed);
        (0..workers).for_each(work);
    }
}

#[test]
fn callers_share_candles_threads_until_a_context_is_installed() -> anyhow::Result<()> {
    let builder = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    let layer = batch_norm(16, 1e-5, builder)?;
    let x = Tensor::arange(0f32, 524_288., &Device::Cpu)?.reshape((8, 16, 4096))?;
    let step = || layer.forward_train(&x)?.flatten_all()?.to_vec1::<f32>();
    let shared =
        std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(step)).map(|it| it.join()));

    Context::builder().backend(Native::new().with_executor(Counting)).build()?.install()?;
    let expected = step()?;
    assert!(CALLS.load(Relaxed) > 0);
    for y in shared {
        assert!(y.unwrap()? == expected);
    }
    Ok(())
}
