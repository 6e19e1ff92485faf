//! Folds every batch norm of a ResNet checkpoint from timm or torchvision into the convolution before
//! it, and writes a checkpoint that has no batch norms.
//!
//! ```text
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir .
//! cargo run --release --package batchnorm --features safetensors --example fold_resnet -- \
//!     model.safetensors folded.safetensors
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use batchnorm::{Checkpoint, Names, Preset, WeightOrder, Weights};
use safetensors::tensor::{Dtype, TensorView};

fn main() -> ExitCode {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let result = match &paths[..] {
        [input, output] => fold(input, output),
        _ => Err("usage: fold_resnet MODEL.safetensors FOLDED.safetensors".into()),
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn fold(input: &Path, output: &Path) -> Result<(), Box<dyn Error>> {
    let checkpoint = Checkpoint::open(input)?;
    let keys = checkpoint.keys();
    let norms: Vec<_> = keys.iter().filter_map(|key| key.strip_suffix(".running_var")).collect();

    let mut tensors = BTreeMap::new();
    for key in &keys {
        if !key.rsplit_once('.').is_some_and(|(layer, _)| norms.contains(&layer)) {
            tensors.insert(key.clone(), checkpoint.tensor::<f32>(key)?);
        }
    }
    for norm in &norms {
        let layer = checkpoint.layer::<f32>(norm, Names::PYTORCH, Preset::PYTORCH)?;
        let convolution = norm.replace("bn", "conv").replace("downsample.1", "downsample.0");
        let [weight_key, bias_key] = ["weight", "bias"].map(|name| format!("{convolution}.{name}"));
        let bias = tensors.remove(&bias_key).map(|(_, values)| values);
        let (dims, values) = tensors
            .get_mut(&weight_key)
            .ok_or(format!("no `{weight_key}` comes before `{norm}`"))?;
        let order = WeightOrder::OutputsFirst;
        let folded = layer.fold_into(Weights { values, dims, order, bias: bias.as_deref() })?;
        tensors.insert(bias_key, (vec![folded.bias.len()], folded.bias));
    }

    let mut views = Vec::new();
    for (key, (dims, values)) in &tensors {
        views.push((key, TensorView::new(Dtype::F32, dims.clone(), bytemuck::cast_slice(values))?));
    }
    safetensors::serialize_to_file(views, None, output)?;
    println!("Folded {} batch norms into {}", norms.len(), output.display());
    Ok(())
}
