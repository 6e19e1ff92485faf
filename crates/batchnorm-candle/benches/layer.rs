//! Times the layer beside candle's own on the f32 ResNet-50 shapes of the suite. An op that only
//! copies its tensor shows what candle's allocation and autograd cost any layer.
//!
//! ```text
//! cargo bench --package batchnorm-candle --bench layer
//! ```

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use batchnorm::{Arg, Layout, advise_huge_pages};
use batchnorm_bench::suite;
use batchnorm_bench::timing::{Budget, geometric_mean};
use batchnorm_testkit::ordinary;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Module, ModuleT, Shape, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};

const ROUNDS: usize = 3;
const TURN: Duration = Duration::from_millis(30);

struct CopyOnly;

impl CustomOp1 for CopyOnly {
    fn name(&self) -> &'static str {
        "copy"
    }

    fn cpu_fwd(
        &self,
        storage: &CpuStorage,
        layout: &candle_core::Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let values = storage.as_slice::<f32>()?;
        let mut copy = Vec::with_capacity(values.len());
        advise_huge_pages(copy.spare_capacity_mut());
        copy.extend_from_slice(values);
        Ok((CpuStorage::F32(copy), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, dy: &Tensor) -> candle_core::Result<Option<Tensor>> {
        dy.apply_op1_no_bwd(self).map(Some)
    }
}

impl Module for CopyOnly {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.apply_op1(Self)
    }
}

/// The times of training and of inference, each as candle's, ours and the copy's, in microseconds.
fn time(dims: &[usize]) -> Result<[[f64; 3]; 2]> {
    let values = ordinary::<f32>(Arg::X, &Layout::channels_first(dims)?, 1);
    let x = Var::from_vec(values, dims, &Device::Cpu)?;
    let builder = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    let stock = candle_nn::batch_norm(dims[1], 1e-5, builder.pp("stock"))?;
    let ours = batchnorm_candle::batch_norm(dims[1], 1e-5, builder.pp("ours"))?;

    let difference = (stock.forward_train(&x)?.detach() - ours.forward_train(&x)?.detach())?;
    let difference = difference.abs()?.max_all()?.to_scalar::<f32>()?;
    ensure!(difference < 1e-3, "the outputs for {dims:?} differ by {difference}");

    let (layers, constant): ([&dyn ModuleT; 3], _) = ([&stock, &ours, &CopyOnly], x.detach());
    let budget = Budget::new(TURN);
    let training = budget
        .in_turns(ROUNDS, |index| Ok(layers[index].forward_t(&x, true)?.backward().map(drop)?))?;
    let inference = budget
        .in_turns(ROUNDS, |index| Ok(layers[index].forward_t(&constant, false).map(drop)?))?;
    Ok([training, inference])
}

fn main() -> Result<()> {
    let rows = suite::standard().into_iter().filter(|row| row.group == suite::CHAIN_GROUP);
    println!("Times in ms, and candle's time over each.");
    println!("{:34}{:>9}{:>18}{:>18}", "", "candle", "ours", "copy only");
    let (passes, mut all) = (["training", "inference"], Vec::new());
    for dims in BTreeSet::from_iter(rows.map(|row| row.shape)) {
        let times = time(&dims)?;
        for (pass, [stock, ours, copy]) in passes.into_iter().zip(times) {
            let cell = |us: f64| format!("{:10.2}{:7.1}×", us / 1e3, stock / us);
            let name = format!("{dims:?} {pass}");
            println!("{name:34}{:9.2}{}{}", stock / 1e3, cell(ours), cell(copy));
        }
        all.push(times);
    }
    for (index, pass) in passes.into_iter().enumerate() {
        let [ours, copy] = [1, 2].map(|layer| {
            geometric_mean(all.iter().map(|it| it[index][0] / it[index][layer])).unwrap_or(f64::NAN)
        });
        println!("{:43}{ours:17.1}×{copy:17.1}×", format!("geometric mean, {pass}"));
    }
    Ok(())
}
